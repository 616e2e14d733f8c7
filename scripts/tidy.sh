#!/bin/bash
# clang-tidy over every C++ file and the headers that it includes. Usage: tidy.sh BUILD_FOLDER
# CUDA files are left to nvcc's warnings: clang-tidy 14 cannot parse the headers of CUDA 12 and later.
set -euo pipefail
find src python/binding tests/cpp -name '*.cpp' -print0 |
  xargs -0 -n 1 -P "$(getconf _NPROCESSORS_ONLN)" clang-tidy -p "$1" --quiet --extra-arg=-Wno-unknown-argument \
    --extra-arg=-Wno-unused-command-line-argument 2> >(grep -v 'warnings\? generated' >&2)
clang-tidy --quiet examples/cpp/pool_cpu.cpp -- -std=c++17 -Iinclude
