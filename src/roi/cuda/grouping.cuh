// Boxes in the order of their level and image, for the kernels whose blocks own a piece of a map.
#pragma once

#include <functional>

#include "roi/cuda/kernels.cuh"
#include "runtime/cuda/peers.cuh"

namespace millpond::roi {

// An image's boxes, if many, are also ordered by where they lie, so that a tile looks only at those around it. There
// are grids with cells of 16, 64, 256, ... pixels. A box is listed in the finest whose cells are no smaller than it,
// in the cell of its top left corner.
struct Cells {
  static constexpr int kMostGrids = 8;
  int grids = 0;
  int count = 1;  // Of all grids.
  int firsts[kMostGrids], across[kMostGrids];

  MP_FN static int shift_of(int grid) { return 4 + 2 * grid; }

  MP_FN int at(int grid, int y, int x) const { return firsts[grid] + y * across[grid] + x; }

  MP_FN int of_box(Range<int> rows, Range<int> columns) const {
    if (grids == 0) return 0;
    int grid = 0;
    while (greater(rows.end - rows.begin, columns.end - columns.begin) > 1 << shift_of(grid)) ++grid;
    return at(grid, rows.begin >> shift_of(grid), columns.begin >> shift_of(grid));
  }
};

// A box's *position* is its place in the order. One that gives NaN may be listed under the image that it names, and
// reaches no pixel.
template <class Real>
struct Groups {
  Box<Real>* boxes;
  const unsigned* order;  // Null if they are not grouped, nor yet read.
  const unsigned* starts;
  Cells cells;
  cuda::Divider parts;    // Into which each group is split, so that a small map with many boxes fills the GPU.
  Range<unsigned> round;  // The positions that this launch serves.

  __device__ unsigned number_at(unsigned position) const { return order != nullptr ? order[position] : position; }
  __device__ Range<unsigned> of_image(Long key) const {
    return order != nullptr ? Range<unsigned>{starts[key * cells.count], starts[(key + 1) * cells.count]} : round;
  }
};

__device__ inline Range<unsigned> share_of(Range<unsigned> positions, int part, int parts) {
  if (parts == 1) return positions;
  const unsigned each = ceil_div<unsigned>(positions.end - positions.begin, parts);
  return {min(positions.begin + part * each, positions.end), min(positions.begin + (part + 1) * each, positions.end)};
}

// The boxes that may meet some pixels of an image, numbered from 0. They lie in a few ranges of positions, and each
// lane of a warp holds one.
struct Candidates {
  Range<unsigned> left;  // Those not yet taken.
  unsigned before = 0, first_position;
  bool has_cells;

  template <class Real>
  __device__ Candidates(const Groups<Real>& groups, Long key, Range<int> rows, Range<int> columns)
      : has_cells(groups.cells.grids > 0) {
    Range<unsigned> own = has_cells
                              ? cells_of_lane(groups.cells, groups.starts + key * groups.cells.count, rows, columns)
                              : groups.of_image(key);
    first_position = max(own.begin, groups.round.begin);
    left = {0, max(first_position, min(own.end, groups.round.end)) - first_position};
    if (!has_cells) return;
    before = cuda::sum_over_lanes_below(left.end);
    left.end = __shfl_sync(cuda::kAllLanes, before + left.end, cuda::kWarp - 1);
  }

  // A lane takes a row of cells. The last of a grid takes all that are left, with whatever lies between them.
  __device__ static Range<unsigned> cells_of_lane(const Cells& cells, const unsigned* starts, Range<int> rows,
                                                  Range<int> columns) {
    constexpr int kLanesPerGrid = cuda::kWarp / Cells::kMostGrids;
    const int grid = cuda::lane_number() / kLanesPerGrid;
    const int shift = Cells::shift_of(grid);
    const int y = (max(rows.begin + 1 - (1 << shift), 0) >> shift) + cuda::lane_number() % kLanesPerGrid;
    const int bottom = (rows.end - 1) >> shift;
    if (grid >= cells.grids || y > bottom) return {0, 0};
    const int last_y = cuda::lane_number() % kLanesPerGrid == kLanesPerGrid - 1 ? bottom : y;
    return {starts[cells.at(grid, y, max(columns.begin + 1 - (1 << shift), 0) >> shift)],
            starts[cells.at(grid, last_y, (columns.end - 1) >> shift) + 1]};
  }

  __device__ int count() const { return left.end - left.begin; }
  __device__ void keep_share(int part, int parts) { left = share_of(left, part, parts); }
  __device__ bool are_left() const { return left.begin < left.end; }

  __device__ Range<unsigned> take(unsigned most) {
    const unsigned first = left.begin;
    left.begin = min(first + most, left.end);
    return {first, left.begin};
  }

  // The whole warp must ask.
  __device__ unsigned position_of(unsigned candidate) const {
    if (!has_cells) return first_position + candidate;
    return candidate + __shfl_sync(cuda::kAllLanes, first_position - before, cuda::last_lane_within(before, candidate));
  }
};

// How many parts make up for having only `blocks` blocks. It depends on the shape alone, and so does the order of sums.
inline Long parts_for(const Params& p, Long blocks, Long wanted_blocks, Long least_boxes) {
  constexpr Long kMostParts = 128;
  return p.levels > 1 ? 1
                      : clamped<Long>(lesser(wanted_blocks / blocks, p.boxes / p.images / least_boxes), 1, kMostParts);
}

enum class Grouping { kNone, kByImage, kByCell };

// By cell if looking at all of an image's boxes would cost its `tiles` tiles more than sorting them.
Grouping grouping_for(const Problem& problem, Long tiles);

// Asks for the call's workspace, of which `carve` takes the kernel's own part.
template <class T>
Groups<Wide<T>> make_groups(const Context& context, const Problem& problem, Grouping grouping, Long parts,
                            const std::function<void(Carver&)>& carve);

// The parts of a gradient: one whole map of wide sums for each.
struct PartialMaps {
  Long n, c, y, x, part;  // Strides.

  // Channels are innermost if they are `padded`.
  PartialMaps(const Problem& problem, Long padded = 0)
      : n(problem.pixels(0) * (padded > 0 ? padded : problem.map_channels())),
        c(padded > 0 ? 1 : problem.pixels(0)),
        y(problem.params.maps[0].width * greater<Long>(padded, 1)),
        x(greater<Long>(padded, 1)),
        part(problem.params.images * n) {}
  PartialMaps() = default;

  [[nodiscard]] Long room(Long parts) const { return parts > 1 ? parts * part : 0; }
};

// Adds the parts up, in order, and writes the gradient. A lone part has been written already.
template <class T>
void join_parts(const Context& context, const Problem& problem, Long parts, const PartialMaps& layout,
                const Wide<T>* sums);

}  // namespace millpond::roi
