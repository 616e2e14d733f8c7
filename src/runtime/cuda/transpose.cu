// Copies between tensors whose axes lie in different orders.
// Owner:      a block owns a tile that is long along the fastest axis of each tensor. It reads the tile in the order of
//             one, and writes it in the order of the other.
// Repeatable: nothing is summed.
// Cost:       each element passes through shared memory once.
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

// One tensor's view of the tiles, with its fastest axis first.
struct Side {
  Divider sides[kAxes];
  int axes[kAxes];  // Their numbers in the walk.
  int lengths[kAxes], strides[kAxes];
  int pitches[kAxes];  // In shared memory.
};

struct Transposition {
  Side from, to;
  Divider tiles[kAxes];
};

// Calls `visit(turn, offset in the tensor, offset in shared memory)` for this thread's elements of the block's tile.
template <class Visit>
__device__ void for_each_element(const Transposition& t, const Side& side, Visit visit) {
  int tile = blockIdx.x;
  const int last = t.tiles[2].peel(tile);
  const int middle = t.tiles[1].peel(tile);
  int corner = 0;
  int room[kAxes];
#pragma unroll
  for (int n = 0; n < kAxes; ++n) {
    const int first = (side.axes[n] == 0 ? tile : side.axes[n] == 1 ? middle : last) * side.sides[n].divisor;
    corner += first * side.strides[n];
    room[n] = min(side.sides[n].divisor, side.lengths[n] - first);
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    int c = turn * kThreads + threadIdx.x;
    const int a = side.sides[0].peel(c);
    const int b = side.sides[1].peel(c);
    if (a < room[0] && b < room[1] && c < room[2]) {
      visit(turn, corner + a * side.strides[0] + b * side.strides[1] + c * side.strides[2],
            a * side.pitches[0] + b * side.pitches[1] + c * side.pitches[2]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) transpose(const __grid_constant__ Transposition t, const T* from, T* to) {
  __shared__ T tile[kTileElements * 3 / 2 + 1];  // An odd pitch may add half.
  T values[kTurns];
  int places[kTurns];
#pragma unroll
  for (int& place : places) place = kTileElements * 3 / 2;
  for_each_element(t, t.from, [&](int turn, int far, int near) {
    values[turn] = *advanced(from, far);
    places[turn] = near;
  });
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (places[turn] < kTileElements * 3 / 2) tile[places[turn]] = values[turn];
  }
  __syncthreads();
  for_each_element(t, t.to, [&](int /*turn*/, int far, int near) { *advanced(to, far) = tile[near]; });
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
  for (int axis = 0; axis < kAxes; ++axis) sides[axis] = ceil_div(shape[axis], ceil_div(shape[axis], sides[axis]));
  return sides;
}

}  // namespace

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
      const int axis = side.axes[n] = order[n];
      side.sides[n] = Divider(sides[axis]);
      side.lengths[n] = static_cast<int>(shape[axis]);
      side.strides[n] = static_cast<int>(strides[axis]);
      side.pitches[n] = static_cast<int>(pitches[axis]);
    }
    return side;
  };
  Transposition t{side_of(from_order, from_strides), side_of(to_order, to_strides)};
  Long blocks = 1;
  for (int axis = 0; axis < kAxes; ++axis) blocks *= (t.tiles[axis] = Divider(ceil_div(shape[axis], sides[axis]))).divisor;
  with_type_of_size(element_bytes, [&](auto element) {
    using T = decltype(element);
    launch(context, transpose<T>, {blocks, kThreads}, t, typed<T>(from), typed<T>(to));
  });
  return true;
}

}  // namespace millpond::cuda
