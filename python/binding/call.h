// One call from Python: turns arrays into views, allocates results through their framework, and raises on a Status.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/choice.h"
#include "millpond/context.h"
#include "millpond/tensor.h"

namespace millpond::binding {

namespace nb = nanobind;

// What a framework lends to its calls.
struct Runtime {
  nb::object empty;  // (like, shape, strides, dtype name) -> a new array on the device of `like`
  nb::object metal;  // () -> a Metal session, or None to run on the arrays' own device
  ParallelFor parallel_for = nullptr;
  bool poses_as_cuda = false;  // Only while calls choose their kernels and run nothing.
};

struct Allocated {
  nb::object array = nb::none();
  std::optional<TensorView> view;
};

void raise_unless_ok(const Status& status);

class Call {
 public:
  Call(const Runtime& runtime, std::string operator_name);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // The first array sets the device.
  TensorView view(const char* name, nb::handle array);
  std::optional<ConstTensorView> view_if_given(const char* name, nb::handle array);
  Dims integers(const char* name, nb::handle sequence) const;

  Allocated allocate(const Dims& shape, DType dtype, bool channels_last = false);

  // Checks a call with a stand-in for its result, if that is large, so that a refusal does not have to allocate it.
  template <class Operator>
  void rehearse(const Dims& shape, DType dtype, Operator&& operation) const {
    if (const std::optional<TensorView> result = stand_in_if_large(shape, dtype)) {
      const Stage stage = std::exchange(last_stage(), Stage::kCheck);
      const Status status = operation(context_, *result);
      last_stage() = stage;
      raise_unless_ok(status);
    }
  }

  [[nodiscard]] const Context& context() const { return context_; }

  // Other Python threads may run while the CPU computes.
  template <class Operator>
  void run(Operator&& operation) const {
    std::optional<nb::gil_scoped_release> unlocked;
    if (context_.device == DeviceType::kCpu) unlocked.emplace();
    const Status status = operation(context_);
    unlocked.reset();
    raise_unless_ok(status);
  }

  [[noreturn]] void refuse(PyObject* type, const std::string& message) const;

 private:
  static std::optional<TensorView> stand_in_if_large(const Dims& shape, DType dtype);
  void adopt_device(nb::handle array, const void* exchange, int device_type, int device_index);

  const Runtime& runtime_;
  std::string name_;
  Context context_;
  nb::handle first_;
  const char* first_name_ = nullptr;
  std::pair<int, int> device_;
  std::vector<nb::object> kept_;  // Workspace and DLPack capsules.
  std::vector<std::unique_ptr<char[]>> small_workspaces_;
  nb::object metal_session_;
  MetalQueue metal_queue_;
};

void bind_pool(nb::module_& module);
void bind_roi(nb::module_& module);
void bind_scatter(nb::module_& module);

}  // namespace millpond::binding
