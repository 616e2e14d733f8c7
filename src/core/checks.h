// Checks on tensor arguments that all operators share. `name` is the argument's name in the message.
#pragma once

#include "core/dtype.h"
#include "core/error.h"
#include "millpond/tensor.h"

namespace millpond {

// Far beyond any memory, and small enough that sums of a few such counts, in bytes, fit in 64 bits.
inline constexpr Long kMaxElements = Long{1} << 48;
inline constexpr Long kMaxInt = 0x7fffffff;

// Refuses negative lengths and more than kMaxElements.
Long count_elements(const char* name, const Dims& shape);
// The distance in elements from the first element to one past the last.
Long extent_of(const ConstTensorView& tensor);

void check_input(const char* name, const ConstTensorView& tensor);
void check_input(const char* name, const ConstTensorView& tensor, DType dtype, const Dims& shape);
void check_output(const char* name, const TensorView& tensor, DType dtype, const Dims& shape);
void check_float(const char* name, DType dtype);

bool same_view(const ConstTensorView& a, const ConstTensorView& b);
// Refuses an output that certainly shares memory with an input. Views that interleave are the caller's concern.
void check_disjoint(const char* output_name, const TensorView& output, const char* name, const ConstTensorView& input);

}  // namespace millpond
