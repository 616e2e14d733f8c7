// What threads may do together. A group shares some memory and may wait at a barrier; no group may wait for another.
#ifndef MILLPOND_RUNTIME_PORTABLE_GROUP_H
#define MILLPOND_RUNTIME_PORTABLE_GROUP_H

#include "core/portable/dialect.h"

namespace millpond {

// Every Apple GPU runs this many threads in a group, whatever their registers. Ids count through one group after
// another.
enum { kGroupBits = 8, kGroupThreads = 1 << kGroupBits };

MP_FN Long group_number(Long id) { return id >> kGroupBits; }
MP_FN int place_in_group(Long id) { return static_cast<int>(id & (kGroupThreads - 1)); }

// All of a group's threads must reach the same barrier. It orders their accesses to the group's memory, and no other.
#if defined(__CUDA_ARCH__)
#define MP_BARRIER() __syncthreads()
#elif defined(__METAL_VERSION__)
#define MP_BARRIER() metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup)
#else
#define MP_BARRIER() static_cast<void>(0)
#endif

// The atomic operations order nothing else, and return nothing, so no result can depend on which thread came first.
template <class Word>
MP_FN void add_in_group(Word word, unsigned amount) {
#if defined(__CUDA_ARCH__)
  atomicAdd(word, amount);
#elif defined(__METAL_VERSION__)
  metal::atomic_fetch_add_explicit((threadgroup metal::atomic_uint*)word, amount, metal::memory_order_relaxed);
#else
  __atomic_fetch_add(word, amount, __ATOMIC_RELAXED);
#endif
}

template <class Word>
MP_FN void add_on_device(Word word, unsigned amount) {
#ifdef __METAL_VERSION__
  metal::atomic_fetch_add_explicit((device metal::atomic_uint*)word, amount, metal::memory_order_relaxed);
#else
  add_in_group(word, amount);
#endif
}

template <class Word>
MP_FN void raise_on_device(Word word, unsigned least) {
#if defined(__CUDA_ARCH__)
  atomicMax(word, least);
#elif defined(__METAL_VERSION__)
  metal::atomic_fetch_max_explicit((device metal::atomic_uint*)word, least, metal::memory_order_relaxed);
#else
  unsigned seen = 0;
  while (seen < least && !__atomic_compare_exchange_n(word, &seen, least, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

// The same for a word that many threads may want, since most then find it high enough and need only read it.
template <class Word>
MP_FN void raise_if_lower(Word word, unsigned least) {
#if defined(__CUDA_ARCH__)
  const unsigned seen = __ldcg(word);
#elif defined(__METAL_VERSION__)
  const unsigned seen = metal::atomic_load_explicit((device metal::atomic_uint*)word, metal::memory_order_relaxed);
#else
  const unsigned seen = __atomic_load_n(word, __ATOMIC_RELAXED);
#endif
  if (seen < least) raise_on_device(word, least);
}

}  // namespace millpond

#endif
