#include "scatter/in_place.h"

#include <algorithm>
#include <numeric>

#include "core/checks.h"

namespace millpond::scatter {
namespace {

// The axes other than `dim`, from the widest stride of `self` to the narrowest.
Walk lanes_in_memory_order(const TensorView& self, const ConstTensorView& src, int dim) {
  std::array<int, kMaxRank> axes{};
  const auto end = axes.begin() + self.shape.size();
  std::iota(axes.begin(), end, 0);
  std::stable_sort(axes.begin(), end, [&](int a, int b) { return self.strides[a] > self.strides[b]; });
  Dims shape, of_self, of_src;
  std::for_each(axes.begin(), end, [&](int axis) {
    shape.push_back(axis == dim ? 1 : self.shape[axis]);
    of_self.push_back(self.strides[axis]);
    of_src.push_back(src.strides[axis]);
  });
  return walk_over(shape, of_self, of_src, 0, shape.size());
}

}  // namespace

bool update_few_slices(const Context& context, Problem problem, const TensorView& self, const ConstTensorView& src,
                       int dim) {
  Params& p = problem.params;
  if (4 * p.entries > p.slots) return false;
  Walk lanes = lanes_in_memory_order(self, src, dim);
  const auto take_last_axis = [&](Long& length, Long& of_self, Long& of_src) {
    length = 1;
    if (lanes.rank == 0) return;
    --lanes.rank;
    length = lanes.shape[lanes.rank], of_self = lanes.from[lanes.rank], of_src = lanes.to[lanes.rank];
  };
  const Long lane_count = problem.lanes();
  take_last_axis(p.inner, p.self.inner, p.src.inner);
  if (lanes.rank > 1) {
    p.outer_walk = lanes;
    p.outer = lane_count / p.inner;
    p.self.outer = p.src.outer = 0;
  } else {
    take_last_axis(p.outer, p.self.outer, p.src.outer);
  }
  p.self.row = self.strides[dim];
  p.src.row = src.strides[dim];
  p.out = p.self;
  p.in_place = 1;
  problem.staged.clear();
  problem.data[kSelf] = problem.data[kOut] = self.data;
  problem.data[kSrc] = const_cast<void*>(src.data);
  run(context, problem);
  return true;
}

}  // namespace millpond::scatter
