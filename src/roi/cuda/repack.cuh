// Copies [images, channels, rows, columns] with any strides to dense channels-last, in whole 16-byte vectors.
#pragma once

#include "roi/cuda/kernels.cuh"
#include "runtime/cuda/pack.cuh"

namespace millpond::roi {

struct Repacking {
  Long n, c, y, x;  // Strides of the source.
  int channels, vectors;
  cuda::Divider rows, columns, slabs;
  int pixels;  // Of all images.
};

inline constexpr int kRepackThreads = 128;
inline constexpr int kRepackPixels = 64;
inline constexpr int kRepackVectors = 8;

template <class T>
Long padded_channels(Long channels) {
  constexpr Long kMultiple = greater(cuda::kVectorLength<T>, 4);
  return ceil_div(channels, kMultiple) * kMultiple;
}

// One vector of a pixel's channels. The padding repeats the last channel.
template <class T>
__device__ uint4 gather_vector(const Repacking& r, const T* from, int number, int vector) {
  constexpr int V = cuda::kVectorLength<T>;
  int image = min(number, r.pixels - 1);
  const int x = r.columns.peel(image);
  const int y = r.rows.peel(image);
  const T* pixel = from + image * r.n + y * r.y + x * r.x;
  cuda::Pack<T, V> pack;
#pragma unroll
  for (int v = 0; v < V; ++v)
    pack[v] = *cuda::advanced(pixel, min(vector * V + v, r.channels - 1) * static_cast<int>(r.c));
  return bit_cast<uint4>(pack);
}

// Threads store along the channels. From planes they load along the pixels, and turn what they load in shared memory.
template <class T>
__global__ void __launch_bounds__(kRepackThreads) repack(const Repacking r, const T* from, T* to) {
  cuda::await_turn();
  constexpr int kTurns = kRepackPixels * kRepackVectors / kRepackThreads;
  __shared__ uint4 tile[kRepackPixels][kRepackVectors + 1];
  int block = gridDim.x - 1 - blockIdx.x;  // What the next kernel reads first is then still in the cache.
  const int first_vector = r.slabs.peel(block) * kRepackVectors;
  const int first_pixel = block * kRepackPixels;
  const auto stored_pixel = [](int turn) { return (turn * kRepackThreads + threadIdx.x) / kRepackVectors; };
  const int stored_vector = threadIdx.x % kRepackVectors;

  uint4 vectors[kTurns];
  if (r.c < r.x) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      vectors[turn] = gather_vector(r, from, first_pixel + stored_pixel(turn), first_vector + stored_vector);
  } else {
    const int pixel = threadIdx.x % kRepackPixels;
    const int first = threadIdx.x / kRepackPixels * kTurns;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      vectors[turn] = gather_vector(r, from, first_pixel + pixel, first_vector + first + turn);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) tile[pixel][first + turn] = vectors[turn];
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) vectors[turn] = tile[stored_pixel(turn)][stored_vector];
  }

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const Long number = first_pixel + stored_pixel(turn);
    if (number < r.pixels && first_vector + stored_vector < r.vectors)
      reinterpret_cast<uint4*>(to)[number * r.vectors + first_vector + stored_vector] = vectors[turn];
  }
}

// `shape` and `strides` are [images, channels, rows, columns], with fewer than 2^31 - 64 pixels in all.
template <class T>
void launch_repack(const Context& context, const Dims& shape, const Dims& strides, const T* from, T* to) {
  using Bits = cuda::Word<sizeof(T)>;
  const auto vectors = static_cast<int>(padded_channels<T>(shape[1]) / cuda::kVectorLength<T>);
  const Long slabs = ceil_div(vectors, kRepackVectors);
  const Repacking r{strides[0],
                    strides[1],
                    strides[2],
                    strides[3],
                    static_cast<int>(shape[1]),
                    vectors,
                    cuda::Divider(shape[2]),
                    cuda::Divider(shape[3]),
                    cuda::Divider(slabs),
                    static_cast<int>(shape[0] * shape[2] * shape[3])};
  cuda::launch(context, repack<Bits>, {ceil_div(r.pixels, kRepackPixels) * slabs, kRepackThreads}, r,
               reinterpret_cast<const Bits*>(from), reinterpret_cast<Bits*>(to));
}

}  // namespace millpond::roi
