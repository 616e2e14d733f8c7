// A few adjacent elements that a thread moves with one instruction.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/portable/scalar.h"

namespace millpond::cuda {

// The widest load and store.
inline constexpr int kVectorBytes = 16;

template <class T>
inline constexpr int kVectorLength = kVectorBytes / sizeof(T);

template <class T, int V>
struct alignas(lesser<int>(sizeof(T) * (V & -V), kVectorBytes)) Pack {
  T lane[V];

  __device__ T& operator[](int v) { return lane[v]; }
  __device__ const T& operator[](int v) const { return lane[v]; }
};

// Moved as whole words, or the compiler would give each 16-bit lane a register of its own.
template <int Bytes>
using Word = std::conditional_t<
    Bytes == 1, Byte,
    std::conditional_t<Bytes == 2, unsigned short,
                       std::conditional_t<Bytes == 4, unsigned, std::conditional_t<Bytes == 8, uint2, uint4>>>>;

template <class T, int V>
using WordsOf = Pack<Word<lesser<int>(sizeof(T) * V, kVectorBytes)>, ceil_div<int>(sizeof(T) * V, kVectorBytes)>;

// `pointer + offset` in global memory, as one instruction. Left to itself, the compiler merges the offset with
// whatever made the pointer, and spends four on every address.
template <class T>
__device__ T* advanced(T* pointer, int offset) {
  T* result;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(result) : "r"(offset), "n"(int{sizeof(T)}), "l"(pointer));
  __builtin_assume(__isGlobal(result));
  return result;
}

// How many elements past the start of a vector this one lies.
template <class T>
__device__ int skew_of(const T* element) {
  return reinterpret_cast<std::uintptr_t>(element) % kVectorBytes / sizeof(T);
}

// Adjacent elements, as whole vectors from `begin` to `end`, and a few loose ones before and after those.
template <class T>
struct VectorSpan {
  static constexpr int V = kVectorLength<T>;
  int begin, end, loose;

  __device__ VectorSpan(int skew, int count)
      : begin(min(-skew & (V - 1), count)), end(begin + ((count - begin) & -V)), loose(count - (end - begin)) {}

  __device__ int loose_at(int number) const { return number < begin ? number : number - begin + end; }
};

template <int V, class T>
__device__ Pack<T, V> load_pack(const T* from) {
  return bit_cast<Pack<T, V>>(*reinterpret_cast<const WordsOf<T, V>*>(from));
}

template <class T, int V>
__device__ void store_pack(T* to, const Pack<T, V>& pack) {
  *reinterpret_cast<WordsOf<T, V>*>(to) = bit_cast<WordsOf<T, V>>(pack);
}

template <class T, int V>
__device__ Pack<Wide<T>, V> widen_pack(const Pack<T, V>& pack) {
  Pack<Wide<T>, V> wide;
  if constexpr (std::is_same_v<T, BFloat16> && V % 2 == 0) {
    const auto pairs = bit_cast<Pack<unsigned, V / 2>>(pack);
#pragma unroll
    for (int v = 0; v < V; ++v) wide[v] = __uint_as_float(v % 2 == 0 ? pairs[v / 2] << 16 : pairs[v / 2] & 0xffff0000);
  } else {
#pragma unroll
    for (int v = 0; v < V; ++v) wide[v] = widen(pack[v]);
  }
  return wide;
}

// 16-bit types are rounded two at a time: one conversion alone runs at a quarter of the rate.
template <class T, int V>
__device__ Pack<T, V> narrow_pack(const Pack<Wide<T>, V>& wide) {
  if constexpr (Scalar<T>::kIsFloat && sizeof(T) == 2 && V % 2 == 0) {
    Pack<unsigned, V / 2> pairs;
#pragma unroll
    for (int v = 0; v < V; v += 2) {
      pairs[v / 2] = std::is_same_v<T, Half> ? bit_cast<unsigned>(__floats2half2_rn(wide[v], wide[v + 1]))
                                             : bit_cast<unsigned>(__floats2bfloat162_rn(wide[v], wide[v + 1]));
    }
    return bit_cast<Pack<T, V>>(pairs);
  } else {
    Pack<T, V> pack;
#pragma unroll
    for (int v = 0; v < V; ++v) pack[v] = narrow<T>(wide[v]);
    return pack;
  }
}

template <class W, int V>
__device__ void add_to(Pack<W, V>& sum, const Pack<W, V>& term) {
#pragma unroll
  for (int v = 0; v < V; ++v) sum[v] += term[v];
}

template <class W, int V>
__device__ void add_scaled(Pack<W, V>& sum, W scale, const Pack<W, V>& term) {
#pragma unroll
  for (int v = 0; v < V; ++v) sum[v] = fma(scale, term[v], sum[v]);
}

}  // namespace millpond::cuda
