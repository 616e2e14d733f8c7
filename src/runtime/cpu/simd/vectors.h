// Vectors of the instruction set that MILLPOND_ISA names. A vector of one lane is the plain scalar, so that a kernel
// written over N lanes is its own scalar version.
//
// The linker keeps any one copy of an inline function, whatever it was built for. So files in simd/ may leave no such
// copy: their own functions live in a namespace of their instruction set, and those that they share are all inlined.
// tests/python/test_instruction_sets.py holds them to it.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include <type_traits>

#include "core/portable/scalar.h"
#include "millpond/tensor.h"
#include "runtime/cpu/batches.h"
#include "runtime/cpu/isa.h"

// For a lambda in an inner loop, whose captures must stay in registers.
#define MP_INLINED __attribute__((always_inline))

namespace millpond::simd {
inline namespace MILLPOND_ISA {

inline constexpr cpu::Isa kIsa = cpu::Isa::MILLPOND_ISA;

template <class E>
inline constexpr int kLanes = cpu::vector_bytes(kIsa) / static_cast<int>(sizeof(E));

template <class E, int N>
struct VectorOf {
  typedef E Type __attribute__((vector_size(N * sizeof(E))));  // NOLINT(modernize-use-using): GCC drops it on an alias.
};
template <class E>
struct VectorOf<E, 1> {
  using Type = E;
};
template <class E, int N>
using Vec = typename VectorOf<E, N>::Type;

// Subtracting keeps the sign of a zero.
template <int N, class E>
MP_FN Vec<E, N> splat(E value) {
  return value - Vec<E, N>{};
}

template <class E, int N, class V>
MP_FN Vec<E, N> convert(V values) {
  if constexpr (N == 1) {
    return static_cast<E>(values);
  } else {
    return __builtin_convertvector(values, Vec<E, N>);
  }
}

template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <class V>
MP_FN V load_bits(const void* from) {
  return static_cast<const Unaligned<V>*>(from)->value;
}

template <class V>
MP_FN void store_bits(void* to, V values) {
  static_cast<Unaligned<V>*>(to)->value = values;
}

template <class E, class V>
MP_FN E lane_of(const V& values, int lane) {
  return load_bits<E>(reinterpret_cast<const char*>(&values) + lane * sizeof(E));
}

template <class E, int N>
MP_FN Vec<E, N> lane_numbers() {
  constexpr E kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_bits<Vec<E, N>>(kNumbers);
}

// Puts each 16-bit element in the upper half of a word.
template <int N>
MP_FN Vec<unsigned, N> load_high(const void* from) {
  using Words [[maybe_unused]] = Vec<unsigned, N>;
#ifdef __AVX512F__
  if constexpr (N == 16) {
    const auto sources = bit_cast<__m512i>(lane_numbers<unsigned, N>() << 16);
    return bit_cast<Words>(
        _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, sources, _mm512_castsi256_si512(load_bits<__m256i>(from))));
  }
#endif
#ifdef __AVX2__
  if constexpr (N == 8) {
    const auto sources = bit_cast<__m256i>(lane_numbers<unsigned, N>() * 0x02020000 + 0x01008080);
    return bit_cast<Words>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_bits<__m128i>(from)), sources));
  }
#endif
#ifdef __x86_64__
  if constexpr (N == 4) return bit_cast<Words>(_mm_unpacklo_epi16(__m128i{}, _mm_cvtsi64_si128(load_bits<Long>(from))));
#endif
  return convert<unsigned, N>(load_bits<Vec<unsigned short, N>>(from)) << 16;
}

template <int N>
MP_FN void store_high(void* to, Vec<unsigned, N> words) {
#ifdef __AVX512F__
  if constexpr (N == 16) {
    const auto sources = bit_cast<__m512i>(lane_numbers<unsigned, N>() * 0x40004 + 0x30001);
    const __m512i packed = _mm512_maskz_permutexvar_epi16(~0u, sources, bit_cast<__m512i>(words));
    return store_bits(to, load_bits<__m256i>(&packed));
  }
#endif
#ifdef __x86_64__
  if constexpr (N == 4 || N == 8) {
    const auto shifted = bit_cast<Vec<int, N>>(words) >> 16;
    const auto* parts = reinterpret_cast<const __m128i*>(&shifted);
    const __m128i packed = _mm_packs_epi32(parts[0], parts[N / 4 - 1]);
    return store_bits(to, load_bits<Vec<unsigned short, N>>(&packed));
  }
#endif
  store_bits(to, convert<unsigned short, N>(words >> 16));
}

template <int N>
MP_FN Vec<float, N> load_halves(const Half* from) {
#ifdef __AVX512F__
  if constexpr (N == 16) return _mm512_maskz_cvtph_ps(0xffff, load_bits<__m256i>(from));
#endif
#ifdef __F16C__
  if constexpr (N == 8) return _mm256_cvtph_ps(load_bits<__m128i>(from));
  if constexpr (N == 1) return _cvtsh_ss(from->bits);
#endif
#ifdef __aarch64__
  if constexpr (N == 4) return vcvt_f32_f16(load_bits<float16x4_t>(from));
#endif
  return float_of_half<Vec<float, N>>(load_high<N>(from) >> 16);
}

template <int N>
MP_FN void store_halves(Half* to, Vec<float, N> values) {
#ifdef __AVX512F__
  if constexpr (N == 16) return store_bits(to, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#endif
#ifdef __F16C__
  if constexpr (N == 8) return store_bits(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  if constexpr (N == 1) return store_bits<unsigned short>(to, _cvtss_sh(values, _MM_FROUND_TO_NEAREST_INT));
#endif
#ifdef __aarch64__
  if constexpr (N == 4) return store_bits(to, vcvt_f16_f32(values));
#endif
  store_high<N>(to, half_of_float<Vec<unsigned, N>>(values) << 16);
}

// N adjacent elements, in the type that they are summed in.
template <int N, class T>
MP_FN Vec<Wide<T>, N> load(const T* from) {
  if constexpr (std::is_same_v<T, Half>) {
    return load_halves<N>(from);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<Vec<float, N>>(load_high<N>(from));
  } else {
    return convert<Wide<T>, N>(load_bits<Vec<T, N>>(from));
  }
}

template <class E, int N>
MP_FN Vec<E, N> load_bytes(const Byte* from) {
#ifdef __AVX512F__
  if constexpr (sizeof(E) == 4 && N == 16)
    return bit_cast<Vec<E, N>>(_mm512_maskz_cvtepu8_epi32(0xffff, load_bits<__m128i>(from)));
  if constexpr (sizeof(E) == 2 && N == 32)
    return bit_cast<Vec<E, N>>(_mm512_maskz_cvtepu8_epi16(~0u, load_bits<__m256i>(from)));
#endif
#ifdef __AVX2__
  if constexpr (sizeof(E) == 4 && N == 8)
    return bit_cast<Vec<E, N>>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_bits<Long>(from))));
  if constexpr (sizeof(E) == 2 && N == 16) return bit_cast<Vec<E, N>>(_mm256_cvtepu8_epi16(load_bits<__m128i>(from)));
#endif
#ifdef __x86_64__
  if constexpr (sizeof(E) == 2 && N == 8)
    return bit_cast<Vec<E, N>>(_mm_unpacklo_epi8(_mm_cvtsi64_si128(load_bits<Long>(from)), __m128i{}));
#endif
  return convert<E, N>(load_bits<Vec<Byte, N>>(from));
}

// Of values from 0 to 255.
template <int N>
MP_FN void store_bytes(void* to, Vec<int, N> values) {
#ifdef __AVX512F__
  if constexpr (N == 16) return store_bits(to, _mm512_maskz_cvtepi32_epi8(0xffff, bit_cast<__m512i>(values)));
#endif
#ifdef __x86_64__
  const auto* parts = reinterpret_cast<const __m128i*>(&values);
  const __m128i bytes = _mm_packus_epi16(_mm_packs_epi32(parts[0], parts[N / 4 - 1]), __m128i{});
  store_bits(to, load_bits<Vec<Byte, N>>(&bytes));
#else
  store_bits(to, convert<Byte, N>(values));
#endif
}

// Floats round to nearest even and keep NaN; integers wrap.
template <int N, class T, class V>
MP_FN void store(T* to, V values) {
  if constexpr (std::is_same_v<T, Half>) {
    store_halves<N>(to, values);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    store_high<N>(to, bfloat16_of_float<Vec<unsigned, N>>(values));
  } else if constexpr (sizeof(T) == 1 && sizeof(V) == 4 * N && N > 1) {
    store_bytes<N>(to, values);
  } else {
    store_bits(to, convert<T, N>(values));
  }
}

// Out of line, or the compiler would keep every lane's address up to date in the caller's loops.
template <class T>
__attribute__((noinline)) void copy_lanes(const T* from, Long from_stride, T* to, Long to_stride, int count) {
#pragma GCC unroll 4
  for (int lane = 0; lane < count; ++lane) to[lane * to_stride] = from[lane * from_stride];
}

// The same for elements that are `stride` apart.
template <int N, class T>
MP_FN Vec<Wide<T>, N> load(const T* from, Long stride) {
  if (N == 1 || __builtin_expect(stride == 1, 1)) return load<N>(from);
  if (stride == 0) return splat<N>(load<1>(from));
  T adjacent[N];
  copy_lanes(from, stride, adjacent, 1, N);
  return load<N>(adjacent);
}

template <int N, class T, class V, int U>
MP_FN void store_group(T* to, Long stride, const V (&values)[U]) {
  T adjacent[U * N];
  T* first = __builtin_expect(stride == 1, 1) ? to : adjacent;
  for (int u = 0; u < U; ++u) store<N>(first + u * N, values[u]);
  if (stride != 1) copy_lanes(adjacent, 1, to, stride, U * N);
}

// sum + scale * values, rounded once where the machine can.
template <class V, class E>
MP_FN V add_scaled(V sum, E scale, V values) {
  constexpr int N = sizeof(V) / sizeof(E);  // NOLINT(bugprone-sizeof-expression): V may be E itself.
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_fmadd_ps(splat<N>(scale), values, sum);
#endif
#ifdef __FMA__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_fmadd_ps(splat<N>(scale), values, sum);
#endif
#ifdef __aarch64__
  if constexpr (std::is_same_v<V, Vec<float, 4>>) return vfmaq_f32(sum, splat<N>(scale), values);
#endif
  return sum + splat<N>(scale) * values;
}

// A bit for each lane.
template <class V, class E>
MP_FN unsigned lanes_equal_to(V values, E wanted) {
  constexpr int N = sizeof(V) / sizeof(E);
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_cmp_ps_mask(values, splat<N>(wanted), _CMP_EQ_OQ);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_movemask_ps(bit_cast<__m256>(values == wanted));
#endif
  unsigned bits = 0;
  for (int lane = 0; lane < N; ++lane) bits |= unsigned{values[lane] == wanted} << lane;
  return bits;
}

using cpu::kGroup;
using cpu::update_in_batches;

// Covers `count` lanes, at least N, by `visit(vectors, first)`, where `vectors` is an integral constant. If they are
// not whole vectors, the last one overlaps the one before.
template <int N, class Visit>
MP_FN void for_each_group(Long count, Visit&& visit) {
  Long first = 0;
  for (; first + kGroup * N <= count; first += kGroup * N) visit(std::integral_constant<int, kGroup>{}, first);
  for (; first < count; first += N) visit(std::integral_constant<int, 1>{}, lesser(first, count - N));
}

// The same where a lane may be visited twice: one more group is faster than two lone vectors.
template <int N, class Visit>
MP_FN void cover_with_groups(Long count, Visit&& visit) {
  Long first = 0;
  for (; count >= kGroup * N && first + N < count; first += kGroup * N)
    visit(std::integral_constant<int, kGroup>{}, lesser(first, count - kGroup * N));
  for (; first < count; first += N) visit(std::integral_constant<int, 1>{}, lesser(first, count - N));
}

// As millpond::with_float_type, for a dtype that was checked.
template <class Visit>
MP_FN void with_float(DType dtype, Visit&& visit) {
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Half{});
  visit(double{});
}

template <class Visit>
MP_FN void with_float_or_int64(DType dtype, Visit&& visit) {
  dtype == DType::kInt64 ? visit(Long{}) : with_float(dtype, visit);
}

template <class Visit>
MP_FN void with_any(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::kBool: return visit(bool{});
    case DType::kUInt8: return visit(Byte{});
    case DType::kInt8: return visit(Int8{});
    case DType::kInt16: return visit(short{});
    case DType::kInt32: return visit(int{});
    default: return with_float_or_int64(dtype, visit);
  }
}

// Divides a thread's scratch memory.
template <class T>
MP_FN T* take(char*& scratch, Long count) {
  T* piece = reinterpret_cast<T*>(scratch);
  scratch += cpu::whole_lines(count * static_cast<Long>(sizeof(T)));
  return piece;
}

}  // namespace MILLPOND_ISA
}  // namespace millpond::simd
