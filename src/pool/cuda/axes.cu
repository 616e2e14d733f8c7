// Windows that overlap widely, one axis at a time: maxima and averages, and an average's gradient, which sums the
// outputs over each input. Every pass sees a dense tensor as [lines, the axis, lanes].
// Owner:      a block owns a tile of a pass's result, and a thread a run of neighbouring results along the axis.
// Repeatable: a run's windows all touch one pivot. The thread sums from there to the left, and then to the right:
//
//                             pivot
//               result 0  [######]
//               result 1   [#####|>]        # is summed leftwards, once for the run
//               result 2    [####|>>]       > is summed rightwards
//
//             Nothing is subtracted, so a large or infinite value leaves no trace in other windows.
// Cost:       (window + 2 * run) / run steps per result and axis. Between passes the results go through the workspace.
#include <algorithm>
#include <vector>

#include "core/workspace.h"
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/reducers.cuh"

namespace millpond::pool {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 8;

struct Pass {
  QuickAxis axis;
  bool is_gradient, is_last;
  int place_step;  // What one tap along this axis adds to a place.
  int all_lines, read, written, all_lanes;
  // A tile is lines x span x lanes where it is read, and lines x width x lanes where it is written.
  int lines;
  Divider span, width, lanes;
  Divider runs;  // In a tile's width.
  int run;
  Divider tiles_along, tiles_across;

  [[nodiscard]] Long results() const { return Long{all_lines} * written * all_lanes; }
};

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
    return later.value > value || isnan(later.value) ? later : *this;
  }
};

// What is read along the axis for one result.
__device__ Range<int> reach_of(const Layout& layout, const Pass& pass, int result) {
  if (pass.is_gradient) return outputs_near(layout.placement, pass.axis, result);
  const Window<int> window = window_at(layout.placement, undilated(pass.axis), result);
  return {window.origin + window.real.begin, window.origin + window.real.end};
}

template <class Real>
__device__ Real taps_counted(const Layout& layout, const Pass& pass, int output) {
  return counted_taps(layout.divisor, window_at(layout.placement, undilated(pass.axis), output));
}

// The part of a pass that one block does.
struct Tile {
  int first_line, first_lane, lines, lanes;
  Range<int> written, read;

  __device__ Tile(const Layout& layout, const Pass& pass) {
    first_line = blockIdx.x;
    first_lane = pass.tiles_across.peel(first_line) * pass.lanes.divisor;
    written.begin = pass.tiles_along.peel(first_line) * pass.width.divisor;
    written.end = min(written.begin + pass.width.divisor, pass.written);
    first_line *= pass.lines;
    lines = min(pass.lines, pass.all_lines - first_line);
    lanes = min(pass.lanes.divisor, pass.all_lanes - first_lane);
    read = {reach_of(layout, pass, written.begin).begin, reach_of(layout, pass, written.end - 1).end};
  }

  // In a tensor whose axis has this length.
  __device__ int offset(const Pass& pass, int length, int line, int position, int lane) const {
    return ((first_line + line) * length + position) * pass.all_lanes + first_lane + lane;
  }
};

// Beyond the tensor it reads the last element again, so that no branch holds the loads apart.
template <bool kIsMax, class From, class Real>
__device__ void load_tile(const Layout& layout, const Pass& pass, const Tile& tile, const From* source, Real* terms) {
  const int count = tile.lines * pass.span.divisor * pass.lanes.divisor;
  const bool divides = !kIsMax && pass.is_gradient && layout.divisor.fixed == 0;
  for (int first = threadIdx.x; first < count; first += kLoadsInFlight * kThreads) {
    From values[kLoadsInFlight];
    int positions[kLoadsInFlight];
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
      int line = min(first + t * kThreads, count - 1);
      const int lane = min(pass.lanes.peel(line), tile.lanes - 1);
      positions[t] = min(tile.read.begin + pass.span.peel(line), pass.read - 1);
      values[t] = *cuda::advanced(source, tile.offset(pass, pass.read, line, positions[t], lane));
    }
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
      Real term = widen(values[t]);
      if (divides) term *= reciprocal(taps_counted<Real>(layout, pass, positions[t]));
      if (first + t * kThreads < count) terms[padded(first + t * kThreads)] = term;
    }
  }
}

template <class Real, bool kIsMax, bool kTracks>
__device__ void reduce_runs(const Layout& layout, const Pass& pass, const Tile& tile, const Real* terms, Real* values,
                            int* positions) {
  using P = Partial<Real, kIsMax, kTracks>;
  const int lanes = pass.lanes.divisor;
  for (int item = threadIdx.x; item < tile.lines * pass.runs.divisor * lanes; item += kThreads) {
    int line = item;
    const int lane = pass.lanes.peel(line);
    const int first = tile.written.begin + pass.runs.peel(line) * pass.run;
    const int end = min(first + pass.run, tile.written.end);
    if (first >= end) continue;
    const int term_base = (line * pass.span.divisor - tile.read.begin) * lanes + lane;
    const int result_base = (line * pass.width.divisor - tile.written.begin) * lanes + lane;
    const auto term = [&](int at) { return P{terms[padded(term_base + at * lanes)], at}; };
    const auto slot = [&](int result) { return padded(result_base + result * lanes); };
    const auto keep = [&](int result, P partial) {
      values[slot(result)] = partial.value;
      if (kTracks) positions[slot(result)] = partial.position;
    };

    const int pivot = reach_of(layout, pass, first).end;
    P left = P::none(pivot);
    for (int result = end - 1, at = pivot; result >= first; --result) {
#pragma unroll 4
      for (const int begin = reach_of(layout, pass, result).begin; at > begin; --at) left = term(at - 1).then(left);
      keep(result, left);
    }
    P right = P::none(pivot);
    for (int result = first + 1, at = pivot; result < end; ++result) {
#pragma unroll 1
      for (const int stop = reach_of(layout, pass, result).end; at < stop; ++at) right = right.then(term(at));
      keep(result, P{values[slot(result)], kTracks ? positions[slot(result)] : 0}.then(right));
    }
  }
}

// The tensors of one pass. Places count the taps along the axes that are done.
template <class From, class To>
struct PassBuffers {
  const From* source;
  const int* earlier_places;
  To* result;
  int* places;
  void* positions;  // The caller's, for the last pass.
};

__device__ void record_winner(const Layout& layout, const Sites& sites, void* positions, int offset, int place) {
  if (layout.recorded == kPlaces) return void(static_cast<Byte*>(positions)[offset] = place);
  static_cast<Long*>(positions)[offset] = index_of_place(layout, windows_of(layout, Site(layout, sites, offset)), place);
}

template <class From, class To, bool kIsMax, bool kTracks>
__global__ void __launch_bounds__(kThreads)
    pool_axis(const __grid_constant__ Layout layout, const __grid_constant__ Pass pass,
              const __grid_constant__ Sites sites, const PassBuffers<From, To> buffers) {
  using Real = Wide<From>;
  const Tile tile(layout, pass);
  Real* terms = cuda::dynamic_shared<Real>();
  Real* values = terms + padded(pass.lines * pass.span.divisor * pass.lanes.divisor);
  int* positions = reinterpret_cast<int*>(values + padded(pass.lines * pass.width.divisor * pass.lanes.divisor));
  load_tile<kIsMax>(layout, pass, tile, buffers.source, terms);
  __syncthreads();
  reduce_runs<Real, kIsMax, kTracks>(layout, pass, tile, terms, values, positions);
  __syncthreads();

#pragma unroll 2
  for (int item = threadIdx.x; item < tile.lines * pass.width.divisor * pass.lanes.divisor; item += kThreads) {
    int line = item;
    const int lane = pass.lanes.peel(line);
    const int result = tile.written.begin + pass.width.peel(line);
    if (lane >= tile.lanes || result >= tile.written.end) continue;
    const int offset = tile.offset(pass, pass.written, line, result, lane);
    Real value = values[padded(item)];
    if (!kIsMax && (layout.divisor.fixed != 0 ? pass.is_last : !pass.is_gradient)) {
      const Real divisor = layout.divisor.fixed != 0 ? layout.divisor.fixed : taps_counted<Real>(layout, pass, result);
      value = quotient(value, divisor, reciprocal(divisor));
    }
    *cuda::advanced(buffers.result, offset) = narrow<To>(value);
    if constexpr (kTracks) {
      const int position = positions[padded(item)];
      int place = (position - window_at(layout.placement, undilated(pass.axis), result).origin) * pass.place_step;
      if (buffers.earlier_places != nullptr)
        place += buffers.earlier_places[tile.offset(pass, pass.read, line, position, lane)];
      pass.is_last ? record_winner(layout, sites, buffers.positions, offset, place)
                   : void(buffers.places[offset] = place);
    }
  }
}

Long shared_bytes(const Problem& problem, Long lines, Long span, Long width, Long lanes) {
  const auto real = static_cast<Long>(size_of(wide_dtype(problem.dtype)));
  const Long result = real + (problem.params.recorded != kNoPositions ? sizeof(int) : 0);
  const auto with_padding = [&](Long length) { return lines * length * lanes * 33 / 32 + 1; };
  return with_padding(span) * real + with_padding(width) * result;
}

// Fills in the tiles. Returns false if not even one window fits.
bool cut_tiles(const Problem& problem, Pass& pass) {
  const int placement = problem.params.placement;
  const auto span_for = [&](Long width) { return most_read(placement, pass.axis, width, pass.is_gradient); };
  const auto bytes = [&](Long lines, Long width, Long lanes) {
    return shared_bytes(problem, lines, span_for(width), width, lanes);
  };
  const int longest_run = placement != kSliding ? 1 : 1 + pass.axis.taps / (pass.is_gradient ? 1 : pass.axis.stride);
  // A tile narrower than a few windows reads much that its neighbours read too. Fewer lanes make room for a wider one.
  const int wanted_width = lesser(pass.written, 2 * longest_run);
  int lanes = lesser(pass.all_lanes, cuda::kWarp);
  while (lanes > 1 && bytes(1, wanted_width, lanes) > cuda::kSharedBytes) lanes = ceil_div(lanes, 2);
  constexpr Long kBusyBlocks = 1024;
  const Long even_bytes = bytes(pass.all_lines, pass.written, pass.all_lanes) / kBusyBlocks;
  const Long budget = clamped<Long>(greater(lesser<Long>(even_bytes, 32 << 10), bytes(1, wanted_width, lanes)), 8 << 10,
                                    cuda::kSharedBytes);

  const int width = even_share(pass.written, [&](Long count) { return bytes(1, count, lanes) <= budget; });
  if (width == 0) return false;
  if (width == pass.written)
    lanes = even_share(pass.all_lanes, [&](Long count) { return bytes(1, width, count) <= budget; });
  pass.lines = even_share(pass.all_lines, [&](Long count) { return bytes(count, width, lanes) <= budget; });
  pass.span = Divider(span_for(width));
  pass.width = Divider(width);
  pass.lanes = Divider(lanes);
  // An odd run keeps neighbouring threads in different banks.
  const int even_run = ceil_div(width, greater(kThreads / (pass.lines * lanes), 1));
  pass.run = lesser(even_run | 1, (longest_run - 1) | 1);
  pass.runs = Divider(ceil_div(width, pass.run));
  pass.tiles_along = Divider(ceil_div(pass.written, width));
  pass.tiles_across = Divider(ceil_div(pass.all_lanes, lanes));
  return true;
}

// None if the problem does not suit. A maximum must go from the last axis to the first, to find the first of equals.
std::vector<Pass> plan_passes(const Problem& problem) {
  const Params& p = problem.params;
  const Geometry g = geometry_of(problem);
  const bool is_gradient = problem.writes_input_side();
  const QuickAxis axes[] = {g.x, g.y, g.z};
  const int place_steps[] = {1, g.x.taps, g.x.taps * g.y.taps};
  const auto read = [&](int n) { return is_gradient ? axes[n].outputs : axes[n].length; };
  const auto written = [&](int n) { return is_gradient ? axes[n].length : axes[n].outputs; };
  int order[] = {0, 1, 2};
  if (problem.operation != Operation::kMax) {
    const auto shrinks_more = [&](int a, int b) { return Long{written(a)} * read(b) < Long{written(b)} * read(a); };
    std::stable_sort(std::begin(order), std::end(order), shrinks_more);
  }

  std::vector<Pass> passes;
  Long lengths[] = {read(0), read(1), read(2)};
  for (const int n : order) {
    if (axes[n].taps == 1 && axes[n].length == axes[n].outputs) continue;
    Long lines = p.batch * (p.channels_last != 0 ? 1 : p.channels);
    Long lanes = p.channels_last != 0 ? p.channels : 1;
    for (int other = 0; other < 3; ++other) (other < n ? lanes : lines) *= other == n ? 1 : lengths[other];
    if (lines * lanes * greater(read(n), written(n)) >= kMaxInt) return {};
    Pass pass{axes[n], is_gradient, false, place_steps[n], int(lines), read(n), written(n), int(lanes)};
    if (!cut_tiles(problem, pass)) return {};
    passes.push_back(pass);
    lengths[n] = written(n);
  }
  if (!passes.empty()) passes.back().is_last = true;
  return passes;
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

template <class T, bool kIsMax, bool kTracks>
void launch(const Context& context, const Problem& problem) {
  using Carried = std::conditional_t<kIsMax, T, Wide<T>>;
  const std::vector<Pass> passes = plan_passes(problem);
  Between between;
  carve_workspace(context, [&](Carver& carver) { between.carve(carver, problem, passes); });
  const Layout layout = layout_of(problem, 1, false);
  const Sites sites(layout, layout.z.outputs, layout.y.outputs, layout.x.outputs);
  for (std::size_t n = 0; n < passes.size(); ++n) {
    const Pass& pass = passes[n];
    const cuda::Grid grid{
        Long{ceil_div(pass.all_lines, pass.lines)} * pass.tiles_along.divisor * pass.tiles_across.divisor, kThreads,
        static_cast<std::size_t>(
            shared_bytes(problem, pass.lines, pass.span.divisor, pass.width.divisor, pass.lanes.divisor))};
    const auto launch_with = [&](auto from, auto to) {
      using From = decltype(from);
      using To = decltype(to);
      const PassBuffers<From, To> buffers{typed<From>(n == 0 ? problem.source : between.values[n - 1]),
                                          n == 0 ? nullptr : between.places[n - 1],
                                          typed<To>(pass.is_last ? problem.result : between.values[n]),
                                          pass.is_last ? nullptr : between.places[n], problem.positions};
      cuda::launch(context, pool_axis<From, To, kIsMax, kTracks>, grid, layout, pass, sites, buffers);
    };
    const auto launch_from = [&](auto from) { pass.is_last ? launch_with(from, T{}) : launch_with(from, Carried{}); };
    n == 0 ? launch_from(T{}) : launch_from(Carried{});
  }
}

}  // namespace

bool axes_applies(const Problem& problem) {
  const Params& p = problem.params;
  const Operation operation = problem.operation;
  const bool last = p.channels_last != 0;
  return (operation == Operation::kMax || operation == Operation::kAverage ||
          operation == Operation::kAverageBackward) &&
         (p.placement == kAdaptive || pads_less_than_kernel(p)) && kernel_volume(problem) < kMaxInt &&
         is_dense(problem.input_shape(), p.input, last) && is_dense(problem.output_shape(), p.output, last) &&
         (p.recorded == kNoPositions || is_dense(problem.output_shape(), p.positions, last)) &&
         !plan_passes(problem).empty();
}

std::size_t axes_scratch_bytes(const Problem& problem) {
  Carver measure;
  Between().carve(measure, problem, plan_passes(problem));
  return measure.used();
}

void run_axes(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    if (problem.operation != Operation::kMax) return launch<T, false, false>(context, problem);
    if (problem.params.recorded == kNoPositions) return launch<T, true, false>(context, problem);
    launch<T, true, true>(context, problem);
  });
}

}  // namespace millpond::pool
