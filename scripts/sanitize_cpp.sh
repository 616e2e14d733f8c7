#!/bin/bash
# The C++ tests under AddressSanitizer with UndefinedBehaviorSanitizer, and under ThreadSanitizer.
set -euo pipefail
for sanitizers in address,undefined thread; do
  build="build/sanitize-${sanitizers%,*}"
  cmake -S . -B "$build" -G Ninja --log-level=WARNING -DMILLPOND_CUDA=OFF -DMILLPOND_TESTS=ON -DMILLPOND_SANITIZE="$sanitizers"
  cmake --build "$build"
  ctest --test-dir "$build" --output-on-failure --no-tests=error -R '^api$'
done
