#!/bin/bash
# The C++ tests in another build. Usage: cpp_tests.sh address | thread | aarch64 | no-avx
set -euo pipefail
build="build/$1"
run=()
case "$1" in
  address)  # With clang, which also shows that the code builds there. This is the fuzzers' build too.
    options=(-DCMAKE_CXX_COMPILER=clang++ "-DMILLPOND_SANITIZE=fuzzer-no-link,address,undefined") ;;
  thread)
    options=(-DMILLPOND_SANITIZE=thread) ;;
  aarch64)
    options=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
      -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DMILLPOND_GTEST_SOURCES=/usr/src/googletest)
    run=(qemu-aarch64 -L /usr/aarch64-linux-gnu) ;;
  no-avx)
    options=()
    run=(qemu-x86_64 -cpu Nehalem) ;;
  *)
    echo "cpp_tests.sh: the build is '$1', but must be address, thread, aarch64 or no-avx" >&2
    exit 2 ;;
esac
cmake -S . -B "$build" -G Ninja --log-level=WARNING -DMILLPOND_CUDA=OFF -DMILLPOND_TESTS=ON "${options[@]}"
cmake --build "$build" -j "$(getconf _NPROCESSORS_ONLN)"
MILLPOND_THREADS=4 "${run[@]}" "$build/tests/millpond_tests" --gtest_brief=1
