// From a DType known at run time to a C++ type.
#pragma once

#include <type_traits>

#include "core/error.h"
#include "core/portable/scalar.h"
#include "millpond/tensor.h"

namespace millpond {

inline bool is_float(DType dtype) { return dtype >= DType::kFloat16; }

// The dtype of Wide<T>.
inline DType wide_dtype(DType dtype) {
  if (!is_float(dtype)) return DType::kInt64;
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

inline Long wide_bytes(DType dtype) { return static_cast<Long>(size_of(wide_dtype(dtype))); }

// Each of these calls `visit` with a value of the element type.
template <class Visit>
void with_float_type(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::kFloat16: return visit(Half{});
    case DType::kBFloat16: return visit(BFloat16{});
    case DType::kFloat32: return visit(float{});
    case DType::kFloat64: return visit(double{});
    default: fail(StatusCode::kUnsupportedType, "the dtype is ", dtype, ", but must be a floating-point type");
  }
}

template <class Visit>
void with_type(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::kBool: return visit(bool{});
    case DType::kUInt8: return visit(Byte{});
    case DType::kInt8: return visit(Int8{});
    case DType::kInt16: return visit(short{});
    case DType::kInt32: return visit(int{});
    case DType::kInt64: return visit(Long{});
    default: return with_float_type(dtype, visit);
  }
}

// For kernels that only move elements.
template <class Visit>
void with_type_of_size(std::size_t bytes, Visit&& visit) {
  switch (bytes) {
    case 1: return visit(Byte{});
    case 2: return visit(short{});
    case 4: return visit(int{});
    default: return visit(Long{});
  }
}

template <class T>
constexpr DType dtype_of() {
  if (std::is_same_v<T, bool>) return DType::kBool;
  if (std::is_same_v<T, Byte>) return DType::kUInt8;
  if (std::is_same_v<T, Int8>) return DType::kInt8;
  if (std::is_same_v<T, short>) return DType::kInt16;
  if (std::is_same_v<T, int>) return DType::kInt32;
  if (std::is_same_v<T, Long>) return DType::kInt64;
  if (std::is_same_v<T, Half>) return DType::kFloat16;
  if (std::is_same_v<T, BFloat16>) return DType::kBFloat16;
  return std::is_same_v<T, float> ? DType::kFloat32 : DType::kFloat64;
}

template <class T>
const T* typed(const void* data) {
  return static_cast<const T*>(data);
}
template <class T>
T* typed(void* data) {
  return static_cast<T*>(data);
}

}  // namespace millpond
