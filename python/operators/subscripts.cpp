// Subscripts whose indices stand side by side, as in x[:, i, j], and whose axes can be seen as one.
#include "scatter/subscripts.h"

#include "core/checks.h"
#include "operators/frame.h"

namespace millpond::operators {
namespace {

// The stride of the axes [begin, end) as one, if they are evenly spaced.
std::optional<Long> merged_stride(const Dims& shape, const Dims& strides, int begin, int end) {
  const Walk walk = walk_over(shape, strides, strides, begin, end);
  return walk.rank > 1 ? std::nullopt : std::optional(walk.from[0]);
}

Dims replaced(const Dims& values, int begin, int end, const Dims& middle) {
  Dims result(values.begin(), begin);
  for (const Long value : middle) result.push_back(value);
  for (int axis = end; axis < values.size(); ++axis) result.push_back(values[axis]);
  return result;
}

std::optional<ConstTensorView> expanded(const ConstTensorView& tensor, const Dims& shape) {
  const int added = shape.size() - tensor.shape.size();
  if (added < 0) return std::nullopt;
  ConstTensorView view(tensor.data, tensor.dtype, shape, shape);
  for (int axis = 0; axis < shape.size(); ++axis) {
    const Long length = axis < added ? 1 : tensor.shape[axis - added];
    if (length != 1 && length != shape[axis]) return std::nullopt;
    view.strides[axis] = length == 1 ? 0 : tensor.strides[axis - added];
  }
  return view;
}

Dims broadcast_shape(const std::vector<ConstTensorView>& tensors) {
  Dims shape;
  for (const ConstTensorView& tensor : tensors) {
    if (tensor.shape.size() > shape.size()) shape = tensor.shape;
  }
  for (const ConstTensorView& tensor : tensors) {
    for (int axis = 0, at = shape.size() - tensor.shape.size(); axis < tensor.shape.size(); ++axis, ++at)
      shape[at] = shape[at] == 1 ? tensor.shape[axis] : shape[at];
  }
  return shape;
}

// A subscript as one index along one axis.
struct Picking {
  int begin, end;  // The axes that are indexed.
  std::vector<ConstTensorView> indices;
  Dims lengths;
  Dims index_shape, picked_shape;
  Long entries, rows, row_stride;

  static std::optional<Picking> of(const ConstTensorView& self, const Subscript& subscript) {
    const int begin = subscript.first_axis;
    const int end = begin + static_cast<int>(subscript.indices.size());
    const Dims shape = broadcast_shape(subscript.indices);
    if (begin < 0 || end == begin || end > self.shape.size() ||
        self.shape.size() - (end - begin) + shape.size() > kMaxRank)
      return std::nullopt;
    const std::optional<Long> stride = merged_stride(self.shape, self.strides, begin, end);
    const Dims lengths(self.shape.begin() + begin, end - begin);
    Picking picking{begin,
                    end,
                    {},
                    lengths,
                    shape,
                    replaced(self.shape, begin, end, shape),
                    count_elements("index", shape),
                    count_elements("self", lengths),
                    stride.value_or(0)};
    for (const ConstTensorView& index : subscript.indices) {
      const std::optional<ConstTensorView> whole = expanded(index, shape);
      if (!whole || (index.dtype != DType::kInt32 && index.dtype != DType::kInt64)) return std::nullopt;
      picking.indices.push_back(*whole);
    }
    const bool is_empty = picking.rows == 0 || count_elements("the result", picking.picked_shape) == 0;
    return stride && !is_empty && greater(picking.entries, picking.rows) < kMaxInt / 2 ? std::optional(picking)
                                                                                       : std::nullopt;
  }

  // Sets `wraps` if negative values are still to be counted from the end.
  ConstTensorView one_index(Caller& caller, bool reports_faults, bool& wraps) const {
    const ConstTensorView& first = indices.front();
    const std::optional<Long> stride = merged_stride(index_shape, first.strides, 0, index_shape.size());
    wraps = indices.size() == 1 && stride;
    if (wraps) return {first.data, first.dtype, {entries}, {stride.value_or(0)}};
    auto* places = static_cast<Long*>(allocate_workspace(caller, entries * sizeof(Long)));
    scatter::find_places(caller.context, {indices, lengths, reports_faults, places});
    return {places, DType::kInt64, {entries}, {1}};
  }
};

// PyTorch lays the result of a subscript out like its operands. It is contiguous if their strides all descend.
bool is_in_order(const ConstTensorView& tensor) {
  Long last = kMaxElements;
  for (int axis = 0; axis < tensor.shape.size(); ++axis) {
    if (tensor.shape[axis] == 1 || tensor.strides[axis] == 0) continue;
    if (tensor.strides[axis] >= last) return false;
    last = tensor.strides[axis];
  }
  return true;
}

}  // namespace

bool accumulate_at(Caller& caller, const TensorView& self, const Subscript& subscript, const ConstTensorView& values) {
  bool fits = false;
  as_operator(caller, "index_put", [&] {
    const std::optional<Picking> picking = Picking::of(self, subscript);
    if (!picking || values.dtype != self.dtype || extent_of(self) < count_elements("self", self.shape)) return;
    const std::optional<ConstTensorView> all = expanded(values, picking->picked_shape);
    const int dim = picking->begin;
    const int end = dim + picking->index_shape.size();
    const std::optional<Long> stride = all ? merged_stride(all->shape, all->strides, dim, end) : std::nullopt;
    if (!all || !stride) return;
    fits = true;
    const TensorView out{self.data, self.dtype, replaced(self.shape, dim, picking->end, {picking->rows}),
                         replaced(self.strides, dim, picking->end, {picking->row_stride})};
    const ConstTensorView src(values.data, values.dtype, replaced(all->shape, dim, end, {picking->entries}),
                              replaced(all->strides, dim, end, {*stride}));
    ScatterParams params;
    params.dim = dim;
    const ConstTensorView vector = picking->one_index(caller, true, params.wraps);
    ConstTensorView index(vector.data, vector.dtype, src.shape, src.strides);
    for (int axis = 0; axis < src.shape.size(); ++axis) index.strides[axis] = axis == dim ? vector.strides[0] : 0;
    accept(caller, scatter_reduce(caller.context, out, index, src, params, out));
  });
  return fits;
}

bool gather_rows(Caller& caller, const ConstTensorView& self, const Subscript& subscript, bool is_index_select) {
  bool fits = false;
  as_operator(caller, is_index_select ? "index_select" : "index", [&] {
    const std::optional<Picking> picking = Picking::of(self, subscript);
    if (!picking) return;
    if (!is_index_select &&
        !(is_in_order(self) && std::all_of(picking->indices.begin(), picking->indices.end(), is_in_order)))
      return;
    const Walk outer = walk_over(self.shape, self.strides, self.strides, 0, picking->begin);
    const Walk inner = walk_over(self.shape, self.strides, self.strides, picking->end, self.shape.size());
    if (outer.rank > 1 || inner.rank > 1 || (inner.rank == 1 && inner.from[0] != 1)) return;
    const auto bytes = static_cast<Long>(size_of(self.dtype));
    scatter::RowGather gather{self.data,
                              {outer.shape[0], picking->rows, inner.shape[0] * bytes},
                              {outer.from[0] * bytes, picking->row_stride * bytes, 1},
                              {},
                              false,
                              nullptr};
    fits =
        count_elements("the result", picking->picked_shape) * bytes / gather.word_bytes() < scatter::kMostGatheredWords;
    if (!fits) return;
    gather.out = allocate(caller, Result::kOutput, picking->picked_shape, self.dtype).data;
    gather.index = picking->one_index(caller, false, gather.wraps);
    gather.wraps &= !is_index_select;
    scatter::gather_rows(caller.context, gather);
  });
  return fits;
}

}  // namespace millpond::operators
