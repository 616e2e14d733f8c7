#include "call.h"

#include "core/dry_run.h"

#include <dlpack.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <memory>

namespace millpond::binding {
namespace {

[[noreturn]] void raise(PyObject* type, const std::string& message) {
  PyErr_SetString(type, message.c_str());
  throw nb::python_error();
}

// The table by which a framework hands over tensors without calling Python, if it has one.
const DLPackExchangeAPI* exchange_of(nb::handle array) {
  static const nb::handle name = nb::str("__dlpack_c_exchange_api__").release();
  const nb::object capsule = nb::getattr(array.type(), name, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* table = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  const bool usable = table->header.version.major == 1 && table->dltensor_from_py_object_no_sync != nullptr;
  return usable ? table : nullptr;
}

// By DLPack's rule, a library from before version 1 answers the keyword with a TypeError.
nb::object capsule_of(nb::handle array) {
  try {
    return array.attr("__dlpack__")(nb::arg("max_version") = nb::make_tuple(1, 0));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return array.attr("__dlpack__")();
}

// Pinned memory is still the CPU's, and managed memory is a GPU's.
int device_type_of(const DLTensor& tensor) {
  const DLDeviceType type = tensor.device.device_type;
  return type == kDLCUDAHost ? kDLCPU : type == kDLCUDAManaged ? kDLCUDA : type;
}

const DLTensor& tensor_in(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    return static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->dl_tensor;
  }
  void* versioned = PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned");
  if (versioned == nullptr) throw nb::python_error();
  return static_cast<DLManagedTensorVersioned*>(versioned)->dl_tensor;
}

std::optional<DType> dtype_from(DLDataType type) {
  struct Known {
    int code, bits;
    DType dtype;
  };
  constexpr Known kKnown[] = {{kDLFloat, 32, DType::kFloat32}, {kDLBfloat, 16, DType::kBFloat16},
                              {kDLFloat, 16, DType::kFloat16}, {kDLFloat, 64, DType::kFloat64},
                              {kDLInt, 64, DType::kInt64},     {kDLInt, 32, DType::kInt32},
                              {kDLInt, 16, DType::kInt16},     {kDLInt, 8, DType::kInt8},
                              {kDLUInt, 8, DType::kUInt8},     {kDLBool, 8, DType::kBool}};
  for (const Known& known : kKnown) {
    if (type.code == known.code && type.bits == known.bits && type.lanes == 1) return known.dtype;
  }
  return std::nullopt;
}

std::string attribute_text(nb::handle array, const char* name) {
  return nb::str(nb::getattr(array, name, nb::none())).c_str();
}

nb::tuple as_tuple(const Dims& dims) {
  auto values = nb::steal<nb::tuple>(PyTuple_New(dims.size()));
  if (!values.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < dims.size(); ++axis)
    PyTuple_SetItem(values.ptr(), axis, nb::int_(dims[axis]).release().ptr());
  return values;
}

void* as_pointer(nb::handle address) {
  return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(address));  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

void raise_status(StatusCode code, const char* message) {
  if (code == StatusCode::kIndexOutOfRange) {
    raise(nb::object(nb::module_::import_("millpond._errors").attr("IndexOutOfRange")).ptr(), message);
  }
  raise(code == StatusCode::kUnsupportedType ? PyExc_NotImplementedError : PyExc_RuntimeError, message);
}

Call::Call(const Runtime& runtime, std::string operator_name) : runtime_(runtime), name_(std::move(operator_name)) {
  context.parallel_for = runtime.parallel_for;
}

void Call::refuse(StatusCode code, const char* message) {
  const nb::gil_scoped_acquire lock;
  raise_status(code, message);
}

void Call::reject(PyObject* type, const std::string& message) const { raise(type, name_ + ": " + message); }

void Call::check_rank(const char* name, std::size_t rank) const {
  if (rank <= kMaxRank) return;
  reject(PyExc_RuntimeError, std::string(name) + " has " + std::to_string(rank) + " axes, but may have at most " +
                                 std::to_string(kMaxRank));
}

void Call::reject_dtype(const char* name, const std::string& dtype) const {
  const std::string_view argument = name;
  const char* wanted = argument == "index"     ? "int32 or int64"
                       : argument == "indices" ? "int64"
                                               : "bool, uint8, a signed integer or a 16- to 64-bit float";
  reject(PyExc_NotImplementedError, std::string(name) + " has dtype " + dtype + ", but must be " + wanted);
}

TensorView Call::view_outline(const char* name, const Outline& outline) {
  if (!std::exchange(is_outlined_, true)) context.device = outline.device;
  context.dry_run = &dry_run_;
  check_rank(name, outline.shape.size());
  const ConstTensorView layout = outline.layout();
  for (int number = 0; number <= static_cast<int>(DType::kFloat64); ++number) {
    const auto dtype = static_cast<DType>(number);
    if (outline.dtype == name_of(dtype)) return {unallocated(), dtype, layout.shape, layout.strides};
  }
  reject_dtype(name, outline.dtype);
}

void Call::adopt_device(nb::handle array, const void* exchange, int device_type, int device_index) {
  first_ = array;
  device_ = {device_type, device_index};
  if (!runtime_.metal.is_none()) {
    metal_session_ = runtime_.metal();
    metal_queue_.faults = as_pointer(nb::object(metal_session_.attr("faults")));
    metal_queue_.submit = [this](const MetalLaunch& launch) {
      nb::list addresses;
      for (const void* buffer : launch.buffers) addresses.append(reinterpret_cast<std::uintptr_t>(buffer));
      metal_session_.attr("submit")(name_, launch.kernel, addresses, launch.params, launch.threads, launch.group_size);
    };
    context.device = DeviceType::kMetal;
    context.metal = &metal_queue_;
  } else if (!runtime_.report.is_none()) {
    context.device = runtime_.dry_device;
    context.dry_run = &dry_run_;
  } else if (device_type == kDLCUDA) {
    context.device = DeviceType::kCuda;
    context.device_index = device_index;
    // Without a table, __dlpack__ has ordered the array's work before the default stream.
    const auto* table = static_cast<const DLPackExchangeAPI*>(exchange);
    if (table != nullptr && table->current_work_stream(kDLCUDA, device_index, &context.stream) != 0) {
      throw nb::python_error();
    }
  } else if (device_type != kDLCPU) {
    reject(PyExc_NotImplementedError, std::string(first_name_) + " is on " + attribute_text(array, "device") +
                                          ", but must be on cpu, cuda or mps");
  }
}

TensorView Call::view(const char* name, nb::handle array) {
  if (nb::isinstance<Outline>(array)) return view_outline(name, nb::cast<const Outline&>(array));
  DLTensor tensor;
  const DLPackExchangeAPI* exchange = exchange_of(array);
  if (exchange != nullptr) {
    if (exchange->dltensor_from_py_object_no_sync(array.ptr(), &tensor) != 0) throw nb::python_error();
  } else if (nb::hasattr(array, "__dlpack__")) {
    tensor = tensor_in(kept_.emplace_back(capsule_of(array)));
  } else {
    reject(PyExc_TypeError, std::string(name) + " is a " + nb::inst_name(array).c_str() + ", but must be a tensor");
  }

  const int device_type = device_type_of(tensor);
  const int device_index = device_type == kDLCPU ? 0 : tensor.device.device_id;
  if (first_name_ == nullptr) {
    first_name_ = name;
    adopt_device(array, exchange, device_type, device_index);
  } else if (device_ != std::pair(device_type, device_index)) {
    reject(PyExc_RuntimeError, std::string(name) + " is on " + attribute_text(array, "device") + " and " + first_name_ +
                                   " is on " + attribute_text(first_, "device") +
                                   ", but all tensors must be on the same device");
  }
  const std::optional<DType> dtype = dtype_from(tensor.dtype);
  if (!dtype) reject_dtype(name, attribute_text(array, "dtype"));
  check_rank(name, tensor.ndim);
  const Dims shape(tensor.shape, tensor.ndim);
  void* data = metal_session_.is_valid() ? as_pointer(metal_session_.attr("address_of")(array))
                                         : static_cast<char*>(tensor.data) + tensor.byte_offset;
  return {data, *dtype, shape,
          tensor.strides != nullptr ? Dims(tensor.strides, tensor.ndim) : contiguous_strides(shape)};
}

operators::OptionalView Call::view_if_given(const char* name, nb::handle array) {
  if (array.is_none()) return std::nullopt;
  return view(name, array);
}

Dims Call::integers(const char* name, nb::handle sequence) const {
  Dims values;
  for (const nb::handle item : sequence) {
    const nb::object integer = nb::steal(PyNumber_Index(item.ptr()));
    std::int64_t value = 0;
    if (!integer.is_valid() || !nb::try_cast(integer, value) || values.size() == kMaxRank) {
      PyErr_Clear();
      reject(integer.is_valid() ? PyExc_RuntimeError : PyExc_TypeError,
             std::string(name) + " is " + nb::repr(sequence).c_str() + ", but must be a few 64-bit integers");
    }
    values.push_back(value);
  }
  return values;
}

TensorView Call::allocate(Result result, const Dims& shape, const Dims& strides, DType dtype) {
  if (is_outlined_) return {unallocated(), dtype, shape, strides};
  // The framework's allocator is a call into Python, which a small problem would feel.
  constexpr std::int64_t kSmall = 64 << 10;
  if (result == Result::kWorkspace && context.device == DeviceType::kCpu && shape[0] <= kSmall) {
    return {small_workspaces_.emplace_back(new char[shape[0]]).get(), dtype, shape, strides};
  }
  const nb::gil_scoped_acquire lock;
  const nb::object array = runtime_.empty(first_, as_tuple(shape), as_tuple(strides), name_of(dtype));
  switch (result) {
    case Result::kOutput: outputs.append(array); break;
    case Result::kRecord: record = array; break;
    case Result::kPlan: plan = array; break;
    case Result::kWorkspace: kept_.push_back(array); break;
  }
  return view("the result", array);
}

}  // namespace millpond::binding
