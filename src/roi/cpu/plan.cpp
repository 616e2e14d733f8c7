// How an ROI problem is cut into tasks for the CPU kernels.
#include <algorithm>

#include "core/checks.h"
#include "roi/cpu/jobs.h"
#include "roi/cpu/tuning.h"
#include "roi/launches.h"
#include "runtime/cpu/launcher.h"
#include "runtime/cpu/workers.h"

namespace millpond::roi::tuned {
namespace {

constexpr Long kMostTileBytes = 32 * cpu::kTileBytes;

// Those that a kernel holds at once: of one slice of one map.
Long bins_per_map(const Problem& problem) {
  const Params& p = problem.params;
  return is_position_sensitive(p.method) ? 1 : Long{p.bins_y} * p.bins_x;
}

Long pixels_per_row(const Map& map) { return Long{map.depth} * map.width; }
Long most_bins_along_axis(const Params& p) { return std::max({p.bins_z, p.bins_y, p.bins_x}); }

// The sizes of the boxes are not known yet, so a bin is taken to read this many pixels.
double rough_taps(const Problem& problem) {
  const Params& p = problem.params;
  const double side = p.sampling_ratio > 0 && !is_rounded(p.method) ? 1.5 * p.sampling_ratio : 3;
  return side * side * (p.is_3d != 0 ? side : 1);
}

// The most that taps_per_bin can come to over the bins of one axis.
Long most_taps(const Params& p, const Map& map) {
  if (!separates(p.method)) return 0;
  const Long side = std::max({map.depth, map.height, map.width});
  const Long bins = is_position_sensitive(p.method) ? 1 : most_bins_along_axis(p);
  return p.sampling_ratio > 0 && !is_rounded(p.method) ? 2 * p.sampling_ratio * bins : side * bins;
}

struct Plan {
  Tasks tasks;
  cpu::Isa isa;
  Long scratch_bytes;
};

Plan plan_level(const Problem& problem, int level, Lanes lanes, Long threads) {
  const Params& p = problem.params;
  const Map& map = p.maps[level];
  const Long cell = wide_bytes(problem.dtype);
  const cpu::Isa isa = lanes == Lanes::kStrided ? cpu::best_isa() : cpu::isa_within(p.channels * cell);
  const Long vector = lanes == Lanes::kStrided ? 1 : cpu::vector_bytes(isa) / cell;
  const Long group = cpu::kGroup * vector;
  Tasks tasks{&problem, nullptr, nullptr, nullptr, level, lanes, group, 1, most_taps(p, map)};
  // Wider slabs share the work of listing a box's taps; narrower ones keep a tile in the cache.
  const auto wanted_tasks = threads > 1 ? 4 * threads : 1;
  Long tile_pixels = 0;
  if (problem.backward) {
    constexpr Long kLeastRows = 16;
    const Long rows = lesser<Long>(p.method == kPool || !separates(p.method) ? map.height : kLeastRows, map.height);
    const Long row_bytes = pixels_per_row(map) * cell;
    if (lanes == Lanes::kStrided)
      tasks.slab = clamped<Long>(cpu::kTileBytes / (rows * row_bytes) / group, 1, 4) * group;
    while (tasks.slab > vector && tasks.slab * rows * row_bytes > 3 * cpu::kTileBytes) tasks.slab /= 2;
    tasks.slab = lesser(tasks.slab, ceil_div(p.channels, vector) * vector);
    const Long fitting = greater<Long>(3 * cpu::kTileBytes / (tasks.slab * row_bytes), 1);
    tasks.parts =
        greater(ceil_div<Long>(map.height, fitting), lesser<Long>(ceil_div(wanted_tasks, tasks.count()), map.height));
    tasks.parts = ceil_div<Long>(map.height, tasks.band_rows());
    tile_pixels = tasks.band_rows() * pixels_per_row(map);
  } else if (lanes == Lanes::kStaged) {
    // Channels-last bins are turned into a tile by the vector. One at a time, each would read all of the map's lines.
    if (map.c == 1 && tasks.maps_per_image() >= vector) {
      tasks.maps = kMostTileBytes / (problem.pixels(level) * vector * cell);
      tasks.maps = ceil_div(tasks.maps_per_image(), tasks.map_groups());
    }
    tile_pixels = problem.pixels(level) * tasks.maps;
    if (group * tile_pixels * cell > kMostTileBytes / 4) tasks.slab = vector;
    tasks.slab = lesser(tasks.slab, ceil_div(p.channels, vector) * vector);
    tasks.parts = ceil_div(threads, tasks.count());
  } else {
    tasks.slab = lesser(p.channels, (lanes == Lanes::kAdjacent ? 4 : 8) * group);
    if (p.boxes * tasks.count() < wanted_tasks) tasks.slab = lesser(p.channels, group);
    tasks.parts = clamped<Long>(ceil_div(4 * wanted_tasks, tasks.count()), 1, greater<Long>(p.boxes, 1));
  }
  const Long lists = (p.is_3d != 0 ? 3 : 2) * (cpu::whole_lines(tasks.most_taps * 2 * cell) +
                                               cpu::whole_lines(most_bins_along_axis(p) * Long{sizeof(Range<int>)}));
  return {tasks, isa,
          lists + 2 * cpu::whole_lines(bins_per_map(problem) * group * cell) +
              cpu::whole_lines(tile_pixels * tasks.slab * cell)};
}

template <class T>
void run_levels(const Context& context, const Problem& problem, Lanes lanes) {
  const Params& p = problem.params;
  double cycles =
      (2 + rough_taps(problem) / (lanes == Lanes::kStrided ? 1 : 8)) * static_cast<double>(problem.outputs()) +
      200.0 * p.boxes * problem.bins() / bins_per_map(problem);
  // A backward pass writes the maps; going forward, large boxes may read as much.
  cycles += static_cast<double>(problem.map_elements(0)) / 4;
  std::array<Plan, kMostLevels> plans{};
  Long scratch_bytes = 0;
  for (int level = 0; level < p.levels; ++level) {
    const bool is_left_out =
        lanes == Lanes::kStaged && !problem.backward && p.levels > 1 && !level_repays_staging(problem, level);
    plans[level] = plan_level(problem, level, is_left_out ? Lanes::kStrided : lanes, cpu::threads_for(cycles));
    scratch_bytes = greater(scratch_bytes, plans[level].scratch_bytes);
  }

  cpu::Launcher launcher(context);
  cpu::Workers workers(cycles, scratch_bytes);
  const BoxesByImage<T> grouped = group_boxes<T>(launcher, problem, [&](Carver& carver) { workers.carve(carver); });
  for (int level = 0; level < p.levels; ++level) {
    Tasks tasks = plans[level].tasks;
    tasks.boxes = grouped.boxes;
    tasks.order = grouped.sort.order;
    tasks.starts = grouped.starts;
    problem.backward ? workers.run(context, plans[level].isa, PushBandsJob{tasks}, tasks.count())
                     : workers.run(context, plans[level].isa, GatherChannelsJob{tasks}, tasks.count());
  }

  if (problem.backward || context.dry_run != nullptr) return;
  // The boxes that give NaN come last.
  const Long per_box = p.channels * problem.bins();
  // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a piece is only null while the workspace is measured.
  for (Long at = grouped.starts[image_key(&p, 0, -1)]; at < p.boxes; ++at) {
    std::fill_n(typed<T>(problem.pooled) + grouped.sort.order[at] * per_box, per_box, narrow<T>(not_a_number()));
    if (p.has_winners != 0) std::fill_n(problem.winners + grouped.sort.order[at] * per_box, per_box, -1);
  }
}

template <Lanes kLanes>
bool applies(const Problem& problem) {
  const Params& p = problem.params;
  if (p.images == 0) return false;
  const Long cell = wide_bytes(problem.dtype);
  const Long vector_bytes = kLanes == Lanes::kStrided ? cell : cpu::vector_bytes(cpu::isa_within(p.channels * cell));
  if (problem.bins() == 0 || bins_per_map(problem) * cpu::kGroup * vector_bytes > kMostTileBytes) return false;
  for (int level = 0; level < p.levels; ++level) {
    const Map& map = p.maps[level];
    if (map.depth * map.z + map.height * map.y + map.width * map.x >= kMaxInt ||
        most_taps(p, map) * 4 * cell > kMostTileBytes)
      return false;
    const Long least_pixels = problem.backward           ? pixels_per_row(map)
                              : kLanes == Lanes::kStaged ? problem.pixels(level)
                                                         : 0;
    if (least_pixels * vector_bytes > kMostTileBytes) return false;
    if (kLanes == Lanes::kAdjacent &&
        (map.c != 1 || is_position_sensitive(p.method) || p.channels * cell < vector_bytes))
      return false;
  }
  return true;
}

// `kLanes` is for the levels that it suits; the others are strided.
template <Lanes kLanes>
void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { run_levels<decltype(element)>(context, problem, kLanes); });
}

template <Lanes kLanes>
constexpr Kernel<Problem> kernel(const char* name) {
  return {name, applies<kLanes>, run<kLanes>};
}

}  // namespace

bool level_repays_staging(const Problem& problem, int level) {
  const double reads = rough_taps(problem) * static_cast<double>(problem.outputs()) / problem.params.levels;
  const bool has_rows = problem.params.maps[level].x == 1;
  return reads >
         (has_rows ? tuning.least_reads_to_stage_rows : tuning.least_reads_to_stage) * problem.map_elements(level);
}

const Kernel<Problem> kGatherChannels = kernel<Lanes::kAdjacent>("gather_channels");
const Kernel<Problem> kGatherChannelsStaged = kernel<Lanes::kStaged>("gather_channels_staged");
const Kernel<Problem> kGatherChannelsStrided = kernel<Lanes::kStrided>("gather_channels_strided");
const Kernel<Problem> kPushBandsStaged = kernel<Lanes::kStaged>("push_bands_staged");
const Kernel<Problem> kPushBandsStrided = kernel<Lanes::kStrided>("push_bands_strided");

}  // namespace millpond::roi::tuned
