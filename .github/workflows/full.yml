name: Full tests
on:
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:
jobs:
  full:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: sudo apt-get update && sudo apt-get install -y clang clang-tidy libclang-rt-dev libgtest-dev qemu-user g++-aarch64-linux-gnu valgrind
      # ThreadSanitizer cannot place its shadow memory among more random bits.
      - run: sudo sysctl vm.mmap_rnd_bits=28
      - run: make test-full
