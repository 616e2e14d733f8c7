#!/bin/bash
# Fuzzes each family under AddressSanitizer and UndefinedBehaviorSanitizer. Usage: fuzz.sh SECONDS [FAMILY...]
# The corpus, and any input that fails, are kept in build/address.
set -euo pipefail
seconds="$1"
shift
[ $# -gt 0 ] || set -- graph pool roi scatter
cd build/address
for family in "$@"; do
  mkdir -p "corpus/$family"
  MILLPOND_THREADS=1 "tests/fuzz_$family" "corpus/$family" -max_total_time="$seconds" -max_len=400 -len_control=0 \
    -timeout=20 -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix="$family-"
done
