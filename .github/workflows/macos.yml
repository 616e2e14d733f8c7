name: macOS
on: [push, pull_request]
jobs:
  metal:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: macos-14, language: metal3.1, torch: "torch==2.10.*" }
          # Later releases may refuse the runner's virtual GPU.
          - { system: macos-15, language: metal3.2, torch: "torch<2.15" }
          - { system: macos-26, language: metal4.0, torch: torch }
    runs-on: ${{ matrix.system }}
    env:
      PYTHONPATH: python
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "${{ matrix.torch }}" torchvision && make build
      - name: Compile every kernel with Apple's compiler
        run: |
          python -c "from millpond._metal_source import *; print(source_of(*kernels()))" > all.metal
          xcrun metal -std=${{ matrix.language }} -fno-fast-math -Wall -c all.metal -o all.air
      - name: Look for a GPU
        id: gpu
        run: |
          if python -c "import torch; assert torch.ones(2, device='mps').sum().item() == 2"; then
            echo "present=true" >> "$GITHUB_OUTPUT"
          else
            echo "::warning::GPU tests not run: this runner has no usable Metal device"
          fi
      - run: PYTEST_ADDOPTS="-k 'not metal'" make test
      - if: steps.gpu.outputs.present == 'true'
        run: python -m millpond check --full && make test-metal
