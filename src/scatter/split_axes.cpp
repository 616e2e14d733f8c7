// From tensors of any rank to [outer, rows, inner].
#include <optional>
#include <utility>

#include "core/checks.h"
#include "runtime/copy.h"
#include "scatter/problem.h"

namespace millpond::scatter {
namespace {

// Keys are 32 bits, and one value is kept for bad indices.
constexpr Long kMaxSlots = 0xfffffffe;

Long product(const Dims& shape, int begin, int end) {
  Long count = 1;
  for (int axis = begin; axis < end; ++axis) count *= shape[axis];
  return count;
}

void check_shapes(const Dims& self, const ConstTensorView& index, const Dims& src, int dim) {
  const int rank = self.size();
  require(rank > 0 && index.shape.size() == rank && src.size() == rank, "self has shape ", self, ", index ",
          index.shape, " and src ", src, ", but they must have the same number of axes, at least 1");
  require(dim >= 0 && dim < rank, "dim is ", dim, ", but must be from 0 to ", rank - 1);
  require(index.dtype == DType::kInt32 || index.dtype == DType::kInt64, "index has dtype ", index.dtype,
          ", but must be int32 or int64");
  count_elements("self", self);
  count_elements("src", src);
  check_input("index", index);
  for (int axis = 0; axis < rank; ++axis) {
    require(index.shape[axis] == src[axis] || (index.shape[axis] == 1 && axis != dim), "index has shape ", index.shape,
            ", but each axis must have the length of src's, ", src, ", or outside dim = ", dim, " length 1");
    require(axis == dim || src[axis] <= self[axis], "the index covers shape ", src, ", but outside dim = ", dim,
            " it may be no larger than self, ", self);
  }
}

// The strides of a tensor's three parts, if each is evenly spaced.
std::optional<Three> three_strides(const Dims& shape, const Dims& strides, Split split) {
  const Walk outer = walk_over(shape, strides, strides, 0, split.begin);
  const Walk rows = walk_over(shape, strides, strides, split.begin, split.end);
  const Walk inner = walk_over(shape, strides, strides, split.end, shape.size());
  if (outer.rank > 1 || rows.rank > 1 || inner.rank > 1) return std::nullopt;
  return Three{outer.from[0], rows.from[0], inner.rank == 0 ? 1 : inner.from[0]};
}

}  // namespace

Split bind_index(Problem& problem, const Dims& self_shape, const ConstTensorView& index, const Dims& src_shape,
                 int dim) {
  check_shapes(self_shape, index, src_shape, dim);
  const int rank = self_shape.size();
  Dims index_strides = index.strides;
  Split split{dim, dim + 1};
  for (int axis = 0; axis < rank; ++axis) {
    if (index.shape[axis] == 1) index_strides[axis] = 0;
    if (index_strides[axis] == 0 && src_shape[axis] == self_shape[axis]) continue;
    split = {lesser(split.begin, axis), greater(split.end, axis + 1)};
  }

  Params& params = problem.params;
  params.outer = product(self_shape, 0, split.begin);
  params.inner = product(self_shape, split.end, rank);
  params.entries = product(src_shape, split.begin, split.end);
  params.slots = product(self_shape, split.begin, split.end);
  require(params.entries <= kMaxInt && params.slots <= kMaxSlots, "the index has ", params.entries,
          " distinct entries for ", params.slots, " targets, but the limits are 2^31 - 1 and 2^32 - 2");
  params.options.entry_step = product(src_shape, dim + 1, split.end);
  params.options.dim_length = src_shape[dim];

  Dims slot_strides = self_shape;
  for (int axis = split.begin; axis < split.end; ++axis) slot_strides[axis] = product(self_shape, axis + 1, split.end);
  const Long slot_step = std::exchange(slot_strides[dim], 0);
  params.keying = {walk_over(src_shape, index_strides, slot_strides, split.begin, split.end),
                   self_shape[dim],
                   slot_step,
                   params.slots,
                   index.dtype == DType::kInt32,
                   0};
  problem.index = index.data;
  return split;
}

void bind_tensor(Problem& problem, Split split, Role role, const ConstTensorView& tensor) {
  Params& params = problem.params;
  const std::array strides_of = {&params.self, &params.src, &params.out, &params.grad_out, &params.result};
  problem.data[role] = const_cast<void*>(tensor.data);
  std::optional<Three> strides = three_strides(tensor.shape, tensor.strides, split);
  if (!strides) {
    problem.staged.push_back({role, {problem.data[role], tensor.dtype, tensor.shape, tensor.strides}});
    strides = three_strides(tensor.shape, contiguous_strides(tensor.shape), split);
  }
  *strides_of[role] = strides.value_or(Three{});
}

}  // namespace millpond::scatter
