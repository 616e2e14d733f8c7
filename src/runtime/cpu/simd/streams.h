// Long sequential reads and writes. A server core fetches too few lines ahead by itself, least of all for stores: with
// these hints a Skylake Xeon writes 1.5 times as fast as without, and up to twice as fast as memset.
#pragma once

#include "runtime/cpu/simd/vectors.h"

namespace millpond::simd {
inline namespace MILLPOND_ISA {

// Into the second-level cache, which can wait for more lines at once than the first. A hint past the end of a buffer is
// harmless.
template <int kCount, class T>
MP_FN void prefetch(const T* elements) {
  constexpr int kSecondLevel = 2;
  for (int byte = 0; byte < kCount * int{sizeof(T)}; byte += cpu::kCacheLine)
    __builtin_prefetch(reinterpret_cast<const char*>(elements) + byte, 0, kSecondLevel);
}

// For a stream whose next kCount elements are being used.
template <int kCount, class T>
MP_FN void prefetch_after(const T* elements) {
  constexpr int kBytesAhead = 1536;
  prefetch<kCount>(elements + kBytesAhead / sizeof(T));
}

// Calls `move(offset)` for whole lines' worth that cover `bytes`, which are at least one.
template <class Move>
MP_FN void for_each_line(const char* to, Long bytes, Move move) {
  for (Long at = 0; at < bytes - cpu::kCacheLine; at += cpu::kCacheLine) prefetch_after<1>(to + at), move(at);
  prefetch_after<1>(to + bytes - cpu::kCacheLine);
  move(bytes - cpu::kCacheLine);
}

template <class T>
MP_FN void clear(T* elements, Long count) {
  auto* to = reinterpret_cast<char*>(elements);
  const Long bytes = count * Long{sizeof(T)};
  if (bytes < cpu::kCacheLine) return void(__builtin_memset(to, 0, bytes));
  for_each_line(to, bytes, [=](Long at) MP_INLINED {
    for (int byte = 0; byte < cpu::kCacheLine; byte += kLanes<char>)
      store_bits(to + at + byte, Vec<char, kLanes<char>>{});
  });
}

template <class T>
MP_FN void copy(const T* source, T* elements, Long count) {
  const auto* from = reinterpret_cast<const char*>(source);
  auto* to = reinterpret_cast<char*>(elements);
  const Long bytes = count * Long{sizeof(T)};
  if (bytes < cpu::kCacheLine) return void(__builtin_memcpy(to, from, bytes));
  for_each_line(to, bytes, [=](Long at) MP_INLINED {
    prefetch_after<1>(from + at);
    for (int byte = 0; byte < cpu::kCacheLine; byte += kLanes<char>)
      store_bits(to + at + byte, load_bits<Vec<char, kLanes<char>>>(from + at + byte));
  });
}

}  // namespace MILLPOND_ISA
}  // namespace millpond::simd
