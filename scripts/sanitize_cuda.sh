#!/bin/bash
# One of compute-sanitizer's tools over every CUDA kernel. Usage: sanitize_cuda.sh memcheck | racecheck | initcheck
set -euo pipefail
# Without PyTorch's caching allocator, so that an access past a tensor is past an allocation.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 MILLPOND_TEST_EFFORT=0
# initcheck must see every kernel's writes, and keeps its own record of what is unwritten. The others run on poison.
only=()
if [ "$1" != initcheck ]; then
  only=(--kernel-name kns=millpond)
  export MILLPOND_TEST_POISON=1
fi
compute-sanitizer --tool "$1" --error-exitcode 1 --show-backtrace no "${only[@]}" \
  python -m pytest -q -n "${JOBS:-4}" tests/python/test_*_properties.py tests/python/test_{gathers,portable_groups}.py \
  -k 'cuda and (oracle or exact or duplicate or thousands or fixed_point or long_rows or larger_than or in_pieces or stable or no_table or groups_among or few_boxes or within_a_vector or shared_memory)'
