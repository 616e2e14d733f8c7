#include "pool/cuda/passes.cuh"

#include <algorithm>

namespace millpond::pool {
namespace {

Reach reach_of(int placement, const Axis<int>& axis, bool is_gradient) {
  const int read = is_gradient ? axis.outputs : axis.length;
  const int written = is_gradient ? axis.length : axis.outputs;
  if (placement == kAdaptive) return {read, 0, read + written - 1, read, Divider(written)};
  if (!is_gradient) return {axis.stride, -axis.before, axis.taps - axis.before, read, Divider(1)};
  return {1, axis.before - axis.taps + axis.stride, axis.before + axis.stride, read, Divider(axis.stride)};
}

Long chunks_in(const Pass& pass, Long span) {
  const Long window = (pass.reach.last - pass.reach.first) / pass.reach.unit.divisor;
  return lesser(window, span) >= 3 * Pass::kChunk ? span / Pass::kChunk : 0;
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
  const int even_run = ceil_div(width, greater(Pass::kThreads / (pass.lines * lanes), 1));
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

}  // namespace

Long shared_bytes(const Problem& problem, const Pass& pass, Long lines, Long span, Long width, Long lanes) {
  const auto real = wide_bytes(problem.dtype);
  const Long result = real + (problem.params.recorded != kNoPositions ? sizeof(int) : 0);
  const auto with_padding = [&](Long length) { return lines * length * lanes * 33 / 32 + 1; };
  return with_padding(span) * real + with_padding(width + chunks_in(pass, span)) * result;
}

// A maximum must go from the last axis to the first, to find the first of equals.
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
    Pass pass{axes[n], reach_of(g.placement, axes[n], is_gradient)};
    pass.is_gradient = is_gradient, pass.is_first = passes.empty();
    pass.counts_taps = g.divisor.fixed == 0 && !counts_every_tap(g, axes[n]);
    pass.place_step = place_steps[n];
    pass.all_lines = static_cast<int>(lines), pass.all_lanes = static_cast<int>(lanes);
    pass.read = read(n), pass.written = written(n);
    pass.divisor = 1;
    if (g.divisor.fixed == 0 && !pass.counts_taps) divisor *= axes[n].taps;
    if (!cut_tiles(problem, pass)) return {};
    passes.push_back(pass);
    lengths[n] = written(n);
  }
  if (!passes.empty()) passes.back().is_last = true, passes.back().divisor = divisor;
  return passes;
}

}  // namespace millpond::pool
