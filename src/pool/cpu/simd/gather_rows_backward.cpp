// The gradient of max pooling on planar tensors, for small windows, with vectors along the rows. Inputs that are a
// stride apart, a phase, have the same place in adjacent windows, so they read adjacent gradients.
// Owner:      a task owns a block of whole rows of the input gradient.
// Repeatable: each lane takes its windows in row-major order.
// Cost:       the block's outputs are copied into rows with margins; then one step per tap and vector of outputs.
#include "pool/cpu/jobs.h"
#include "runtime/cpu/simd/shuffle.h"
#include "runtime/cpu/simd/streams.h"

namespace millpond::pool::tuned {
namespace {

using namespace simd;

// One channel's outputs near a block. Their margins have a place that no input has.
template <class W>
struct Outputs {
  W* gradients;
  Rank<W>* places;
  Long pitch;
  Neighbours near;

  [[nodiscard]] MP_FN Long row_at(Long z, Long y) const {
    return ((z - near.z.begin) * (near.y.end - near.y.begin) + y - near.y.begin) * pitch;
  }
};

template <class T, class W = Wide<T>>
MP_FN void copy_outputs(const Params& p, const T* gradients, const Byte* places, const Outputs<W>& outputs) {
  constexpr int N = kLanes<W>;
  for (Long z = outputs.near.z.begin; z < outputs.near.z.end; ++z) {
    for (Long y = outputs.near.y.begin; y < outputs.near.y.end; ++y) {
      const T* gradient = gradients + z * p.output.z + y * p.output.y;
      const Byte* place = places + z * p.positions.z + y * p.positions.y;
      const Long row = outputs.row_at(z, y);
      for (Long next = 0; next < p.x.outputs; next += N) {
        const Long x = lesser(next, p.x.outputs - N);
        prefetch_after<N>(gradient + x);
        store_bits(outputs.gradients + row + x, load<N>(gradient + x));
        store_bits(outputs.places + row + x, load_bytes<Rank<W>, N>(place + x));
      }
    }
  }
}

// A row of outputs whose windows hold a row of inputs, and the place there of that row's first tap.
struct Source {
  int offset, place;
};

// kTaps is that of `x`, or 0 to read it there.
template <int kStride, int kTaps, class T, class W = Wide<T>>
MP_FN void gather_row(const Axis<Long>& x, const Outputs<W>& outputs, const Source* sources, const Source* end,
                      T* result) {
  constexpr int N = kLanes<W>;
  const int taps = kTaps != 0 ? kTaps : static_cast<int>(x.taps);
  for (Long next = 0; next < x.length; next += kStride * N) {
    const Long first = lesser(next, x.length - kStride * N);
    const Long padded = first + x.before;
    Vec<W, N> sums[kStride] = {};
    for (const Source* source = sources; source < end; ++source) {
      for (int phase = 0; phase < kStride; ++phase) {
        const Long nearest = source->offset + ((padded + kStride - 1 - phase) >> (kStride - 1));
        for (int back = (taps + kStride - 1 - phase) / kStride - 1; back >= 0; --back) {
          const auto is_ours = load_bits<Vec<Rank<W>, N>>(outputs.places + nearest - back) ==
                               static_cast<Rank<W>>(source->place + phase + back * kStride);
          sums[phase] = is_ours ? sums[phase] + load<N>(outputs.gradients + nearest - back) : sums[phase];
        }
      }
    }
    prefetch_after<kStride * N>(result + first);
    if constexpr (kStride == 1) {
      store<N>(result + first, sums[0]);
    } else {
      const Vec<W, N> even = padded % 2 == 0 ? sums[0] : sums[1];
      const Vec<W, N> odd = padded % 2 == 0 ? sums[1] : sums[0];
      store<N>(result + first, interleave<0>(even, odd));
      store<N>(result + first + N, interleave<1>(even, odd));
    }
  }
}

template <int kStride, int kTaps, class T, class W = Wide<T>>
void gather_rows(const Params& given, const Outputs<W> outputs, Five first, Five size, T* result) {
  const Axis<Long> depth = given.z;  // Copies, which no store can alias.
  const Axis<Long> down = given.y;
  const Axis<Long> across = given.x;
  Source sources[kPlacesInByte];
  for (Long z = first.z; z < first.z + size.z; ++z) {
    const Range<Long> slices = outputs_near(kSliding, depth, z);
    for (Long y = first.y; y < first.y + size.y; ++y) {
      const Range<Long> rows = outputs_near(kSliding, down, y);
      Source* end = sources;
      for (Long k = slices.begin; k < slices.end; ++k) {
        for (Long j = rows.begin; j < rows.end; ++j) {
          const Long tap = (z + depth.before - k * depth.stride) * down.taps + y + down.before - j * down.stride;
          *end++ = {static_cast<int>(outputs.row_at(k, j)), static_cast<int>(tap * across.taps)};
        }
      }
      gather_row<kStride, kTaps>(across, outputs, sources, end, result + z * given.input.z + y * given.input.y);
    }
  }
}

template <class T>
void gather_blocks(const GatherRowsBackwardJob& job, Range<Long> tasks, char* scratch) {
  using W = Wide<T>;
  const Params p = job.problem.params;
  const auto gather = p.x.stride == 1 ? gather_rows<1, 0, T>
                      : p.x.taps == 3 ? gather_rows<2, 3, T>
                                      : gather_rows<2, 0, T>;
  W* gradients = take<W>(scratch, job.rows * job.pitch);
  auto* places = take<Rank<W>>(scratch, job.rows * job.pitch);
  __builtin_memset(places, -1, job.rows * job.pitch * sizeof(W));
  for (Long task = tasks.begin; task < tasks.end; ++task) {
    const Five first = job.blocks.first_of(task);
    const Five size = job.blocks.size_from(first);
    const Outputs<W> outputs = {gradients + p.x.taps, places + p.x.taps, job.pitch,
                                neighbours_of_block(p, first, size)};
    for (Five channel = {first.n, first.c, 0, 0, 0}; channel.c < first.c + size.c; ++channel.c) {
      copy_outputs(p, static_cast<const T*>(job.problem.source) + offset_of(channel, p.output),
                   static_cast<const Byte*>(job.problem.positions) + offset_of(channel, p.positions), outputs);
      gather(p, outputs, first, size, static_cast<T*>(job.problem.result) + offset_of(channel, p.input));
    }
  }
}

}  // namespace

template <cpu::Isa>
void GatherRowsBackwardJob::run(Range<Long> tasks, char* scratch) const {
  with_float(problem.dtype, [&](auto element) { gather_blocks<decltype(element)>(*this, tasks, scratch); });
}
template void GatherRowsBackwardJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::pool::tuned
