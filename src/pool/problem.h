// A checked pooling call, as the back ends see it.
#pragma once

#include "core/checks.h"
#include "millpond/pool.h"
#include "pool/portable/params.h"
#include "runtime/call.h"

namespace millpond::pool {

enum class Operation { kMax, kMaxBackward, kMaxSelect, kAverage, kAverageBackward, kLp, kLpBackward, kUnpool };

struct Problem {
  Operation operation = Operation::kMax;
  DType dtype = DType::kFloat32;
  Params params{};
  const void* source = nullptr;
  const void* extra = nullptr;  // Fractional samples, or the input of the Lp backward pass.
  void* positions = nullptr;    // Written by kMax, and only read by the rest.
  void* result = nullptr;

  [[nodiscard]] Five input_shape() const {
    return {params.batch, params.channels, params.z.length, params.y.length, params.x.length};
  }
  [[nodiscard]] Five output_shape() const {
    return {params.batch, params.channels, params.z.outputs, params.y.outputs, params.x.outputs};
  }
  [[nodiscard]] Long inputs() const { return volume(input_shape()); }
  [[nodiscard]] Long outputs() const { return volume(output_shape()); }
  [[nodiscard]] bool writes_input_side() const {
    return operation == Operation::kMaxBackward || operation == Operation::kAverageBackward ||
           operation == Operation::kLpBackward || operation == Operation::kUnpool;
  }
  [[nodiscard]] Byte* places() const { return params.recorded == kPlaces ? static_cast<Byte*>(positions) : nullptr; }
  [[nodiscard]] Long* indices() const { return params.recorded == kIndices ? static_cast<Long*>(positions) : nullptr; }

  static Long volume(Five shape) { return shape.n * shape.c * shape.z * shape.y * shape.x; }
};

// Checks the windows against the input's shape, and fills in the sizes and axes.
Params place_windows(const Dims& input_shape, const PoolWindows& windows);
Dims output_shape_of(const Dims& input_shape, const Params& params);

inline constexpr int kPlacesInByte = 256;
bool places_fit_a_byte(const Params& params);

// Leaves room in an int for a band of rows or a tile beyond the last real one.
inline constexpr Long kMaxCoordinate = Long{1} << 30;

inline bool coordinates_fit_int(const Params& p) {
  for (const Axis<Long>& axis : {p.z, p.y, p.x}) {
    if (axis.length + axis.before + axis.after + axis.stride + axis.taps * axis.dilation > kMaxCoordinate) return false;
    if (p.placement != kSliding && (axis.length + 16) * (axis.outputs + 1) > kMaxCoordinate) return false;
  }
  return true;
}

// strides.cpp
bool offsets_fit_int(const Problem& problem);
Five dense_strides(Five shape, bool channels_last);
bool is_dense(Five shape, Five strides, bool channels_last);

// The number of taps, or 2^31 - 1 if there are more.
inline Long kernel_volume(const Problem& problem) {
  const Params& p = problem.params;
  return lesser(lesser(p.z.taps * p.y.taps, kMaxInt) * p.x.taps, kMaxInt);
}

// The most elements that are read along an axis for `count` written ones.
template <class Int>
Long most_read(int placement, Axis<Int> axis, Long count, bool backward) {
  const Long written = backward ? axis.length : axis.outputs;
  const Long read = backward ? axis.outputs : axis.length;
  const Long extent = Long{axis.taps - 1} * axis.dilation + 1;
  if (placement == kAdaptive) return lesser(read, ceil_div(count * read, written) + (backward ? 2 : extent));
  return lesser(read, backward ? (count + extent - 2) / axis.stride + 1 : (count - 1) * axis.stride + extent);
}

// Spreads the values of an [N, C, ...] or [C, ...] tensor with `rank` pooled axes over five, with `fill` in the gaps.
Five as_five(const Dims& values, int rank, Long fill);
void check_rank(const char* name, const Dims& shape, int rank);

void run_on(OnCpu, const Context& context, const Problem& problem);
void run_on(OnCuda, const Context& context, const Problem& problem);
void run_on(OnMetal, const Context& context, const Problem& problem);

}  // namespace millpond::pool
