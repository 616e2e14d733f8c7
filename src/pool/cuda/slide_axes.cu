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
// Cost:       (window + 2 * run) / run steps per result and axis, of which a long window takes most a chunk at a time.
// Between passes the results go through the workspace.
#include <algorithm>
#include <vector>

#include "core/workspace.h"
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/reducers.cuh"

namespace millpond::pool {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 8;

constexpr int kChunk = 32;

// What is read along the axis for a result: sliding or adaptive, forward or backward, its ends are linear.
struct Reach {
  int step, first, last, limit;
  Divider unit;

  __device__ int begin(int result) const { return unit.quotient(max(result * step + first, 0)); }
  __device__ int end(int result) const { return min(unit.quotient(result * step + last), limit); }
};

Reach reach_of(int placement, const Axis<int>& axis, bool is_gradient) {
  const int read = is_gradient ? axis.outputs : axis.length;
  const int written = is_gradient ? axis.length : axis.outputs;
  if (placement == kAdaptive) return {read, 0, read + written - 1, read, Divider(written)};
  if (!is_gradient) return {axis.stride, -axis.before, axis.taps - axis.before, read, Divider(1)};
  return {1, axis.before - axis.taps + axis.stride, axis.before + axis.stride, read, Divider(axis.stride)};
}

struct Pass {
  QuickAxis axis;
  Reach reach;
  bool is_gradient, is_last;
  bool counts_taps;  // Whether an average's divisor varies along this axis.
  int place_step;    // What one tap along this axis adds to a place.
  int all_lines, read, written, all_lanes;
  Long divisor;  // The factors that do not vary, in the last pass.
  // A tile is lines x span x lanes where it is read, and lines x width x lanes where it is written. One that lacks
  // some lanes has one line, so on either side it is evenly spaced stretches of memory.
  int lines, span, width;
  Divider lanes, read_stretch, written_stretch;
  Divider runs;    // In a tile's width.
  Divider chunks;  // In its span, if windows are long enough to use them.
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
template <bool kIsMax, class From, class Real>
__device__ void load_tile(const Layout& layout, const Pass& pass, const Tile& tile, const From* source, Real* terms) {
  const int count = tile.lines * pass.span * pass.lanes.divisor;
  const Stretches side = tile.side(pass, pass.read, tile.read);
  for (int first = threadIdx.x; first < count; first += kLoadsInFlight * kThreads) {
    From values[kLoadsInFlight];
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
      int stretch = first + t * kThreads;
      const int within = pass.read_stretch.peel(stretch);
      values[t] = *cuda::advanced(source, side.holds(stretch, within) ? side.offset(stretch, within) : 0);
    }
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
      if (first + t * kThreads < count) terms[padded(first) + t * padded(kThreads)] = widen(values[t]);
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
    terms = cuda::dynamic_shared<Real>();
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
  void* positions;  // The caller's, for the last pass.
};

__device__ void record_winner(const Layout& layout, const Sites& sites, void* positions, int offset, int place) {
  if (layout.recorded == kPlaces) return void(static_cast<Byte*>(positions)[offset] = place);
  static_cast<Long*>(positions)[offset] =
      index_of_place(layout, windows_of(layout, Site(layout, sites, offset)), place);
}

template <class From, class To, bool kIsMax, bool kTracks>
__global__ void __launch_bounds__(kThreads)
    slide_axes(const __grid_constant__ Layout layout, const __grid_constant__ Pass pass,
               const __grid_constant__ Sites sites, const PassBuffers<From, To> buffers) {
  using Real = Wide<From>;
  const Tile tile(pass);
  const Staged<Real, kIsMax, kTracks> staged(pass);
  load_tile<kIsMax>(layout, pass, tile, buffers.source, staged.terms);
  __syncthreads();
  if (staged.has_chunks(pass)) {
    staged.total_chunks(pass, tile);
    __syncthreads();
  }
  staged.reduce_runs(pass, tile);
  __syncthreads();

  const Stretches side = tile.side(pass, pass.written, tile.written);
  const bool counts_taps = !kIsMax && !pass.is_gradient && pass.counts_taps;
  const auto even_divisor = static_cast<Real>(pass.divisor);
  const Real even_inverse = reciprocal(even_divisor);
#pragma unroll 2
  for (int item = threadIdx.x; item < tile.lines * pass.width * pass.lanes.divisor; item += kThreads) {
    int stretch = item;
    const int within = pass.written_stretch.peel(stretch);
    if (!side.holds(stretch, within)) continue;
    const int offset = side.offset(stretch, within);
    auto [value, position] = staged.kept(item);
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
      pass.is_last ? record_winner(layout, sites, buffers.positions, offset, place)
                   : void(buffers.places[offset] = place);
    }
  }
}

Long chunks_in(const Pass& pass, Long span) {
  const Long window = (pass.reach.last - pass.reach.first) / pass.reach.unit.divisor;
  return lesser(window, span) >= 3 * kChunk ? span / kChunk : 0;
}

Long shared_bytes(const Problem& problem, const Pass& pass, Long lines, Long span, Long width, Long lanes) {
  const auto real = wide_bytes(problem.dtype);
  const Long result = real + (problem.params.recorded != kNoPositions ? sizeof(int) : 0);
  const auto with_padding = [&](Long length) { return lines * length * lanes * 33 / 32 + 1; };
  return with_padding(span) * real + with_padding(width + chunks_in(pass, span)) * result;
}

// Fills in the tiles. Returns false if not even one window fits.
bool cut_tiles(const Problem& problem, Pass& pass) {
  const int placement = problem.params.placement;
  const auto span_for = [&](Long width) { return most_read(placement, pass.axis, width, pass.is_gradient); };
  const auto bytes = [&](Long lines, Long width, Long lanes) {
    return shared_bytes(problem, pass, lines, span_for(width), width, lanes);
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
  const bool has_all_lanes = lanes == pass.all_lanes;
  pass.lines =
      even_share(has_all_lanes ? pass.all_lines : 1, [&](Long count) { return bytes(count, width, lanes) <= budget; });
  pass.span = static_cast<int>(span_for(width));
  pass.width = width;
  pass.lanes = Divider(lanes);
  pass.read_stretch = Divider(has_all_lanes ? pass.span * lanes : lanes);
  pass.written_stretch = Divider(has_all_lanes ? width * lanes : lanes);
  pass.chunks = Divider(chunks_in(pass, pass.span));
  // An odd run keeps neighbouring threads in different banks.
  const int even_run = ceil_div(width, greater(kThreads / (pass.lines * lanes), 1));
  pass.run = lesser(even_run | 1, (longest_run - 1) | 1);
  pass.runs = Divider(ceil_div(width, pass.run));
  pass.tiles_along = Divider(ceil_div(pass.written, width));
  pass.tiles_across = Divider(ceil_div(pass.all_lanes, lanes));
  return true;
}

bool counts_every_tap(const Geometry& g, const Axis<int>& axis) {
  const bool pads = g.divisor.counts_padding != 0;
  const int overhang = (axis.outputs - 1) * axis.stride + axis.taps - axis.before - axis.length;
  return g.placement == kSliding && (pads || axis.before == 0) && overhang <= (pads ? axis.after : 0);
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
  Long divisor = g.divisor.fixed != 0 ? g.divisor.fixed : 1;
  Long lengths[] = {read(0), read(1), read(2)};
  for (const int n : order) {
    if (axes[n].taps == 1 && axes[n].length == axes[n].outputs) continue;
    Long lines = p.batch * (p.channels_last != 0 ? 1 : p.channels);
    Long lanes = p.channels_last != 0 ? p.channels : 1;
    for (int other = 0; other < 3; ++other) (other < n ? lanes : lines) *= other == n ? 1 : lengths[other];
    if (lines * lanes * greater(read(n), written(n)) >= kMaxInt) return {};
    const bool counts_taps = g.divisor.fixed == 0 && !counts_every_tap(g, axes[n]);
    if (g.divisor.fixed == 0 && !counts_taps) divisor *= axes[n].taps;
    Pass pass{axes[n],
              reach_of(g.placement, axes[n], is_gradient),
              is_gradient,
              false,
              counts_taps,
              place_steps[n],
              int(lines),
              read(n),
              written(n),
              int(lanes),
              1};
    if (!cut_tiles(problem, pass)) return {};
    passes.push_back(pass);
    lengths[n] = written(n);
  }
  if (!passes.empty()) passes.back().is_last = true, passes.back().divisor = divisor;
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
        static_cast<std::size_t>(shared_bytes(problem, pass, pass.lines, pass.span, pass.width, pass.lanes.divisor))};
    const auto launch_with = [&](auto from, auto to) {
      using From = decltype(from);
      using To = decltype(to);
      const PassBuffers<From, To> buffers{typed<From>(n == 0 ? problem.source : between.values[n - 1]),
                                          n == 0 ? nullptr : between.places[n - 1],
                                          typed<To>(pass.is_last ? problem.result : between.values[n]),
                                          pass.is_last ? nullptr : between.places[n], problem.positions};
      cuda::launch(context, slide_axes<From, To, kIsMax, kTracks>, grid, layout, pass, sites, buffers);
    };
    const auto launch_from = [&](auto from) { pass.is_last ? launch_with(from, T{}) : launch_with(from, Carried{}); };
    n == 0 ? launch_from(T{}) : launch_from(Carried{});
  }
}

bool applies(const Problem& problem) {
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

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    if (problem.operation != Operation::kMax) return launch<T, false, false>(context, problem);
    if (problem.params.recorded == kNoPositions) return launch<T, true, false>(context, problem);
    launch<T, true, true>(context, problem);
  });
}

}  // namespace

const Kernel<Problem> kSlideAxes = {"slide_axes", applies, run};

}  // namespace millpond::pool
