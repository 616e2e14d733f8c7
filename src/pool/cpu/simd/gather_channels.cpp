// Max and average pooling, forward and backward, with a vector's lanes along the channels.
// Owner:      a task owns a block of the written tensor. Adjacent channels are read where they lie; any other layout is
//             staged, through tiles in which they are adjacent. So one loop serves every window, rank and row length.
// Repeatable: each lane takes its window's taps in row-major order.
// Cost:       one step per tap and vector, and for a staged block two transpositions.
#include "pool/cpu/simd/spans.h"
#include "pool/portable/sums.h"
#include "runtime/cpu/simd/maxima.h"
#include "runtime/cpu/simd/streams.h"

namespace millpond::pool::tuned {
namespace {

using namespace simd;

enum class Kind { kMax, kTrackedMax, kAverage, kShares, kWinnings };

// A block's tensors, or their tiles.
template <class T>
struct Buffers {
  const T* source;
  T* results;
  Five strides;
  void* positions;
  DType position_dtype;
  Five position_strides;
  bool reads_ahead, writes_ahead;
  bool is_narrow;  // Whether the results end as 16 bits.
};

template <class T>
struct Pixel {
  using W = Wide<T>;
  const T* first;  // Its window's first tap.
  Span z, y, x;
  const Tables<W>& tables;
  bool reads_ahead;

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

template <int U, bool kTracks, class T, int N = kLanes<Wide<T>>>
MP_FN void find_largest(const Pixel<T>& pixel, Long lane, int none, Vec<Wide<T>, N> (&best)[U],
                        Vec<Rank<T>, N> (&winners)[U]) {
  const bool is_empty = pixel.z.count == 0 || pixel.y.count == 0 || pixel.x.count == 0;
  const Rank<T> first = is_empty ? none : pixel.z.first + pixel.y.first + pixel.x.first;
  take_largest<U, N, kTracks>(best, winners, numbered<N, T>(first), [&](auto offer) MP_INLINED {
    pixel.for_each_row(lane, [&](const T* taps, int k, int j) MP_INLINED {
      Long number = first + Long{k} * pixel.tables.z.number_step + Long{j} * pixel.tables.y.number_step;
      for (int i = 0; i < pixel.x.count; ++i, taps += pixel.tables.x.step, number += pixel.tables.x.number_step) {
        if (pixel.reads_ahead) prefetch_after<U * N>(taps);
        offer(taps, N, numbered<N, T>(number));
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
      if (pixel.reads_ahead) prefetch_after<U * N>(taps);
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

// Inputs that lie in the same windows get the same share. How far back such a neighbour's channels are, or 0.
template <class W>
MP_FN Long distance_to_twin(const Tables<W>& tables, Five at, Five strides) {
  if (strides.c != 1) return 0;
  return tables.x.repeats(at.x)   ? strides.x
         : tables.y.repeats(at.y) ? strides.y
         : tables.z.repeats(at.z) ? strides.z
                                  : 0;
}

template <class T, int N = kLanes<Wide<T>>>
MP_FN void repeat_pixel(const T* twin, T* result, Long channels, bool writes_ahead) {
  for (Long next = 0; next < channels; next += N) {
    const Long lane = lesser(next, channels - N);
    if (writes_ahead) prefetch_after<N>(result + lane);
    store_bits(result + lane, load_bits<Vec<Byte, N * sizeof(T)>>(twin + lane));
  }
}

// `own` is the pixel's number, from which a window's origin leaves its place there.
template <int U, class T, int N = kLanes<Wide<T>>>
MP_FN void add_winnings(const Pixel<T>& pixel, Long lane, const Byte* places, Five strides, int own,
                        Vec<Wide<T>, N> (&sums)[U]) {
  const int* across = pixel.tables.x.origins + pixel.x.first;
  pixel.for_each_row(lane, [&](const T* taps, int k, int j) MP_INLINED {
    const int row = own - pixel.tables.z.origins[pixel.z.first + k] - pixel.tables.y.origins[pixel.y.first + j];
    const Byte* winners =
        places + offset_of({0, 0, pixel.z.first + k, pixel.y.first + j, pixel.x.first}, strides) + lane;
    for (int i = 0; i < pixel.x.count; ++i, taps += pixel.tables.x.step, winners += strides.x) {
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
      Pixel<T> pixel{nullptr, tables.z.spans[z], tables.y.spans[y], {}, tables, buffers.reads_ahead};
      const W row_divisor = fixed * static_cast<W>(pixel.z.counted * pixel.y.counted);
      for (int x = 0; x < size.x; ++x) {
        pixel.x = tables.x.spans[x];
        const Long offset = pixel.z.offset + pixel.y.offset + pixel.x.offset;
        pixel.first = buffers.source + offset;
        T* result = buffers.results + offset_of({0, 0, z, y, x}, buffers.strides);
        if (const Long back = kKind == Kind::kShares ? distance_to_twin(tables, {0, 0, z, y, x}, buffers.strides) : 0) {
          repeat_pixel(result - back, result, size.c, buffers.writes_ahead);
          continue;
        }
        cover_with_groups<N>(size.c, [&](auto vectors, Long lane) MP_INLINED {
          constexpr int U = vectors();
          if (buffers.writes_ahead) prefetch_after<U * N>(result + lane);
          Vec<W, N> values[U] = {};
          Vec<Rank<T>, N> winners[U];
          if constexpr (kKind == Kind::kWinnings) {
            const int own = z * tables.z.number_step + y * tables.y.number_step + x;
            add_winnings<U>(pixel, lane, static_cast<const Byte*>(buffers.positions), buffers.position_strides, own,
                            values);
          } else if constexpr (kKind == Kind::kShares) {
            add_shares<U>(pixel, lane, scale, values);
          } else if constexpr (kKind == Kind::kAverage) {
            add_taps<U>(pixel, lane, values);
            const W divisor = row_divisor * static_cast<W>(pixel.x.counted);
            for (int u = 0; u < U; ++u) values[u] = divided(values[u], divisor, buffers.is_narrow);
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
    case Operation::kLpBackward:
    case Operation::kAverageBackward: return pool_pixels<Kind::kShares>(p, tables, size, buffers);
    case Operation::kLp:
    case Operation::kAverage: return pool_pixels<Kind::kAverage>(p, tables, size, buffers);
    default:
      if (p.recorded == kNoPositions) return pool_pixels<Kind::kMax>(p, tables, size, buffers);
      pool_pixels<Kind::kTrackedMax>(p, tables, size, buffers);
  }
}

template <class T>
void pool_directly(const GatherChannelsJob& job, const Tables<Wide<T>>& tables, const Extents& at) {
  const Problem& problem = job.problem;
  const Params& p = problem.params;
  const bool backward = problem.writes_input_side();
  const Five written = backward ? p.input : p.output;
  const Long position = offset_of(backward ? at.first_read : at.first, p.positions) * (p.recorded == kPlaces ? 1 : 8);
  pool_block<T>(problem, tables, at.size,
                {static_cast<const T*>(problem.source) + offset_of(at.first_read, backward ? p.output : p.input),
                 static_cast<T*>(problem.result) + offset_of(at.first, written), written,
                 static_cast<char*>(problem.positions) + position, position_dtype(p), p.positions, job.reads_ahead,
                 true, sizeof(T) == 2});
}

template <class W>
void pool_through_tiles(const GatherChannelsJob& job, const Tables<W>& tables, const Extents& at, char* scratch) {
  const Problem& problem = job.problem;
  const Long width = job.blocks.size.c;
  W* source = take<W>(scratch, pixels_of(job.most_read) * width);
  W* results = take<W>(scratch, pixels_of(job.blocks.size) * width);
  auto* positions = reinterpret_cast<Rank<W>*>(scratch);
  load_source(problem, at, source, width);
  const Five size = {1, ceil_div<Long>(at.size.c, kLanes<W>) * kLanes<W>, at.size.z, at.size.y, at.size.x};
  const Five strides = {0, 1, size.y * size.x * width, size.x * width, width};
  pool_block<W>(problem, tables, size,
                {source, results, strides, positions, sizeof(W) == 4 ? DType::kInt32 : DType::kInt64, strides, false,
                 false, is_narrow(problem)});
  store_results(problem, at, results, positions, reinterpret_cast<W*>(scratch), width);
}

template <class T>
void pool_blocks(const GatherChannelsJob& job, Range<Long> tasks, char* scratch) {
  const Problem& problem = job.problem;
  Tables<Wide<T>> tables(problem, job.blocks.size, job.most_read, scratch);
  const Five strides = problem.writes_input_side() ? problem.params.output : problem.params.input;
  const auto stride_of = [&](Long Five::*side, Five read) {
    if (!job.is_staged) return strides.*side;
    return job.blocks.size.c * (side == &Five::x ? 1 : side == &Five::y ? read.x : read.y * read.x);
  };
  for (Long task = tasks.begin; task < tasks.end; ++task) {
    const Extents at = tables.cover(problem, job.blocks, task, stride_of);
    job.is_staged ? pool_through_tiles(job, tables, at, scratch) : pool_directly<T>(job, tables, at);
  }
}

}  // namespace

template <cpu::Isa>
void GatherChannelsJob::run(Range<Long> tasks, char* scratch) const {
  with_float(problem.dtype, [&](auto element) { pool_blocks<decltype(element)>(*this, tasks, scratch); });
}
template void GatherChannelsJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::pool::tuned
