// Windows that overlap widely, one axis at a time: maxima, averages and Lp norms, and an average's gradient, which
// sums the outputs over each input. Every pass sees a dense tensor as [lines, the axis, lanes].
// Owner:      a block owns a tile of a pass's result, and a thread a run of neighbouring results along the axis.
// Repeatable: a run's windows all touch one pivot. The thread sums from there to the left, and then to the right:
//
//                             pivot
//               result 0  [######]
//               result 1   [#####|>]        # is summed leftwards, once for the run
//               result 2    [####|>>]       > is summed rightwards
//
//             Nothing is subtracted, so a large or infinite value leaves no trace in other windows.
// Cost:       (window + 2 * run) / run steps per result and axis, of which a long window takes most a chunk at a time.
// Between passes the results go through the workspace.
#include <vector>

#include "core/workspace.h"
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/passes.cuh"
#include "pool/cuda/reducers.cuh"

namespace millpond::pool {
namespace {

constexpr int kThreads = Pass::kThreads;
constexpr int kChunk = Pass::kChunk;
constexpr int kLoadsInFlight = 8;

// A word of padding after every 32 spreads threads that are an even number of elements apart over the banks.
MP_FN int padded(int at) { return at + (at >> 5); }

// The result for a stretch of the axis. A maximum may keep where on the axis it lies.
template <class Real, bool kIsMax, bool kTracks>
struct Partial {
  Real value;
  int position;

  __device__ static Partial none(int position) { return {kIsMax ? -infinity() : 0, position}; }
  __device__ Partial then(Partial later) const {
    if (!kIsMax) return {value + later.value, 0};
    return cuda::beats(later.value, value) ? later : *this;
  }
};

template <class Real>
__device__ Real taps_counted(const Layout& layout, const Pass& pass, int output) {
  return counted_taps(layout.divisor, window_at(layout.placement, undilated(pass.axis), output));
}

// One side of a tile, in the tensor.
struct Stretches {
  int first, pitch, count, length;

  __device__ bool holds(int stretch, int within) const { return (stretch < count) & (within < length); }
  __device__ int offset(int stretch, int within) const { return first + stretch * pitch + within; }
};

// The part of a pass that one block does.
struct Tile {
  int first_line, first_lane, lines, lanes;
  Range<int> written, read;

  __device__ explicit Tile(const Pass& pass) {
    first_line = blockIdx.x;
    first_lane = pass.tiles_across.peel(first_line) * pass.lanes.divisor;
    written.begin = pass.tiles_along.peel(first_line) * pass.width;
    written.end = min(written.begin + pass.width, pass.written);
    first_line *= pass.lines;
    lines = min(pass.lines, pass.all_lines - first_line);
    lanes = min(pass.lanes.divisor, pass.all_lanes - first_lane);
    read = {pass.reach.begin(written.begin), pass.reach.end(written.end - 1)};
  }

  // In a tensor whose axis has this length.
  __device__ Stretches side(const Pass& pass, int length, Range<int> part) const {
    const int first = (first_line * length + part.begin) * pass.all_lanes + first_lane;
    if (pass.tiles_across.divisor > 1) return {first, pass.all_lanes, part.end - part.begin, lanes};
    return {first, length * lanes, lines, (part.end - part.begin) * lanes};
  }
};

// How far along the axis an element of a tile's side lies.
__device__ int steps_along(const Pass& pass, int stretch, int within) {
  return pass.tiles_across.divisor > 1 ? stretch : pass.lanes.quotient(within);
}

// Beyond the tile it reads the tensor's first element, so that no branch holds the loads apart.
template <bool kIsMax, bool kIsLp, class From, class Real>
__device__ void load_tile(const Layout& layout, const Pass& pass, const Tile& tile, const From* source, Real* terms) {
  const int count = tile.lines * pass.span * pass.lanes.divisor;
  const Stretches side = tile.side(pass, pass.read, tile.read);
  for (int first = threadIdx.x; first < count; first += kLoadsInFlight * kThreads) {
    Pack<From, kLoadsInFlight> values;
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
      int stretch = first + t * kThreads;
      const int within = pass.read_stretch.peel(stretch);
      values[t] = *cuda::advanced(source, side.holds(stretch, within) ? side.offset(stretch, within) : 0);
    }
    Pack<Real, kLoadsInFlight> wide;
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) wide[t] = widen(values[t]);
    if (kIsLp && pass.is_first) wide = powers_of(wide, as_wide(layout.norm, wide[0]));
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
      if (first + t * kThreads < count) terms[padded(first) + t * padded(kThreads)] = wide[t];
    }
  }
  const int to_divide = !kIsMax && pass.is_gradient && pass.counts_taps ? count : 0;
  for (int item = threadIdx.x; item < to_divide; item += kThreads) {
    int stretch = item;
    const int within = pass.read_stretch.peel(stretch);
    const int output = min(tile.read.begin + steps_along(pass, stretch, within), pass.read - 1);
    terms[padded(item)] *= reciprocal(taps_counted<Real>(layout, pass, output));
  }
}

// A tile in shared memory. Positions count from the start of its span.
template <class Real, bool kIsMax, bool kTracks>
struct Staged {
  using P = Partial<Real, kIsMax, kTracks>;
  Real* terms;
  Real* values;  // The results, and after them the totals of the chunks.
  int* positions;
  int results;

  __device__ explicit Staged(const Pass& pass) {
    const int columns = pass.lines * pass.lanes.divisor;
    results = columns * pass.width;
    terms = cuda::pinned(cuda::dynamic_shared<Real>());
    values = terms + padded(columns * pass.span);
    positions =
        reinterpret_cast<int*>(values + padded(results + (has_chunks(pass) ? columns * pass.chunks.divisor : 0)));
  }

  __device__ static bool has_chunks(const Pass& pass) { return pass.chunks.divisor > 1; }
  __device__ P kept(int slot) const { return {values[padded(slot)], kTracks ? positions[padded(slot)] : 0}; }
  __device__ void keep(int slot, P partial) const {
    values[padded(slot)] = partial.value;
    if (kTracks) positions[padded(slot)] = partial.position;
  }

  __device__ void total_chunks(const Pass& pass, const Tile& tile) const {
    const int lanes = pass.lanes.divisor;
    for (int item = threadIdx.x; item < tile.lines * pass.chunks.divisor * lanes; item += kThreads) {
      int line = item;
      const int lane = pass.lanes.peel(line);
      const int first = pass.chunks.peel(line) * kChunk;
      P total = P::none(first);
#pragma unroll 8
      for (int at = first; at < first + kChunk; ++at)
        total = total.then({terms[padded((line * pass.span + at) * lanes + lane)], at});
      keep(results + item, total);
    }
  }

  __device__ void reduce_runs(const Pass& pass, const Tile& tile) const {
    const int lanes = pass.lanes.divisor;
    for (int item = threadIdx.x; item < tile.lines * pass.runs.divisor * lanes; item += kThreads) {
      int line = item;
      const int lane = pass.lanes.peel(line);
      const int first = tile.written.begin + pass.runs.peel(line) * pass.run;
      const int end = min(first + pass.run, tile.written.end);
      if (first >= end) continue;
      const int first_term = line * pass.span * lanes + lane;
      const int first_slot = (line * pass.width - tile.written.begin) * lanes + lane;
      const auto term = [&](int at) { return P{terms[padded(first_term + at * lanes)], at}; };

      const int pivot = pass.reach.end(first) - tile.read.begin;
      P left = P::none(pivot);
      int at = pivot;
      const int common = pass.reach.begin(end - 1) - tile.read.begin;
      if (has_chunks(pass) && at - common >= 2 * kChunk) {
        for (; at % kChunk != 0; --at) left = term(at - 1).then(left);
#pragma unroll 4
        for (; at - kChunk >= common; at -= kChunk)
          left = kept(results + (line * pass.chunks.divisor + at / kChunk - 1) * lanes + lane).then(left);
      }
#pragma unroll 4
      for (; at > common; --at) left = term(at - 1).then(left);
      keep(first_slot + (end - 1) * lanes, left);
      for (int result = end - 2; result >= first; --result) {
#pragma unroll 1
        for (const int begin = pass.reach.begin(result) - tile.read.begin; at > begin; --at)
          left = term(at - 1).then(left);
        keep(first_slot + result * lanes, left);
      }

      P right = P::none(pivot);
      at = pivot;
      for (int result = first + 1; result < end; ++result) {
#pragma unroll 1
        for (const int stop = pass.reach.end(result) - tile.read.begin; at < stop; ++at) right = right.then(term(at));
        keep(first_slot + result * lanes, kept(first_slot + result * lanes).then(right));
      }
    }
  }
};

// The tensors of one pass. Places count the taps along the axes that are done.
template <class From, class To>
struct PassBuffers {
  const From* source;
  const int* earlier_places;
  To* result;
  int* places;
  Buffers<To> callers;  // For the last pass.
};

template <class T>
__device__ void record_winner(const Layout& layout, const Sites& sites, const Buffers<T>& buffers, int offset,
                              int place) {
  if (layout.recorded == kPlaces) return void(buffers.places[offset] = place);
  buffers.indices[offset] = index_of_place(layout, windows_of(layout, Site(layout, sites, offset)), place);
}

template <class From, class To, bool kIsMax, bool kTracks, bool kIsLp>
__global__ void __launch_bounds__(kThreads)
    slide_axes(const __grid_constant__ Layout layout, const __grid_constant__ Pass pass,
               const __grid_constant__ Sites sites, const PassBuffers<From, To> buffers) {
  cuda::await_turn();
  using Real = Wide<From>;
  const Tile tile(pass);
  const Staged<Real, kIsMax, kTracks> staged(pass);
  load_tile<kIsMax, kIsLp>(layout, pass, tile, buffers.source, staged.terms);
  __syncthreads();
  if (staged.has_chunks(pass)) {
    staged.total_chunks(pass, tile);
    __syncthreads();
  }
  staged.reduce_runs(pass, tile);
  __syncthreads();

  const Stretches side = tile.side(pass, pass.written, tile.written);
  const bool counts_taps = !kIsMax && !kIsLp && !pass.is_gradient && pass.counts_taps;
  const auto even_divisor = static_cast<Real>(pass.divisor);
  const Real even_inverse = reciprocal(even_divisor);
#pragma unroll 2
  for (int item = threadIdx.x; item < tile.lines * pass.width * pass.lanes.divisor; item += kThreads) {
    int stretch = item;
    const int within = pass.written_stretch.peel(stretch);
    if (!side.holds(stretch, within)) continue;
    const int offset = side.offset(stretch, within);
    auto [value, position] = staged.kept(item);
    if (kIsLp && pass.is_last) {
      const Site site(layout, sites, offset);
      finish_lp(layout, buffers.callers, OneLane(layout, site.image, site.group), windows_of(layout, site), site.z,
                site.y, site.x, {{value}});
      continue;
    }
    if (counts_taps) {
      const Real divisor =
          even_divisor * taps_counted<Real>(layout, pass, tile.written.begin + steps_along(pass, stretch, within));
      value = quotient(value, divisor, reciprocal(divisor));
    } else if (!kIsMax && pass.is_last) {
      value = quotient(value, even_divisor, even_inverse);
    }
    *cuda::advanced(buffers.result, offset) = narrow<To>(value);
    if constexpr (kTracks) {
      const int steps = steps_along(pass, stretch, within);
      const int origin = pass.reach.unit.quotient((tile.written.begin + steps) * pass.reach.step) + pass.reach.first;
      int place = (tile.read.begin + position - origin) * pass.place_step;
      if (buffers.earlier_places != nullptr) {
        const int beside = tile.side(pass, pass.read, tile.read).offset(stretch, within);
        place += buffers.earlier_places[beside + (position - steps) * pass.all_lanes];
      }
      pass.is_last ? record_winner(layout, sites, buffers.callers, offset, place)
                   : void(buffers.places[offset] = place);
    }
  }
}

// What each pass but the last leaves for the next.
struct Between {
  void* values[2] = {};
  int* places[2] = {};

  void carve(Carver& carver, const Problem& problem, const std::vector<Pass>& passes) {
    const DType dtype = problem.operation == Operation::kMax ? problem.dtype : wide_dtype(problem.dtype);
    for (std::size_t n = 0; n + 1 < passes.size(); ++n) {
      values[n] = carver.take<char>(passes[n].results() * static_cast<Long>(size_of(dtype)));
      places[n] = carver.take<int>(problem.params.recorded != kNoPositions ? passes[n].results() : 0);
    }
  }
};

template <class T, bool kIsMax, bool kTracks, bool kIsLp = false>
void launch(const Context& context, const Problem& problem) {
  using Carried = std::conditional_t<kIsMax, T, Wide<T>>;
  const std::vector<Pass> passes = plan_passes(problem);
  Between between;
  carve_workspace(context, [&](Carver& carver) { between.carve(carver, problem, passes); });
  Layout layout = layout_of(problem, 1, false);
  // Sites must be numbered as the outputs lie, whatever the stride of a row of one element.
  layout.channels_inner = problem.params.channels_last != 0;
  const Sites sites(layout, layout.z.outputs, layout.y.outputs, layout.x.outputs);
  for (std::size_t n = 0; n < passes.size(); ++n) {
    const Pass& pass = passes[n];
    const cuda::Grid grid{
        Long{ceil_div(pass.all_lines, pass.lines)} * pass.tiles_along.divisor * pass.tiles_across.divisor, kThreads,
        static_cast<std::size_t>(shared_bytes(problem, pass, pass.lines, pass.span, pass.width, pass.lanes.divisor))};
    const auto launch_with = [&](auto from, auto to) {
      using From = decltype(from);
      using To = decltype(to);
      const PassBuffers<From, To> buffers{typed<From>(n == 0 ? problem.source : between.values[n - 1]),
                                          n == 0 ? nullptr : between.places[n - 1],
                                          typed<To>(pass.is_last ? problem.result : between.values[n]),
                                          pass.is_last ? nullptr : between.places[n], Buffers<To>(problem)};
      cuda::launch(context, slide_axes<From, To, kIsMax, kTracks, kIsLp>, grid, layout, pass, sites, buffers);
    };
    const auto launch_from = [&](auto from) { pass.is_last ? launch_with(from, T{}) : launch_with(from, Carried{}); };
    n == 0 ? launch_from(T{}) : launch_from(Carried{});
  }
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  const Operation operation = problem.operation;
  const bool last = p.channels_last != 0;
  return (operation == Operation::kMax || operation == Operation::kAverage || operation == Operation::kLp ||
          operation == Operation::kAverageBackward) &&
         (p.placement == kAdaptive || pads_less_than_kernel(p)) && kernel_volume(problem) < kMaxInt &&
         is_dense(problem.input_shape(), p.input, last) && is_dense(problem.output_shape(), p.output, last) &&
         (p.recorded == kNoPositions || is_dense(problem.output_shape(), p.positions, last)) &&
         !plan_passes(problem).empty();
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    if (problem.operation == Operation::kLp) return launch<T, false, false, true>(context, problem);
    if (problem.operation != Operation::kMax) return launch<T, false, false>(context, problem);
    if (problem.params.recorded == kNoPositions) return launch<T, true, false>(context, problem);
    launch<T, true, true>(context, problem);
  });
}

}  // namespace

const Kernel<Problem> kSlideAxes = {"slide_axes", applies, run};

}  // namespace millpond::pool
