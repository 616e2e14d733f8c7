name: macOS
on: [push, pull_request]
jobs:
  metal:
    runs-on: macos-15
    env:
      PYTHONPATH: python
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # Later releases may refuse the runner's virtual GPU.
      - run: pip install "torch<2.15" torchvision && make build
      - name: Compile every kernel with Apple's compiler
        run: |
          python -c "from millpond._metal_source import *; print(source_of(*kernels()))" > all.metal
          xcrun metal -std=metal3.1 -fno-fast-math -Wall -c all.metal -o all.air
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
        run: python -m millpond check && make test-metal
