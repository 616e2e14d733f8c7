#pragma once

namespace millpond::cuda {

// Starts to bring `count` adjacent elements into the L2 cache.
template <class T>
__device__ void prefetch(const T* first, int count) {
  constexpr int kLineBytes = 128;
  for (int at = 0; at < count; at += kLineBytes / sizeof(T))
    asm volatile("prefetch.global.L2 [%0];" : : "l"(first + at));
}

}  // namespace millpond::cuda
