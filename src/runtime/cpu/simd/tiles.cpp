#include "runtime/cpu/simd/tiles.h"

#include "runtime/cpu/simd/shuffle.h"
#include "runtime/cpu/simd/streams.h"

namespace millpond::simd {
inline namespace MILLPOND_ISA {
namespace {

// One round of a transposition, between rows kDistance apart. Within 16 bytes it interleaves them, and beyond that it
// swaps blocks: each is one instruction on every target.
template <class Cell, int N, int kDistance, int kUpper>
struct Round {
  static constexpr int source_of(int lane) {
    constexpr int kShort = 16 / sizeof(Cell);
    if (kDistance < kShort) return lane / kShort * kShort + kUpper * kShort / 2 + lane % kShort / 2 + lane % 2 * N;
    return (lane & ~kDistance) + kUpper * kDistance + ((lane & kDistance) != 0 ? N : 0);
  }
};

template <class Cell, int N, int kDistance = N / 2>
MP_FN void transpose(Vec<Cell, N> (&rows)[N]) {
#pragma GCC unroll 16
  for (int row = 0; row < N; ++row) {
    if ((row & kDistance) != 0) continue;
    const Vec<Cell, N> a = rows[row];
    const Vec<Cell, N> b = rows[row | kDistance];
    rows[row] = shuffle<Round<Cell, N, kDistance, 0>>(a, b);
    rows[row | kDistance] = shuffle<Round<Cell, N, kDistance, 1>>(a, b);
  }
  if constexpr (kDistance > 1) transpose<Cell, N, kDistance / 2>(rows);
}

template <bool kIn, int N, class T, class Cell>
MP_FN void move(T* tensor, Cell* tile) {
  if constexpr (kIn) {
    store_bits(tile, load<N>(tensor));
  } else {
    store<N>(tensor, load_bits<Vec<Cell, N>>(tile));
  }
}

template <bool kIn, class T, class Cell>
MP_FN void move_adjacent(T* tensor, Cell* tile, Long count) {
  constexpr int N = kLanes<Cell>;
  for (Long at = 0; at < count - N; at += N) prefetch_after<N>(tensor + at), move<kIn, N>(tensor + at, tile + at);
  move<kIn, N>(tensor + count - N, tile + count - N);
}

// At most a vector of lanes, each with at least a vector of adjacent pixels.
template <bool kIn, bool kIsWhole, class T, class Cell>
void move_planes(T* tensor, Extent lanes, Long pixels, Cell* tile, Long width) {
  constexpr int N = kLanes<Cell>;
  constexpr int kAhead = 3 * cpu::kCacheLine / sizeof(T);
  for (Long next = 0; next < pixels; next += N) {
    T* plane = tensor + lesser(next, pixels - N);
    Cell* cells = tile + lesser(next, pixels - N) * width;
    Vec<Cell, N> rows[N];
#pragma GCC unroll 16
    for (int row = 0; row < N; ++row) {
      if constexpr (kIn) {
        __builtin_prefetch(plane + kAhead);
        rows[row] = load<N>(plane);
        if (kIsWhole || row + 1 < lanes.length) plane += lanes.stride;
      } else {
        rows[row] = load_bits<Vec<Cell, N>>(cells + row * width);
      }
    }
    transpose<Cell, N>(rows);
#pragma GCC unroll 16
    for (int row = 0; row < N; ++row) {
      if constexpr (kIn) {
        store_bits(cells + row * width, rows[row]);
      } else if (kIsWhole || row < lanes.length) {
        __builtin_prefetch(plane + kAhead, 1);
        store<N>(plane, rows[row]);
        plane += lanes.stride;
      }
    }
  }
}

template <bool kIn, class T, class Cell>
void move_row(T* tensor, Extent lanes, Extent pixels, Cell* tile, Long width) {
  constexpr int N = kLanes<Cell>;
  if (pixels.stride == 1 && pixels.length >= N && width % N == 0) {
    for (Long first = 0; first < lanes.length; first += N) {
      const auto move_some =
          first + N <= lanes.length ? move_planes<kIn, true, T, Cell> : move_planes<kIn, false, T, Cell>;
      move_some(tensor + first * lanes.stride, {lanes.length - first, lanes.stride}, pixels.length, tile + first,
                width);
    }
    return;
  }
  const bool is_dense = lanes.length == width && pixels.stride == width && (width == 1 || lanes.stride == 1);
  if (is_dense && pixels.length * width >= N) return move_adjacent<kIn>(tensor, tile, pixels.length * width);
  if (kIn && lanes.length < width) __builtin_memset(tile, 0, pixels.length * width * sizeof(Cell));
  for (Long pixel = 0; pixel < pixels.length; ++pixel, tensor += pixels.stride, tile += width) {
    if (lanes.stride == 1 && lanes.length >= N) {
      move_adjacent<kIn>(tensor, tile, lanes.length);
    } else {
      for (Long lane = 0; lane < lanes.length; ++lane) move<kIn, 1>(tensor + lane * lanes.stride, tile + lane);
    }
  }
}

template <bool kIn, class T, class Cell>
void move_block(Block block, Cell* tile, Long width) {
  T* first = static_cast<T*>(const_cast<void*>(block.data)) + block.offset;
  if (width * block.z.length * block.y.length * block.x.length == 1) return move<kIn, 1>(first, tile);
  merge_extents(block.z, block.y, block.x);
  for (Long z = 0; z < block.z.length; ++z) {
    for (Long y = 0; y < block.y.length; ++y, tile += block.x.length * width) {
      move_row<kIn>(first + z * block.z.stride + y * block.y.stride, block.lanes, block.x, tile, width);
    }
  }
}

template <bool kIn, class Cell>
void move_any(const Block& block, Cell* tile, Long width) {
  if (block.z.length * block.y.length * block.x.length == 0) return;
  if constexpr (std::is_integral_v<Cell>) {
    if (block.dtype == DType::kUInt8) return move_block<kIn, Byte>(block, tile, width);
    block.dtype == DType::kInt32 ? move_block<kIn, int>(block, tile, width) : move_block<kIn, Long>(block, tile, width);
  } else {
    with_float(block.dtype, [&](auto element) {
      using T = decltype(element);
      if constexpr (std::is_same_v<Wide<T>, Cell>) move_block<kIn, T>(block, tile, width);
    });
  }
}

}  // namespace

template <class Cell>
void load_tile(const Block& block, Cell* tile, Long width) {
  move_any<true>(block, tile, width);
}

template <class Cell>
void store_tile(const Cell* tile, Long width, const Block& block) {
  move_any<false>(block, const_cast<Cell*>(tile), width);
}

template void load_tile(const Block&, float*, Long);
template void load_tile(const Block&, double*, Long);
template void store_tile(const float*, Long, const Block&);
template void store_tile(const double*, Long, const Block&);
template void store_tile(const int*, Long, const Block&);
template void store_tile(const Long*, Long, const Block&);

}  // namespace MILLPOND_ISA
}  // namespace millpond::simd
