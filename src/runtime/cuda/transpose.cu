// Copies between tensors whose axes lie in different orders.
// Owner:      a block owns a few tiles, each long along the fastest axis of both tensors. It reads a tile in the order
//             of one, and writes it in the order of the other.
// Repeatable: nothing is summed. The last tile along an axis overlaps its neighbour, and both write the same bits.
// Cost:       all tiles are whole, so a thread works out its places in one and uses them for all.
#include <algorithm>
#include <array>

#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/pack.cuh"

namespace millpond::cuda {
namespace {

constexpr int kAxes = 3;
constexpr int kThreads = 256;
constexpr int kTurns = 8;
constexpr int kTileElements = kTurns * kThreads;

// One tensor's view of a tile, with its fastest axis first.
struct Side {
  Divider sides[kAxes];
  int strides[kAxes];
  int pitches[kAxes];  // In shared memory.
};

struct Transposition {
  Side from, to;
  Divider tiles[kAxes];
  int sides[kAxes], last_corners[kAxes];
  int2 strides[kAxes];  // In `from` and `to`.
  int tile_count, tile_elements;
};

// This thread's elements of any tile. Past the end of one it takes the last again.
struct Places {
  int far[kTurns], near[kTurns];

  __device__ Places(const Side& side, int elements) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      int c = lesser<int>(turn * kThreads + threadIdx.x, elements - 1);
      const int a = side.sides[0].peel(c);
      const int b = side.sides[1].peel(c);
      far[turn] = a * side.strides[0] + b * side.strides[1] + c * side.strides[2];
      near[turn] = a * side.pitches[0] + b * side.pitches[1] + c * side.pitches[2];
    }
  }
};

__device__ int2 corner_of(const Transposition& t, int tile) {
  int2 corner = {0, 0};
#pragma unroll
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const int first = min(t.tiles[axis].peel(tile) * t.sides[axis], t.last_corners[axis]);
    corner.x += first * t.strides[axis].x;
    corner.y += first * t.strides[axis].y;
  }
  return corner;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    transpose(const __grid_constant__ Transposition t, const T* from, T* to) {
  await_turn();
  __shared__ T staged[kTileElements * 3 / 2];  // An odd pitch may add half.
  const Places reading(t.from, t.tile_elements);
  T values[kTurns];
  int2 corner;
  const auto load = [&](int tile) {
    corner = corner_of(t, tile);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) values[turn] = *advanced(from + corner.x, reading.far[turn]);
  };
  load(blockIdx.x);
  const Places writing(t.to, t.tile_elements);
  const auto is_own = [&](int turn) { return turn * kThreads + static_cast<int>(threadIdx.x) < t.tile_elements; };
  for (int next = blockIdx.x + gridDim.x;; next += gridDim.x) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (is_own(turn)) staged[reading.near[turn]] = values[turn];
    }
    T* written = to + corner.y;
    if (next < t.tile_count) load(next);
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (is_own(turn)) *advanced(written, writing.far[turn]) = staged[writing.near[turn]];
    }
    if (next >= t.tile_count) return;
    __syncthreads();
  }
}

using Numbers = std::array<Long, kAxes>;
using Order = std::array<int, kAxes>;

Order fastest_first(const Numbers& shape, const Numbers& strides) {
  Order order = {0, 1, 2};
  const auto slowness = [&](int axis) { return shape[axis] == 1 || strides[axis] == 0 ? kMaxInt : strides[axis]; };
  std::sort(order.begin(), order.end(), [&](int a, int b) { return slowness(a) < slowness(b); });
  return order;
}

// The two tensors take turns to lengthen the tile along the fastest axis that it does not yet span.
Numbers tile_sides(const Numbers& shape, const Order& from, const Order& to) {
  Numbers sides = {1, 1, 1};
  for (Numbers before{}; sides != before;) {
    before = sides;
    for (const Order& order : {from, to}) {
      const auto open = std::find_if(order.begin(), order.end(), [&](int axis) { return sides[axis] < shape[axis]; });
      if (open == order.end()) break;
      const Long others = sides[0] * sides[1] * sides[2] / sides[*open];
      sides[*open] = std::min({2 * sides[*open], shape[*open], kTileElements / others});
    }
  }
  for (int axis = 0; axis < kAxes; ++axis) sides[axis] = evenly(shape[axis], sides[axis]);
  return sides;
}

// Returns false, having done nothing, unless the walk has at most three axes and 32-bit offsets.
bool copy_in_tiles(const Context& context, const Walk& walk, std::size_t element_bytes, const void* from, void* to) {
  if (walk.rank > kAxes) return false;
  Numbers shape = {1, 1, 1};
  Numbers from_strides{};
  Numbers to_strides{};
  Long reach = 0;
  for (int axis = 0; axis < walk.rank; ++axis) {
    shape[axis] = walk.shape[axis], from_strides[axis] = walk.from[axis], to_strides[axis] = walk.to[axis];
    reach += shape[axis] * greater(walk.from[axis], walk.to[axis]);
  }
  if (reach >= kMaxInt || shape[0] * shape[1] * shape[2] == 0) return false;
  const Order from_order = fastest_first(shape, from_strides);
  const Order to_order = fastest_first(shape, to_strides);
  const Numbers sides = tile_sides(shape, from_order, to_order);
  Numbers pitches{};
  pitches[from_order[0]] = 1;
  pitches[from_order[1]] = sides[from_order[0]] | 1;
  pitches[from_order[2]] = pitches[from_order[1]] * sides[from_order[1]];

  const auto side_of = [&](const Order& order, const Numbers& strides) {
    Side side{};
    for (int n = 0; n < kAxes; ++n) {
      const int axis = order[n];
      side.sides[n] = Divider(sides[axis]);
      side.strides[n] = static_cast<int>(strides[axis]);
      side.pitches[n] = static_cast<int>(pitches[axis]);
    }
    return side;
  };
  Transposition t{side_of(from_order, from_strides), side_of(to_order, to_strides)};
  t.tile_count = t.tile_elements = 1;
  for (int axis = 0; axis < kAxes; ++axis) {
    t.tiles[axis] = Divider(ceil_div(shape[axis], sides[axis]));
    t.sides[axis] = static_cast<int>(sides[axis]);
    t.last_corners[axis] = static_cast<int>(shape[axis] - sides[axis]);
    t.strides[axis] = {static_cast<int>(from_strides[axis]), static_cast<int>(to_strides[axis])};
    t.tile_count *= t.tiles[axis].divisor;
    t.tile_elements *= t.sides[axis];
  }
  const Long blocks =
      ceil_div<Long>(t.tile_count, clamped<Long>(ceil_div<Long>(t.tile_count, kBusyThreads / kThreads), 1, 8));
  with_type_of_size(element_bytes, [&](auto element) {
    using T = decltype(element);
    launch(context, transpose<T>, {blocks, kThreads}, t, typed<T>(from), typed<T>(to));
  });
  return true;
}

}  // namespace

// Dense tensors go to the driver's copy, which moves whole vectors.
void copy_tensor(Launcher& launcher, const ConstTensorView& from, const TensorView& to) {
  const Walk walk = walk_over(to.shape, from.strides, to.strides, 0, to.shape.size());
  if (walk.rank != 1 || walk.from[0] != 1 || walk.to[0] != 1) {
    if (copy_in_tiles(launcher.context(), walk, size_of(to.dtype), from.data, to.data)) return;
    return copy_elements(launcher, from, to);
  }
  if (only_counts_launch(launcher.context())) return;
  check(cudaMemcpyAsync(to.data, from.data, walk.shape[0] * size_of(to.dtype), cudaMemcpyDeviceToDevice,
                        stream_of(launcher.context())));
}

}  // namespace millpond::cuda
