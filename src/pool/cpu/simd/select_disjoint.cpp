// The gradient of max pooling where windows do not overlap. An input gets one gradient or zero, so bits are selected
// and nothing is widened, summed or rounded. Vectors lie along the channels, or along rows whose windows are pairs.
// Owner:      a task owns a block of the input gradient.
// Repeatable: nothing is summed.
// Cost:       one comparison for each vector that is written.
#include "pool/cpu/jobs.h"
#include "runtime/cpu/simd/shuffle.h"
#include "runtime/cpu/simd/streams.h"

namespace millpond::pool::tuned {
namespace {

using namespace simd;

// Follows an axis's inputs without dividing.
class Cursor {
 public:
  MP_FN Cursor(const Axis<Long>& axis, Long input)
      : output(strides_in(axis, input + axis.before)), tap(input + axis.before - output * axis.stride), axis_(axis) {}

  [[nodiscard]] MP_FN bool is_in_window() const { return tap < axis_.taps && output < axis_.outputs; }
  MP_FN void operator++() {
    if (++tap == axis_.stride) tap = 0, ++output;
  }

  Long output, tap;

 private:
  const Axis<Long>& axis_;
};

// The outputs whose windows hold a row of inputs, and the place there of that row's first tap.
template <class Bits>
struct Source {
  const Bits* gradients;
  const Byte* places;
  Long place;

  template <int N>
  [[nodiscard]] MP_FN Vec<Bits, N> winnings(Long gradient, Long position, Long tap) const {
    const auto won = load_bytes<Bits, N>(places + position) == static_cast<Bits>(place + tap);
    return won ? load_bits<Vec<Bits, N>>(gradients + gradient) : Vec<Bits, N>{};
  }
};

// N is 1 for the one channel of a plane.
template <int N, class Bits>
MP_FN void select_pixels(const Params& p, Source<Bits> source, Range<Long> columns, Long channels, Bits* row) {
  Cursor x(p.x, columns.begin);
  for (Bits* pixel = row + columns.begin * p.input.x; columns.begin < columns.end; ++columns.begin, ++x) {
    for (Long next = 0; next < channels; next += N) {
      const Long lane = lesser(next, channels - N);
      if (N > 1) prefetch_after<N>(pixel + lane);
      store_bits(pixel + lane, x.is_in_window() ? source.template winnings<N>(x.output * p.output.x + lane,
                                                                              x.output * p.positions.x + lane, x.tap)
                                                : Vec<Bits, N>{});
    }
    pixel += p.input.x;
  }
}

template <class Bits>
MP_FN void select_pairs(const Params& p, Source<Bits> source, Range<Long> columns, Bits* row) {
  constexpr int N = kLanes<Bits>;
  const Range<Long> pairs = {columns.begin / 2, lesser(columns.end / 2, p.x.outputs)};
  if (pairs.end - pairs.begin >= N) {
    for (Long next = pairs.begin; next < pairs.end; next += N) {
      const Long x = lesser(next, pairs.end - N);
      const auto even = source.template winnings<N>(x, x, 0);
      const auto odd = source.template winnings<N>(x, x, 1);
      prefetch_after<2 * N>(row + 2 * x);
      store_bits(row + 2 * x, interleave<0>(even, odd));
      store_bits(row + 2 * x + N, interleave<1>(even, odd));
    }
    columns.begin = 2 * pairs.end;
  }
  if (columns.begin < columns.end) select_pixels<1>(p, source, columns, 1, row);
}

template <class Bits>
void select_blocks(const SelectDisjointJob& job, Range<Long> tasks) {
  const Params p = job.problem.params;  // A copy, which no store can alias.
  const bool is_planar = job.is_planar;
  const auto* gradients = static_cast<const Bits*>(job.problem.source);
  const auto* places = static_cast<const Byte*>(job.problem.positions);
  for (Long task = tasks.begin; task < tasks.end; ++task) {
    const Five first = job.blocks.first_of(task);
    const Five size = job.blocks.size_from(first);
    const Range<Long> columns = {first.x, first.x + size.x};
    const Long channels = is_planar ? 1 : size.c;
    for (Long c = first.c; c < first.c + size.c; c += channels) {
      Cursor z(p.z, first.z);
      for (Long slice = first.z; slice < first.z + size.z; ++slice, ++z) {
        Bits* row = static_cast<Bits*>(job.problem.result) + offset_of({first.n, c, slice, first.y, 0}, p.input);
        Cursor y(p.y, first.y);
        for (Long left = size.y; left > 0; --left, ++y, row += p.input.y) {
          if (!z.is_in_window() || !y.is_in_window()) {
            clear(row + first.x * channels, size.x * channels);
            continue;
          }
          const Five at = {first.n, c, z.output, y.output, 0};
          const Source<Bits> source = {gradients + offset_of(at, p.output), places + offset_of(at, p.positions),
                                       (z.tap * p.y.taps + y.tap) * p.x.taps};
          is_planar ? select_pairs(p, source, columns, row)
                    : select_pixels<kLanes<Bits>>(p, source, columns, channels, row);
        }
      }
    }
  }
}

}  // namespace

template <cpu::Isa>
void SelectDisjointJob::run(Range<Long> tasks, char* /*scratch*/) const {
  if (problem.dtype == DType::kFloat64) return select_blocks<Long>(*this, tasks);
  problem.dtype == DType::kFloat32 ? select_blocks<int>(*this, tasks) : select_blocks<short>(*this, tasks);
}
template void SelectDisjointJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::pool::tuned
