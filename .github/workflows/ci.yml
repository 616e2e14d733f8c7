name: CI
on: [push, pull_request]
jobs:
  linux:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.0-devel-ubuntu22.04
    env:
      DEBIAN_FRONTEND: noninteractive
    steps:
      - run: apt-get update && apt-get install -y git python3-venv python3-dev python3-pip && pip install "cmake>=3.24"
      - uses: actions/checkout@v4
      - run: .ci/run
  workflows:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: docker://rhysd/actionlint:1.7.12
