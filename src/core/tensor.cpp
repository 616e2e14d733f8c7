#include "millpond/tensor.h"

#include "core/dtype.h"

namespace millpond {

std::size_t size_of(DType dtype) {
  std::size_t bytes = 0;
  with_type(dtype, [&](auto element) { bytes = sizeof element; });
  return bytes;
}

const char* name_of(DType dtype) {
  constexpr std::array kNames = {"bool",  "uint8",   "int8",     "int16",   "int32",
                                 "int64", "float16", "bfloat16", "float32", "float64"};
  const auto number = static_cast<std::size_t>(dtype);
  return number < kNames.size() ? kNames[number] : "unknown";
}

Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  Long stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride = times(stride, greater<Long>(shape[axis], 1));
  }
  return strides;
}

Dims channels_last_strides(const Dims& shape) {
  Dims strides = contiguous_strides(shape);
  if (shape.size() < 2) return strides;
  for (int axis = 2; axis < shape.size(); ++axis)
    strides[axis] = times(Long{strides[axis]}, greater<Long>(shape[1], 1));
  strides[1] = 1;
  return strides;
}

}  // namespace millpond
