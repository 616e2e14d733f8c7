// Max and average pooling, forward and backward, with a vector's lanes along the channels.
// Owner:      a task owns a block of the written tensor. Adjacent channels are read where they lie; any other layout is
//             staged, through tiles in which they are adjacent. So one loop serves every window, rank and row length.
// Repeatable: each lane takes its window's taps in row-major order.
// Cost:       one step per tap and vector, and for a staged block two transpositions.
#include "pool/cpu/simd/spans.h"
#include "pool/portable/sums.h"
#include "runtime/cpu/simd/maxima.h"

namespace millpond::pool::tuned {
namespace {

using namespace simd;

enum class Kind { kMax, kTrackedMax, kAverage, kShares, kWinnings };

// A block's tensors, or their tiles. Positions that are read have the strides of the source.
template <class T>
struct Buffers {
  const T* source;
  T* results;
  Five strides;
  void* positions;
  DType position_dtype;
  Five position_strides;
};

template <class T>
struct Pixel {
  using W = Wide<T>;
  const T* first;  // Its window's first tap.
  Span z, y, x;
  const Tables<W>& tables;

  // Calls `visit(taps, k, j)` for row j of slice k.
  template <class Visit>
  MP_FN void for_each_row(Long lane, Visit&& visit) const {
    const T* slice = first + lane;
    for (int k = 0; k < z.count; ++k, slice += tables.z.step) {
      const T* row = slice;
      for (int j = 0; j < y.count; ++j, row += tables.y.step) visit(row, k, j);
    }
  }
};

// The processor follows too few streams for a window of many rows.
template <int kCount, class T>
MP_FN void prefetch_after(const T* taps) {
  constexpr int kAhead = 1024;
  for (int byte = 0; byte < kCount * int{sizeof(T)}; byte += cpu::kCacheLine)
    __builtin_prefetch(reinterpret_cast<const char*>(taps) + kAhead + byte, 0, 2);
}

template <int U, bool kTracks, class T, int N = kLanes<Wide<T>>>
MP_FN void find_largest(const Pixel<T>& pixel, Long lane, int none, Vec<Wide<T>, N> (&best)[U],
                        Vec<Rank<T>, N> (&winners)[U]) {
  const bool is_empty = pixel.z.count == 0 || pixel.y.count == 0 || pixel.x.count == 0;
  const Rank<T> first = is_empty ? none : pixel.z.first + pixel.y.first + pixel.x.first;
  take_largest<U, N, kTracks>(best, winners, first, [&](auto offer) MP_INLINED {
    pixel.for_each_row(lane, [&](const T* taps, int k, int j) MP_INLINED {
      Long number = first + Long{k} * pixel.tables.z.number_step + Long{j} * pixel.tables.y.number_step;
      for (int i = 0; i < pixel.x.count; ++i, taps += pixel.tables.x.step, number += pixel.tables.x.number_step) {
        prefetch_after<U * N>(taps);
        offer(taps, N, number);
      }
    });
  });
}

template <int U, class T, int N = kLanes<Wide<T>>>
MP_FN void add_taps(const Pixel<T>& pixel, Long lane, Vec<Wide<T>, N> (&sums)[U]) {
  Vec<Wide<T>, N> earlier[U] = {};
  int terms = 0;
  pixel.for_each_row(lane, [&](const T* taps, int /*k*/, int /*j*/) MP_INLINED {
    for (int i = 0; i < pixel.x.count; ++i, taps += pixel.tables.x.step) {
      prefetch_after<U * N>(taps);
      for (int u = 0; u < U; ++u) sums[u] += load<N>(taps + u * N);
    }
    if (__builtin_expect((terms += pixel.x.count) < kBatchTerms, 1)) return;
    for (int u = 0; u < U; ++u) earlier[u] += sums[u], sums[u] = Vec<Wide<T>, N>{};
    terms = 0;
  });
  for (int u = 0; u < U; ++u) sums[u] += earlier[u];
}

template <int U, class T, int N = kLanes<Wide<T>>>
MP_FN void add_shares(const Pixel<T>& pixel, Long lane, Wide<T> scale, Vec<Wide<T>, N> (&sums)[U]) {
  const Wide<T>* across = pixel.tables.x.weights + pixel.x.first;
  pixel.for_each_row(lane, [&](const T* taps, int k, int j) MP_INLINED {
    const Wide<T> down = scale * pixel.tables.z.weights[pixel.z.first + k] * pixel.tables.y.weights[pixel.y.first + j];
    for (int i = 0; i < pixel.x.count; ++i, taps += pixel.tables.x.step) {
      for (int u = 0; u < U; ++u) sums[u] = add_scaled(sums[u], down * across[i], load<N>(taps + u * N));
    }
  });
}

// `own` is the pixel's number, from which a window's origin leaves its place there.
template <int U, class T, int N = kLanes<Wide<T>>>
MP_FN void add_winnings(const Pixel<T>& pixel, Long lane, const Byte* places, int own, Vec<Wide<T>, N> (&sums)[U]) {
  const int* across = pixel.tables.x.origins + pixel.x.first;
  pixel.for_each_row(lane, [&](const T* taps, int k, int j) MP_INLINED {
    const int row = own - pixel.tables.z.origins[pixel.z.first + k] - pixel.tables.y.origins[pixel.y.first + j];
    const Byte* winners = places + (taps - pixel.first);
    for (int i = 0; i < pixel.x.count; ++i, taps += pixel.tables.x.step, winners += pixel.tables.x.step) {
      for (int u = 0; u < U; ++u) {
        const auto is_ours = load_bytes<Rank<T>, N>(winners + u * N) == static_cast<Rank<T>>(row - across[i]);
        sums[u] = is_ours ? sums[u] + load<N>(taps + u * N) : sums[u];
      }
    }
  });
}

template <int N, class T, class V, int U>
MP_FN void store_positions(const Buffers<T>& buffers, Long offset, const V (&winners)[U]) {
  const Long stride = buffers.position_strides.c;
  if (buffers.position_dtype == DType::kUInt8)
    return store_group<N>(static_cast<Byte*>(buffers.positions) + offset, stride, winners);
  if (buffers.position_dtype == DType::kInt32)
    return store_group<N>(static_cast<int*>(buffers.positions) + offset, 1, winners);
  store_group<N>(static_cast<Long*>(buffers.positions) + offset, stride, winners);
}

// `tables` and `buffers` are copies, which no store can alias.
template <Kind kKind, class T>
__attribute__((noinline)) void pool_pixels(const Params& p, const Tables<Wide<T>> tables, Five size,
                                           const Buffers<T> buffers) {
  using W = Wide<T>;
  constexpr int N = kLanes<W>;
  const W fixed = p.divisor.fixed != 0 ? static_cast<W>(p.divisor.fixed) : 1;
  const W scale = 1 / fixed;
  const int none = p.recorded == kPlaces ? 0 : -1;
  for (int z = 0; z < size.z; ++z) {
    for (int y = 0; y < size.y; ++y) {
      Pixel<T> pixel{nullptr, tables.z.spans[z], tables.y.spans[y], {}, tables};
      const W row_divisor = fixed * static_cast<W>(pixel.z.counted * pixel.y.counted);
      for (int x = 0; x < size.x; ++x) {
        pixel.x = tables.x.spans[x];
        const Long offset = pixel.z.offset + pixel.y.offset + pixel.x.offset;
        pixel.first = buffers.source + offset;
        T* result = buffers.results + offset_of({0, 0, z, y, x}, buffers.strides);
        for_each_group<N>(size.c, [&](auto vectors, Long lane) MP_INLINED {
          constexpr int U = vectors();
          Vec<W, N> values[U] = {};
          Vec<Rank<T>, N> winners[U];
          if constexpr (kKind == Kind::kWinnings) {
            const int own = z * tables.z.number_step + y * tables.y.number_step + x;
            add_winnings<U>(pixel, lane, static_cast<const Byte*>(buffers.positions) + offset, own, values);
          } else if constexpr (kKind == Kind::kShares) {
            add_shares<U>(pixel, lane, scale, values);
          } else if constexpr (kKind == Kind::kAverage) {
            add_taps<U>(pixel, lane, values);
            const W divisor = row_divisor * static_cast<W>(pixel.x.counted);
            // The error of a reciprocal is lost in the rounding to 16 bits.
            for (int u = 0; u < U; ++u) values[u] = sizeof(T) == 2 ? values[u] * (1 / divisor) : values[u] / divisor;
          } else {
            find_largest<U, kKind == Kind::kTrackedMax>(pixel, lane, none, values, winners);
          }
          store_group<N>(result + lane * buffers.strides.c, buffers.strides.c, values);
          if constexpr (kKind == Kind::kTrackedMax) {
            store_positions<N>(buffers, offset_of({0, lane, z, y, x}, buffers.position_strides), winners);
          }
        });
      }
    }
  }
}

template <class T>
void pool_block(const Problem& problem, const Tables<Wide<T>>& tables, Five size, const Buffers<T>& buffers) {
  const Params& p = problem.params;
  switch (problem.operation) {
    case Operation::kMaxBackward: return pool_pixels<Kind::kWinnings>(p, tables, size, buffers);
    case Operation::kAverageBackward: return pool_pixels<Kind::kShares>(p, tables, size, buffers);
    case Operation::kAverage: return pool_pixels<Kind::kAverage>(p, tables, size, buffers);
    default:
      if (p.recorded == kNoPositions) return pool_pixels<Kind::kMax>(p, tables, size, buffers);
      pool_pixels<Kind::kTrackedMax>(p, tables, size, buffers);
  }
}

// A block, and the part of the source that it reads.
struct Extents {
  Five first, size, first_read, size_read;
};

MP_FN DType position_dtype(const Params& p) { return p.recorded == kPlaces ? DType::kUInt8 : DType::kInt64; }

template <class T>
void pool_directly(const Problem& problem, const Tables<Wide<T>>& tables, const Extents& at) {
  const Params& p = problem.params;
  const bool backward = problem.writes_input_side();
  const Five written = backward ? p.input : p.output;
  const Long position = offset_of(backward ? at.first_read : at.first, p.positions) * (p.recorded == kPlaces ? 1 : 8);
  pool_block<T>(problem, tables, at.size,
                {static_cast<const T*>(problem.source) + offset_of(at.first_read, backward ? p.output : p.input),
                 static_cast<T*>(problem.result) + offset_of(at.first, written), written,
                 static_cast<char*>(problem.positions) + position, position_dtype(p), p.positions});
}

template <class W>
void pool_through_tiles(const LanesJob& job, const Tables<W>& tables, const Extents& at, char* scratch) {
  const Problem& problem = job.problem;
  const Params& p = problem.params;
  const bool backward = problem.writes_input_side();
  const Long width = job.blocks.size.c;
  W* source = take<W>(scratch, pixels_of(job.most_read) * width);
  W* results = take<W>(scratch, pixels_of(job.blocks.size) * width);
  auto* positions = reinterpret_cast<Rank<W>*>(scratch);
  load_tile(block_of(problem.source, problem.dtype, backward ? p.output : p.input, at.first_read, at.size_read), source,
            width);
  const Five size = {1, ceil_div<Long>(at.size.c, kLanes<W>) * kLanes<W>, at.size.z, at.size.y, at.size.x};
  const Five strides = {0, 1, size.y * size.x * width, size.x * width, width};
  pool_block<W>(problem, tables, size,
                {source, results, strides, positions, sizeof(W) == 4 ? DType::kInt32 : DType::kInt64, strides});
  store_tile(results, width, block_of(problem.result, problem.dtype, backward ? p.input : p.output, at.first, at.size));
  if (p.recorded != kNoPositions) {
    store_tile(positions, width, block_of(problem.positions, position_dtype(p), p.positions, at.first, at.size));
  }
}

template <class T>
void pool_blocks(const LanesJob& job, Range<Long> tasks, char* scratch) {
  const Problem& problem = job.problem;
  const Params& p = problem.params;
  const Five most = job.blocks.size;
  const Five gradients = problem.writes_input_side() ? job.most_read : Five{};
  Tables<Wide<T>> tables{
      {scratch, most.z, gradients.z}, {scratch, most.y, gradients.y}, {scratch, most.x, gradients.x}};
  const Five strides = problem.writes_input_side() ? p.output : p.input;
  const Long row_unit = p.recorded == kPlaces ? p.x.taps : p.recorded == kIndices ? p.x.length : 0;
  const Long slice_unit = row_unit * (p.recorded == kPlaces ? p.y.taps : p.y.length);
  for (Long task = tasks.begin; task < tasks.end; ++task) {
    const Five first = job.blocks.first_of(task);
    const Five size = job.blocks.size_from(first);
    Five read = size;
    read.x = tables.x.cover(problem, p.x, {first.x, first.x + size.x}, job.is_staged ? most.c : strides.x, 1);
    read.y = tables.y.cover(problem, p.y, {first.y, first.y + size.y}, job.is_staged ? read.x * most.c : strides.y,
                            row_unit);
    read.z = tables.z.cover(problem, p.z, {first.z, first.z + size.z},
                            job.is_staged ? read.y * read.x * most.c : strides.z, slice_unit);
    const Extents at = {
        first, size, {first.n, first.c, tables.z.read.begin, tables.y.read.begin, tables.x.read.begin}, read};
    job.is_staged ? pool_through_tiles(job, tables, at, scratch) : pool_directly<T>(problem, tables, at);
  }
}

}  // namespace

template <cpu::Isa>
void LanesJob::run(Range<Long> tasks, char* scratch) const {
  with_float(problem.dtype, [&](auto element) { pool_blocks<decltype(element)>(*this, tasks, scratch); });
}
template void LanesJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::pool::tuned
