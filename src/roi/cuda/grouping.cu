// Groups the boxes, and joins the parts of a gradient.
// Owner:      a block owns one group, and finds its place by counting the boxes of earlier groups itself.
// Repeatable: a group lists its boxes in row order.
// Cost:       every group looks at every box, so with many of both they are sorted instead, in three launches or more.
#include "roi/cuda/grouping.cuh"
#include "roi/launches.h"
#include "runtime/copy.h"
#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/peers.cuh"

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
  if (cuda::global_thread() >= elements) return;
  const Offsets at = offsets_at(&walk, static_cast<int>(cuda::global_thread()));
  Wide<T> sum = 0;
#pragma unroll 16
  for (int part = 0; part < parts; ++part) sum += sums[part * part_stride + at.from];
  map[at.to] = narrow<T>(sum);
}

}  // namespace

template <class T>
Groups<Wide<T>> make_groups(const Context& context, const Problem& problem, Long parts,
                            const std::function<void(Carver&)>& carve) {
  const Params& p = problem.params;
  cuda::Launcher launcher(context);
  const Long groups = image_key(&p, 0, -1) + 1;
  if (p.boxes > kMostRounds * kThreads || groups * p.boxes > kMostLooks) {
    const BoxesByImage<T> sorted = group_boxes<T>(launcher, problem, carve);
    return {sorted.boxes, sorted.sort.order, sorted.starts, cuda::Divider(parts)};
  }
  Box<Wide<T>>* boxes = nullptr;
  unsigned* order = nullptr;
  unsigned* starts = nullptr;
  carve_workspace(context, [&](Carver& carver) {
    boxes = carver.take<Box<Wide<T>>>(p.boxes);
    order = carver.take<unsigned>(p.boxes);
    starts = carver.take<unsigned>(groups);
    carve(carver);
  });
  with_row_type<T>(problem, [&](auto row) {
    using Row = decltype(row);
    cuda::launch(context, list_groups<Row>, {groups + ceil_div<Long>(p.boxes, cuda::kWarp), kThreads}, p,
                 typed<Row>(problem.rows), boxes, order, starts, launcher.faults());
  });
  return {boxes, order, starts, cuda::Divider(parts)};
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

#define MP_INSTANTIATE(T)                                                                                             \
  template Groups<Wide<T>> make_groups<T>(const Context&, const Problem&, Long, const std::function<void(Carver&)>&); \
  template void join_parts<T>(const Context&, const Problem&, Long, const PartialMaps&, const Wide<T>*)
MP_INSTANTIATE(Half);
MP_INSTANTIATE(BFloat16);
MP_INSTANTIATE(float);
MP_INSTANTIATE(double);

}  // namespace millpond::roi
