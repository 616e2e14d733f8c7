// The gradient of any ROI operator, written as a scatter. It serves the forms whose weights do not separate, and crowds
// of small boxes with too few channels to repay a tile's lists.
// Owner:      none while terms arrive, a thread for each output. Then one thread owns each element of the map.
// Repeatable: terms are added as integers, as in runtime/cuda/fixed_point.cuh.
// Cost:       an atomic for each output and pixel that it read, and a pass over a table as large as the map. The table
//             holds a slice of the channels at a time.
#include "runtime/cuda/fixed_point.cuh"

#include "roi/cuda/kernels.cuh"
#include "roi/cuda/weights.cuh"

namespace millpond::roi {
namespace {

using cuda::Divider;
using cuda::kNothing;
using cuda::Limb;

template <class T>
struct Table : cuda::FixedSums<Wide<T>> {
  Carver::Span columns;
  const T* gradients;
  const int* winners;
  const Box<Wide<T>>* boxes;
  T* map;
  Divider bins_x, bins_y, bins_z;
  Divider width, height, depth, maps;  // Per image, as in maps_per_image.
  Divider channels;                    // Of a slice.
  bool channels_inner;                 // In the table, and among the threads that add to it.
  int outputs, cells;                  // Of a slice.
  int dense_outputs;                   // All of them, if the gradient is contiguous. Otherwise 0.
  int image_step, map_step, pixel_step, channel_step;
};

struct Output {
  int box, channel;  // The channel counts from the slice's first.
  Bin bin;
};

template <class T>
__device__ Output output_at(const Table<T>& table, int number, bool channels_inner) {
  Output output;
  if (channels_inner) output.channel = table.channels.peel(number);
  output.bin.x = table.bins_x.peel(number);
  output.bin.y = table.bins_y.peel(number);
  output.bin.z = table.bins_z.peel(number);
  if (!channels_inner) output.channel = table.channels.peel(number);
  output.box = number;
  return output;
}

template <class T>
__device__ Wide<T> gradient_of(const Params& p, const Table<T>& table, const Output& output, int channel) {
  const Bin& bin = output.bin;
  return widen(table.gradients[output.box * p.k + channel * p.c + bin.z * p.z + bin.y * p.y + bin.x * p.x]);
}

template <class Real, class Visit>
__device__ void for_each_corner(const Map& map, Point<Real> sample, Real share, Visit visit) {
  const Tap<Real> down = tap_at(sample.y, map.height);
  const Tap<Real> across = tap_at(sample.x, map.width);
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const Real weight = down.weights[corner / 2] * across.weights[corner % 2];
    if (weight != 0) visit((down.low + corner / 2) * map.width + across.low + corner % 2, weight * share);
  }
}

// For the forms that take each sample by itself. A maximum has only its winner.
template <class Real, class Visit>
__device__ void for_each_sampled_pixel(const Params& p, const Box<Real>& box, Bin bin, int winner, Visit visit) {
  const Map& map = p.maps[0];
  SampleRanges near = samples_over(box, bin, map);
  if (const int per_row = near.x.end - near.x.begin; p.method == kAlignMax) {
    if (winner < 0 || per_row <= 0 || winner / per_row >= near.y.end - near.y.begin) return;
    near.y.end = (near.y.begin += winner / per_row) + 1;
    near.x.end = (near.x.begin += winner % per_row) + 1;
  }
  const Real share = p.method == kAlignMax ? 1 : 1 / samples_per_bin(box);
  for (int y = near.y.begin; y < near.y.end; ++y) {
    for (int x = near.x.begin; x < near.x.end; ++x) for_each_corner(map, sample_point(box, bin, y, x), share, visit);
  }
}

// Calls `visit(pixel, weight)` for all that an output read.
template <class Real, class Visit>
__device__ void for_each_pixel(const Params& p, const Box<Real>& box, Bin bin, int winner, Visit visit) {
  const Map& map = p.maps[0];
  if (p.method == kPool) return unsigned(winner) < unsigned(map.height * map.width) ? visit(winner, Real(1)) : void();
  if (p.method == kAlignMax || p.method == kAlignRotated) return for_each_sampled_pixel(p, box, bin, winner, visit);
  if (p.method == kPsPool) {
    const Range<int> rows = rounded_bin(kPsPool, box.y, bin.y, map.height);
    const Range<int> columns = rounded_bin(kPsPool, box.x, bin.x, map.width);
    const Real share = 1 / static_cast<Real>((rows.end - rows.begin) * (columns.end - columns.begin));
    for (int y = rows.begin; y < rows.end; ++y) {
#pragma unroll 1
      for (int x = columns.begin; x < columns.end; ++x) visit(y * map.width + x, share);
    }
    return;
  }
  if (p.sampling_ratio == 1 && p.is_3d == 0) return for_each_corner(map, sample_point(box, bin, 0, 0), Real(1), visit);
  const BoxAxis<Real> deep = p.is_3d != 0 ? box.z : BoxAxis<Real>{0, 0, 1};
  const BoxAxis<Real> down = box.y;
  const BoxAxis<Real> across = box.x;
  for_each_merged_weight(deep, bin.z, map.depth, [&](int z, Real of_z) {
    for_each_merged_weight(down, bin.y, map.height, [&](int y, Real of_y) {
      for_each_merged_weight(across, bin.x, map.width, [&](int x, Real of_x) {
        visit((z * map.height + y) * map.width + x, of_z * of_y * of_x);
      });
    });
  });
}

// A whole phase. Without a common size, one that `finds_sizes` must come first.
template <class T>
__device__ void meet_terms(const Params& p, const Table<T>& table, int first_channel, unsigned common,
                           bool finds_sizes) {
  using Real = Wide<T>;
  const cuda::Shift<Real> scale(table.format.shift_for(common));
  cuda::for_each_in_grid(table.outputs, [&](int number) {
    const Output output = output_at(table, number, table.channels_inner);
    const int channel = first_channel + output.channel;
    if (channel >= p.channels) return;
    const Box<Real>& box = table.boxes[output.box];
    const int bin = (output.bin.z * p.bins_y + output.bin.y) * p.bins_x + output.bin.x;
    const Real gradient = gradient_of(p, table, output, channel);
    const int winner =
        p.has_winners != 0 ? table.winners[(output.box * p.channels + channel) * bins_per_box(&p) + bin] : 0;
    if (box.image < 0) return;
    const int first_cell = box.image * table.image_step + bin * table.map_step + output.channel * table.channel_step;
    const Real scaled = common != kNothing ? scale(gradient) : gradient;
    for_each_pixel(p, box, output.bin, winner, [&](int pixel, Real weight) {
      const int cell = first_cell + pixel * table.pixel_step;
      if (finds_sizes) return cuda::raise_atomically(table.extras + cell, table.format.size_of(weight * scaled));
      Limb left_over = 0;
      const auto limbs = common != kNothing ? table.format.split(weight * scaled, left_over)
                                            : table.format.encode(weight * scaled, table.extras[cell], left_over);
      table.format.add_limbs(table.sums, cell, limbs);
      if (left_over != 0 && common != kNothing) table.add_left_over(cell, left_over);
    });
  });
  cuda::end_phase();
}

// In the order of the map. Leaves the table clear for the next slice.
template <class T>
__device__ void conclude_slice(const Params& p, const Table<T>& table, int first_channel, unsigned common) {
  const Map& map = p.maps[0];
  const cuda::Shift<Wide<T>> unscale(-table.format.shift_for(common));
  cuda::for_each_in_grid(table.cells, [&](int image) {
    int bin = 0;
    int channel = 0;
    const auto peel_channel = [&] { bin = table.maps.peel(image), channel = table.channels.peel(image); };
    if (map.c < map.x) peel_channel();
    const int x = table.width.peel(image);
    const int y = table.height.peel(image);
    const int z = table.depth.peel(image);
    if (map.c >= map.x) peel_channel();
    if (first_channel + channel >= p.channels) return;
    const int cell = image * table.image_step + bin * table.map_step + channel * table.channel_step +
                     ((z * map.height + y) * map.width + x) * table.pixel_step;
    const auto held = table.read(cell, common);
    const Long map_channel = Long{first_channel + channel} * table.maps.divisor + bin;
    // A sum of nothing is -0 there.
    table.map[image * map.n + map_channel * map.c + z * map.z + y * map.y + x * map.x] =
        narrow<T>(table.total_of(held, common, unscale) + 0);
    if (first_channel + table.channels.divisor < p.channels) table.clear(cell, held);
  });
}

template <class T>
__global__ void __launch_bounds__(cuda::kPhasedThreads, sizeof(T) == 8 ? 1 : 2)
    atomic_fixed_point(const __grid_constant__ Params p, const __grid_constant__ Table<T> table) {
  cuda::await_turn();
  cuda::clear_in_grid(table.columns);
  cuda::Sizes sizes;
  const auto note = [&](Wide<T> gradient) { sizes.add(table.format.size_of(gradient)); };
  cuda::for_each_in_grid(table.dense_outputs, [&](int number) { note(widen(table.gradients[number])); });
  for (int first = 0; first < p.channels && table.dense_outputs == 0; first += table.channels.divisor) {
    cuda::for_each_in_grid(table.outputs, [&](int number) {
      const Output output = output_at(table, number, p.c < p.x);
      note(gradient_of(p, table, output, min(Long{first + output.channel}, p.channels - 1)));
    });
  }
  const unsigned common = table.common_size(sizes);
  for (int first = 0; first < p.channels; first += table.channels.divisor) {
    if (first > 0) cuda::end_phase();
#pragma unroll 1
    for (int phases = common != kNothing ? 1 : 2; phases > 0; --phases)
      meet_terms(p, table, first, common, phases == 2);
    conclude_slice(p, table, first, common);
  }
}

// Samples that are merged, or that are far enough apart, give a pixel few terms for each bin.
Long most_terms(const Problem& problem) {
  const Params& p = problem.params;
  const Long per_axis = p.sampling_ratio > 0 ? p.sampling_ratio : 8;
  return p.boxes * problem.bins() * (p.method == kAlignRotated ? per_axis * per_axis : 8);
}

Long channels_per_slice(const Problem& problem) {
  constexpr Long kSliceBytes = 24 << 20;
  const Long channels = problem.params.channels;
  const Long bytes = problem.map_elements(0) * 2 * wide_bytes(problem.dtype);
  return ceil_div(channels, lesser(ceil_div(bytes, kSliceBytes), channels));
}

template <class T>
void launch(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  const Map& map = p.maps[0];
  const auto channels = static_cast<int>(channels_per_slice(problem));
  const auto pixels = static_cast<int>(problem.pixels(0));
  const auto maps = static_cast<int>(maps_per_image(&p));
  Table<T> table{{cuda::FixedPoint<Wide<T>>(most_terms(problem))},
                 {},
                 typed<T>(problem.pooled),
                 problem.winners,
                 nullptr,
                 typed<T>(problem.maps[0]),
                 Divider(p.bins_x),
                 Divider(p.bins_y),
                 Divider(p.bins_z),
                 Divider(map.width),
                 Divider(map.height),
                 Divider(map.depth),
                 Divider(maps),
                 Divider(channels)};
  // The atomics of channels that read the same pixels then fill whole sectors.
  table.channels_inner = p.has_winners == 0;
  table.outputs = static_cast<int>(p.boxes * channels * problem.bins());
  table.dense_outputs =
      has_contiguous_outputs(problem) && problem.outputs() < kMaxInt / 2 ? static_cast<int>(problem.outputs()) : 0;
  table.cells = static_cast<int>(p.images * maps * channels * pixels);
  table.image_step = maps * channels * pixels;
  table.map_step = maps > 1 ? channels * pixels : 0;
  table.pixel_step = table.channels_inner ? channels : 1;
  table.channel_step = table.channels_inner ? 1 : pixels;

  Box<Wide<T>>* boxes = nullptr;
  carve_workspace(context, [&](Carver& carver) {
    table.carve(carver, table.cells);
    table.columns = carver.taken();
    table.sizes_by_block = carver.take<unsigned>(cuda::kMostPhasedBlocks);
    table.boxes = boxes = carver.take<Box<Wide<T>>>(p.boxes);
  });
  read_boxes(context, problem, boxes);
  cuda::launch_phases<atomic_fixed_point<T>>(
      context, ceil_div(greater(table.outputs, table.cells), cuda::kPhasedThreads), p, table);
}

bool applies(const Problem& problem) {
  constexpr int kLeastTermBits = 32;
  const Params& p = problem.params;
  if (p.levels > 1 || problem.outputs() == 0 || problem.map_elements(0) == 0) return false;
  return greater(problem.outputs(), problem.map_elements(0)) / p.channels * channels_per_slice(problem) < kMaxInt / 2 &&
         p.channels < kMaxInt / 2 && cuda::term_bits_for(most_terms(problem)) >= kLeastTermBits;
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace

const Kernel<Problem> kAtomicFixedPoint = {"atomic_fixed_point", applies, run};

}  // namespace millpond::roi
