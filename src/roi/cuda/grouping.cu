// Groups the boxes, and joins the parts of a gradient.
// Owner:      a block owns one group, and finds its place by counting the boxes of earlier groups itself.
// Repeatable: a group lists its boxes in row order.
// Cost:       every group looks at every box, so with many of both they are sorted instead.
#include "roi/cuda/grouping.cuh"
#include "roi/launches.h"
#include "runtime/copy.h"
#include "runtime/cuda/radix_sort.cuh"

namespace millpond::roi {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * cuda::kWarp;
constexpr int kMostRounds = 32;  // A thread remembers its group's boxes in one word.
constexpr Long kMostLooks = 1 << 21;

template <class Row>
__device__ int key_of_row(const Params& p, const Row* rows, int number) {
  const int level = p.levels > 1 ? pyramid_level(&p, area_of(read_coordinates<Row>(rows, &p, number))) : 0;
  return image_key(&p, level, image_named(&p, widen(rows[number * p.box_row])));
}

// The blocks after the groups' read the boxes, with one warp each: a multiprocessor is slow to store many.
template <class Row>
__global__ void __launch_bounds__(kThreads)
    list_groups(const __grid_constant__ Params p, const Row* rows, Box<Wide<Row>>* boxes, unsigned* order,
                unsigned* starts, cuda::FaultFlag faults) {
  cuda::await_turn();
  const int count = p.boxes;
  const int group = blockIdx.x;
  if (const int reader = group - image_key(&p, 0, -1) - 1; reader >= 0) {
    const int number = reader * cuda::kWarp + threadIdx.x;
    if (threadIdx.x < cuda::kWarp && number < count) roi_read_boxes<Row>(rows, boxes, faults, &p, number);
    return;
  }
  __shared__ int earlier[kWarps], members[kWarps];
  const int warp = threadIdx.x / cuda::kWarp;
  const int rounds = ceil_div(count, kThreads);
  const int first = warp * rounds * cuda::kWarp + cuda::lane_number();
  unsigned is_earlier = 0;
  unsigned is_member = 0;
#pragma unroll 4
  for (int round = 0; round < rounds; ++round) {
    const int number = first + round * cuda::kWarp;
    const int key = key_of_row(p, rows, min(number, count - 1));
    is_earlier |= unsigned{number < count && key < group} << round;
    is_member |= unsigned{number < count && key == group} << round;
  }
  const int warp_earlier = cuda::sum_over_warp(__popc(is_earlier));
  const int warp_members = cuda::sum_over_warp(__popc(is_member));
  if (cuda::lane_number() == 0) earlier[warp] = warp_earlier, members[warp] = warp_members;
  __syncthreads();
  int position = 0;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) position += earlier[other] + (other < warp ? members[other] : 0);
  if (threadIdx.x == 0) starts[group] = position;
  for (int round = 0; round < rounds; ++round) {
    const unsigned listed = __ballot_sync(cuda::kAllLanes, is_member >> round & 1);
    if (is_member >> round & 1) order[position + __popc(listed & cuda::lanes_below())] = first + round * cuda::kWarp;
    position += __popc(listed);
  }
}

template <class T>
__global__ void add_parts(const __grid_constant__ Walk walk, int elements, int parts, Long part_stride,
                          const Wide<T>* sums, T* map) {
  cuda::await_turn();
  if (cuda::global_thread() >= elements) return;
  const Offsets at = offsets_at(&walk, static_cast<int>(cuda::global_thread()));
  Wide<T> sum = 0;
#pragma unroll 16
  for (int part = 0; part < parts; ++part) sum += sums[part * part_stride + at.from];
  map[at.to] = narrow<T>(sum);
}

struct Keying {
  Long boxes, images, levels;
  Cells cells;
};

template <class, class Real>
MP_FN void key_box(const Box<Real>* boxes, unsigned* keys, unsigned* numbers, const Keying* keying, Long id) {
  const Box<Real>& box = boxes[id];
  keys[id] = image_key(keying, box.level, box.image) * keying->cells.count +
             (box.image >= 0 ? keying->cells.of_box(box.rows, box.columns) : 0);
  numbers[id] = id;
}
MP_KERNEL(KeyBox, key_box);

Cells cells_for(const Params& p) {
  int height = 0;
  int width = 0;
  for (int level = 0; level < p.levels; ++level)
    height = greater(height, p.maps[level].height), width = greater(width, p.maps[level].width);
  constexpr Long kMostCells = 1 << 24;
  Cells cells{0, 0};
  for (int side = 0; side < greater(height, width); ++cells.grids) {
    side = 1 << Cells::shift_of(cells.grids);
    const Long count = cells.count + Long{ceil_div(height, side)} * ceil_div(width, side);
    if (cells.grids == Cells::kMostGrids || count * p.images * p.levels > kMostCells) return {};
    cells.firsts[cells.grids] = cells.count;
    cells.across[cells.grids] = ceil_div(width, side);
    cells.count = static_cast<int>(count);
  }
  return cells;
}

template <class Real>
void sort_boxes(cuda::Launcher& launcher, const Params& p, const Groups<Real>& groups, const SortJob& sort,
                unsigned* starts) {
  const Keying keying{p.boxes, p.images, p.levels, groups.cells};
  const auto fill = [&](unsigned* keys, unsigned* numbers) {
    return deferred<KeyBox>(p.boxes, keying, static_cast<const Box<Real>*>(groups.boxes), keys, numbers);
  };
  sort_between(
      launcher, sort, fill,
      deferred<ImageStarts>(sort.key_limit + 1, keying, static_cast<const unsigned*>(sort.sorted_keys), starts));
}

}  // namespace

Grouping grouping_for(const Problem& problem, Long tiles) {
  const Long per_image = problem.params.boxes / problem.params.images;
  return per_image > 1024 && per_image * tiles > 1 << 22 ? Grouping::kByCell : Grouping::kByImage;
}

template <class T>
Groups<Wide<T>> make_groups(const Context& context, const Problem& problem, Grouping grouping, Long parts,
                            const std::function<void(Carver&)>& carve) {
  const Params& p = problem.params;
  Groups<Wide<T>> groups{nullptr,
                         nullptr,
                         nullptr,
                         grouping == Grouping::kByCell ? cells_for(p) : Cells{},
                         cuda::Divider(parts),
                         {0, static_cast<unsigned>(p.boxes)}};
  const Long keys = grouping == Grouping::kNone ? 0 : image_key(&p, 0, -1) * groups.cells.count + 1;
  const bool sorts =
      keys > 0 && (groups.cells.grids > 0 || p.boxes > kMostRounds * kThreads || keys * p.boxes > kMostLooks);
  SortJob sort;
  unsigned* starts = nullptr;
  carve_workspace(context, [&](Carver& carver) {
    groups.boxes = carver.take<Box<Wide<T>>>(p.boxes);
    if (sorts) sort = carve_sort<cuda::Launcher>(carver, p.boxes, keys - 1);
    groups.order = sort.order = sorts ? sort.order : carver.take<unsigned>(keys > 0 ? p.boxes : 0);
    groups.starts = starts = carver.take<unsigned>(keys);
    carve(carver);
  });

  cuda::Launcher launcher(context);
  if (sorts) {
    read_boxes(context, problem, groups.boxes);
    sort_boxes(launcher, p, groups, sort, starts);
  } else if (keys > 0) {
    with_row_type<T>(problem, [&](auto row) {
      using Row = decltype(row);
      cuda::launch(context, list_groups<Row>, {keys + ceil_div<Long>(p.boxes, cuda::kWarp), kThreads}, p,
                   typed<Row>(problem.rows), groups.boxes, sort.order, starts, launcher.faults());
    });
  }
  return groups;
}

template <class T>
void join_parts(const Context& context, const Problem& problem, Long parts, const PartialMaps& layout,
                const Wide<T>* sums) {
  if (parts == 1) return;
  const Map& map = problem.params.maps[0];
  const Long images = problem.params.images;
  const Long channels = problem.map_channels();
  const Walk walk = layout.c == 1 ? walk_over({images, map.height, map.width, channels},
                                              {layout.n, layout.y, layout.x, 1}, {map.n, map.y, map.x, map.c}, 0, 4)
                                  : walk_over({images, channels, map.height, map.width},
                                              {layout.n, layout.c, layout.y, 1}, {map.n, map.c, map.y, map.x}, 0, 4);
  cuda::launch(context, add_parts<T>, cuda::grid_for(problem.map_elements(0), 128), walk,
               static_cast<int>(problem.map_elements(0)), static_cast<int>(parts), layout.part, sums,
               typed<T>(problem.maps[0]));
}

#define MP_INSTANTIATE(T)                                                                 \
  template Groups<Wide<T>> make_groups<T>(const Context&, const Problem&, Grouping, Long, \
                                          const std::function<void(Carver&)>&);           \
  template void join_parts<T>(const Context&, const Problem&, Long, const PartialMaps&, const Wide<T>*)
MP_INSTANTIATE(Half);
MP_INSTANTIATE(BFloat16);
MP_INSTANTIATE(float);
MP_INSTANTIATE(double);

}  // namespace millpond::roi
