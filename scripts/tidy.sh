#!/bin/bash
# clang-tidy over every C++ file and the headers that it includes. Usage: tidy.sh BUILD_FOLDER [CHECKS]
# CUDA files are left to nvcc's warnings: clang-tidy 14 cannot parse the headers of CUDA 12 and later.
set -euo pipefail
# A file that is built for several instruction sets is checked once, for the highest. The analyzer's search is
# bounded, as it would spend minutes on each family's template instances.
commands="$1/tidy"
mkdir -p "$commands"
python3 -c 'import json, sys; json.dump(list({c["file"]: c for c in json.load(sys.stdin)}.values()), sys.stdout)' \
  <"$1/compile_commands.json" >"$commands/compile_commands.json"
find src python/binding python/operators tests -name '*.cpp' -not -path '*/libfuzzer/*' -print0 |
  xargs -0 -n 1 -P "$(getconf _NPROCESSORS_ONLN)" clang-tidy -p "$commands" --quiet --checks="${2:-}" \
    --extra-arg=-Xclang --extra-arg=-analyzer-config --extra-arg=-Xclang --extra-arg=max-nodes=20000 \
    --extra-arg=-Wno-unknown-argument --extra-arg=-Wno-unused-command-line-argument \
    2> >(grep -v 'warnings\? generated' >&2)
clang-tidy --quiet --checks="${2:-}" examples/cpp/pool_cpu.cpp tests/fuzz/libfuzzer/main.cpp -- -std=c++17 -Iinclude -Isrc \
  -DMILLPOND_FUZZ_FAMILY=fuzz_pool
mapfile -t flags < <(python -c 'from millpond._torch.adapter_build import *; print(*compile_flags(), sep="\n")')
clang-tidy --quiet --checks="${2:-}" python/adapter/adapter.cpp -- "${flags[@]}" 2> >(grep -v 'warnings\? generated' >&2)
