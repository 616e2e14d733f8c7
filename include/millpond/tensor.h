// Views of tensors that the caller owns.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

namespace millpond {

enum class DType : std::uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64
};

[[nodiscard]] std::size_t size_of(DType dtype);
/// The name that NumPy and PyTorch use, such as "float32".
[[nodiscard]] const char* name_of(DType dtype);

inline constexpr int kMaxRank = 16;

/// One integer per axis: a shape, or strides. Holding more than kMaxRank throws std::length_error.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(values.begin(), static_cast<int>(values.size())) {}
  Dims(const std::int64_t* values, int count) {
    for (int axis = 0; axis < count; ++axis) push_back(values[axis]);
  }

  void push_back(std::int64_t value) {
    if (size_ == kMaxRank) throw std::length_error("millpond: a tensor may have at most 16 axes");
    values_[size_++] = value;
  }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + size_; }
  std::int64_t& operator[](int axis) { return values_[axis]; }
  std::int64_t operator[](int axis) const { return values_[axis]; }
  bool operator==(const Dims& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }
  bool operator!=(const Dims& other) const { return !(*this == other); }

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int size_ = 0;
};

/// Row-major strides for `shape`.
[[nodiscard]] Dims contiguous_strides(const Dims& shape);
/// Strides for an [N, C, ...] `shape` that put the channels of a pixel side by side.
[[nodiscard]] Dims channels_last_strides(const Dims& shape);

/// A tensor that an operator writes. Its elements may not overlap each other.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;  ///< In elements, and not negative.
};

/// A tensor that an operator only reads. A stride of 0 repeats an element.
struct ConstTensorView {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;

  ConstTensorView() = default;
  ConstTensorView(const void* data, DType dtype, const Dims& shape, const Dims& strides)
      : data(data), dtype(dtype), shape(shape), strides(strides) {}
  ConstTensorView(const TensorView& view) : ConstTensorView(view.data, view.dtype, view.shape, view.strides) {}
};

}  // namespace millpond
