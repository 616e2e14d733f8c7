#include "core/checks.h"

#include <cstdint>

#include "core/dry_run.h"

namespace millpond {
namespace {

// Whether the elements fill their extent, each exactly once.
bool is_dense(const ConstTensorView& tensor) { return extent_of(tensor) == count_elements("tensor", tensor.shape); }

}  // namespace

Long count_elements(const char* name, const Dims& shape) {
  Long count = 1;
  bool empty = false;
  for (const Long length : shape) {
    require(length >= 0, name, " has shape ", shape, ", but no length may be negative");
    require(!__builtin_mul_overflow(count, greater<Long>(length, 1), &count) && count <= kMaxElements, name,
            " has shape ", shape, ", but may have at most 2^48 elements");
    empty |= length == 0;
  }
  return empty ? 0 : count;
}

Long extent_of(const ConstTensorView& tensor) {
  Long last = 0;
  for (int axis = 0; axis < tensor.shape.size(); ++axis) {
    if (tensor.shape[axis] == 0) return 0;
    last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return last + 1;
}

void check_input(const char* name, const ConstTensorView& tensor) {
  require(tensor.strides.size() == tensor.shape.size(), name, " has shape ", tensor.shape, " and strides ",
          tensor.strides, ", but needs one stride per axis");
  const bool is_empty = count_elements(name, tensor.shape) == 0;
  for (int axis = 0; axis < tensor.shape.size(); ++axis) {
    // A stride that is never taken may be negative, but it still enters the arithmetic.
    const Long lowest = is_empty || tensor.shape[axis] == 1 ? -kMaxElements : 0;
    Long span = 0;
    const bool overflows =
        __builtin_mul_overflow(tensor.strides[axis], greater<Long>(tensor.shape[axis] - 1, 1), &span);
    require(!overflows && span >= lowest && span <= kMaxElements, name, " has strides ", tensor.strides,
            ", but none may be negative or span more than 2^48 elements");
  }
  if (is_empty) return;
  require(tensor.data != nullptr, name, " has shape ", tensor.shape, ", but no data");
  require(reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0, name, " is at address ",
          tensor.data, ", but must be aligned to its ", tensor.dtype, " elements");
}

void check_input(const char* name, const ConstTensorView& tensor, DType dtype, const Dims& shape) {
  require(tensor.dtype == dtype, name, " has dtype ", tensor.dtype, ", but must be ", dtype);
  require(tensor.shape == shape, name, " has shape ", tensor.shape, ", but must have shape ", shape);
  check_input(name, tensor);
}

void check_output(const char* name, const TensorView& tensor, DType dtype, const Dims& shape) {
  check_input(name, tensor, dtype, shape);
  if (extent_of(tensor) == 0) return;
  bool overlaps = extent_of(tensor) < count_elements(name, shape);
  for (int axis = 0; axis < shape.size(); ++axis) overlaps |= shape[axis] > 1 && tensor.strides[axis] == 0;
  require(!overlaps, name, " has shape ", shape, " and strides ", tensor.strides,
          ", but no two of its elements may share a memory location");
}

void check_float(const char* name, DType dtype) {
  if (is_float(dtype)) return;
  fail(StatusCode::kUnsupportedType, name, " has dtype ", dtype, ", but must be float16, bfloat16, float32 or float64");
}

bool same_view(const ConstTensorView& a, const ConstTensorView& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.shape != b.shape) return false;
  for (int axis = 0; axis < a.shape.size(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

void check_disjoint(const char* output_name, const TensorView& output, const char* name, const ConstTensorView& input) {
  if (output.data == unallocated() || input.data == unallocated()) return;
  const auto output_begin = reinterpret_cast<std::uintptr_t>(output.data);
  const auto input_begin = reinterpret_cast<std::uintptr_t>(input.data);
  const std::uintptr_t output_end = output_begin + extent_of(output) * size_of(output.dtype);
  const std::uintptr_t input_end = input_begin + extent_of(input) * size_of(input.dtype);
  if (greater(output_begin, input_begin) >= lesser(output_end, input_end)) return;
  require(output_begin != input_begin && !(is_dense(output) && is_dense(input)), output_name, " overlaps ", name,
          ", but they may not share a memory location; clone one of them");
}

}  // namespace millpond
