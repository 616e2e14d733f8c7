// How a pooling problem is cut into tasks for the CPU kernels that go along its rows.
#include "pool/cpu/planning.h"

namespace millpond::pool::tuned {
namespace {

bool runs_applies(const Problem& problem) {
  const Params& p = problem.params;
  if (problem.outputs() == 0 || !every_window_has_input(p)) return false;
  for (const auto member : kAxes) {
    const Axis<Long> axis = p.*member;
    const bool covers_once = p.placement == kSliding && axis.dilation == 1 && axis.stride == axis.taps &&
                             axis.outputs * axis.taps >= axis.before + axis.length;
    if (problem.writes_input_side() && !covers_once) return false;
  }
  return shortest_run(problem) * wide_bytes(problem.dtype) >= cpu::vector_bytes(cpu::Isa::kBaseline);
}

// Their number follows the window alone, so that no sum depends on the batch or the machine.
template <class Job>
void run_in_parts(const Context& context, cpu::Isa isa, const Problem& problem, Long windows) {
  constexpr Long kLeastTapsOfAPart = 1 << 16, kMostParts = 16;
  const Params& p = problem.params;
  Job job{problem, {}};
  Long taps = 1;
  for (const auto member : kAxes) taps *= shortest_window(p.placement, p.*member);
  if (problem.operation == Operation::kAverage)
    job.parts.count = clamped<Long>(taps / kLeastTapsOfAPart, 1, kMostParts);
  carve_workspace(context, [&](Carver& carver) {
    if (job.parts.count > 1) job.parts.sums = carver.take<double>(problem.outputs() * job.parts.count);
  });
  cpu::Workers(rough_cycles(problem)).run(context, isa, job, windows * job.parts.count);
  job.parts.are_summed = true;
  if (job.parts.count > 1) cpu::Workers(0).run(context, isa, job, windows);
}

void run_runs(const Context& context, const Problem& problem) {
  const cpu::Isa isa = cpu::isa_within(shortest_run(problem) * wide_bytes(problem.dtype));
  run_in_parts<SplitRunsJob>(context, isa, problem, problem.outputs());
}

bool mirrored_applies(const Problem& problem) {
  const Params& p = problem.params;
  for (const auto member : kAxes) {
    const Axis<Long> axis = p.*member;
    const bool has_one_divisor = p.divisor.fixed != 0 || p.divisor.counts_padding != 0 || axis.before + axis.after == 0;
    if (axis.stride != 1 || axis.dilation != 1 || greater(axis.before, axis.after) >= axis.taps || !has_one_divisor)
      return false;
  }
  return p.placement == kSliding && kernel_volume(problem) < kMaxInt && runs_applies(mirrored(problem));
}

void run_mirrored(const Context& context, const Problem& problem) { run_runs(context, mirrored(problem)); }

bool pixels_applies(const Problem& problem) {
  const Params& p = problem.params;
  return problem.operation == Operation::kAverage && p.channels <= SplitPixelsJob::kMostChannels && p.input.c == 1 &&
         p.input.x == p.channels && p.x.dilation == 1 && problem.outputs() > 0 && every_window_has_input(p);
}

void run_pixels(const Context& context, const Problem& problem) {
  run_in_parts<SplitPixelsJob>(context, cpu::best_isa(), problem, problem.outputs() / problem.params.channels);
}

Range<Long> whole_windows(Axis<Long> x) {
  const Long room = x.length + x.before - (x.taps - 1) * x.dilation - 1;
  return {ceil_div(x.before, x.stride), room < 0 ? 0 : lesser(room / x.stride + 1, x.outputs)};
}

bool rows_applies(const Problem& problem) {
  const Params& p = problem.params;
  const Range<Long> whole = whole_windows(p.x);
  const bool has_rows = p.input.x == 1 && p.output.x == 1 && (p.recorded == kNoPositions || p.positions.x == 1);
  return p.placement == kSliding && has_rows && kernel_volume(problem) <= kPlacesInByte &&
         (whole.end - whole.begin) * wide_bytes(problem.dtype) >= cpu::vector_bytes(cpu::Isa::kBaseline) &&
         lanes_can_serve(problem) && every_window_has_input(p);
}

void run_rows(const Context& context, const Problem& problem) {
  const Range<Long> whole = whole_windows(problem.params.x);
  const GatherRowsJob job{problem, whole, ceil_div(whole.end - whole.begin, kMostSide)};
  cpu::run_job(context, cpu::isa_within((whole.end - whole.begin) * wide_bytes(problem.dtype)), job,
               problem.outputs() / problem.params.x.outputs * job.parts,
               problem.params.x.stride > 2 ? all_taps(problem) : rough_cycles(problem));
}

bool drawn_applies(const Problem& problem) {
  return is_float(problem.dtype) && has_flat_planes(problem.input_shape(), problem.params.input);
}

void run_drawn(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  cpu::run_job(context, cpu::best_isa(), GatherDrawnWindowsJob{problem}, p.batch * p.channels, 3 * all_taps(problem),
               p.x.outputs * Long{sizeof(Long)});
}

}  // namespace

Long shortest_run(const Problem& problem) {
  const Params& p = problem.params;
  Long run = 1;
  for (int number = 2; number >= 0; --number) {
    const Axis<Long> axis = p.*kAxes[number];
    if (axis.length > 1 && (p.input.*kSides[number] != run || axis.dilation != 1)) break;
    const Long taps = shortest_window(p.placement, axis);
    run *= taps;
    if (taps < axis.length) break;
  }
  return run;
}

Problem mirrored(Problem problem) {
  Params& p = problem.params;
  problem.operation = Operation::kAverage;
  if (p.divisor.fixed == 0) p.divisor.fixed = kernel_volume(problem);
  std::swap(p.input, p.output);
  for (const auto member : kAxes) {
    Axis<Long>& axis = p.*member;
    axis = {axis.outputs, axis.length, axis.taps, 1, 1, axis.taps - 1 - axis.before, axis.taps - 1 - axis.after};
  }
  return problem;
}

const Kernel<Problem> kSplitRuns = {"split_runs", runs_applies, run_runs};
const Kernel<Problem> kSplitRunsMirrored = {"split_runs_mirrored", mirrored_applies, run_mirrored};
const Kernel<Problem> kSplitPixels = {"split_pixels", pixels_applies, run_pixels};
const Kernel<Problem> kGatherRows = {"gather_rows", rows_applies, run_rows};
const Kernel<Problem> kGatherDrawnWindows = {"gather_drawn_windows", drawn_applies, run_drawn};

}  // namespace millpond::pool::tuned
