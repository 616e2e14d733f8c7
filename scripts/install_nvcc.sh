#!/bin/bash
# Installs NVIDIA's compiler and static runtime into a manylinux_2_28 container, for release wheels.
set -euo pipefail
dnf config-manager --add-repo https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
dnf install -y cuda-nvcc-13-0 cuda-cudart-devel-13-0 cuda-cccl-13-0
ln -sfn /usr/local/cuda-13.0 /usr/local/cuda
