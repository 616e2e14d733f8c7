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

// Threads load along the pixels and store along the channels. The padding repeats the last channel.
template <class T>
__global__ void __launch_bounds__(kRepackThreads) repack(const Repacking r, const T* from, T* to) {
  cuda::await_turn();
  constexpr int V = cuda::kVectorLength<T>;
  constexpr int kTurns = kRepackPixels * kRepackVectors / kRepackThreads;
  __shared__ uint4 tile[kRepackPixels][kRepackVectors + 1];
  int block = gridDim.x - 1 - blockIdx.x;  // What the next kernel reads first is then still in the cache.
  const int first_vector = r.slabs.peel(block) * kRepackVectors;

  int image = min(block * kRepackPixels + threadIdx.x % kRepackPixels, r.pixels - 1);
  const int x = r.columns.peel(image);
  const int y = r.rows.peel(image);
  const T* pixel = from + image * r.n + y * r.y + x * r.x;
  cuda::Pack<T, V> packs[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int channel = (first_vector + threadIdx.x / kRepackPixels * kTurns + turn) * V;
#pragma unroll
    for (int v = 0; v < V; ++v)
      packs[turn][v] = *cuda::advanced(pixel, min(channel + v, r.channels - 1) * static_cast<int>(r.c));
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    tile[threadIdx.x % kRepackPixels][threadIdx.x / kRepackPixels * kTurns + turn] = bit_cast<uint4>(packs[turn]);
  }
  __syncthreads();

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int row = (turn * kRepackThreads + threadIdx.x) / kRepackVectors;
    const int vector = threadIdx.x % kRepackVectors;
    const Long number = block * kRepackPixels + row;
    if (number < r.pixels && first_vector + vector < r.vectors) {
      reinterpret_cast<uint4*>(to)[number * r.vectors + first_vector + vector] = tile[row][vector];
    }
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
