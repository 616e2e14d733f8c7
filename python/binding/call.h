// One call from Python: turns arrays into views, allocates results through their framework, and raises on a refusal.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "operators/operators.h"

namespace millpond::binding {

namespace nb = nanobind;
using operators::Result;

// What a framework lends to its calls.
struct Runtime {
  nb::object empty;  // (like, shape, strides, dtype name) -> a new array on the device of `like`
  nb::object metal;  // () -> a Metal session, or None to run on the arrays' own device
  ParallelFor parallel_for = nullptr;
  // If this is given, every call is a dry run for `dry_device`, wherever its arrays are, and is reported to it.
  nb::object report = nb::none();
  DeviceType dry_device = DeviceType::kCpu;
};

// An array without its data. A call on outlines is a dry run, and returns None.
struct Outline {
  std::vector<std::int64_t> shape, strides;
  std::string dtype;
  DeviceType device = DeviceType::kCpu;

  // Only the shape and the strides hold.
  [[nodiscard]] ConstTensorView layout() const {
    const int rank = std::min(static_cast<int>(shape.size()), kMaxRank);
    return {nullptr, DType::kFloat32, Dims(shape.data(), rank), Dims(strides.data(), rank)};
  }
};

[[noreturn]] void raise_status(StatusCode code, const char* message);

class Call final : public operators::Caller {
 public:
  Call(const Runtime& runtime, std::string operator_name);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // The first array sets the device.
  TensorView view(const char* name, nb::handle array);
  operators::OptionalView view_if_given(const char* name, nb::handle array);
  Dims integers(const char* name, nb::handle sequence) const;

  // Other Python threads may run while the CPU computes.
  template <class Operator, class... Arguments>
  Call& run(Operator operation, const Arguments&... arguments) {
    {
      std::optional<nb::gil_scoped_release> unlocked;
      if (context.device == DeviceType::kCpu && context.dry_run == nullptr) unlocked.emplace();
      operation(*this, arguments...);
    }
    if (!runtime_.report.is_none()) runtime_.report(DryRun(dry_run_));
    return *this;
  }

  [[nodiscard]] nb::object output() const { return is_outlined_ ? nb::none() : nb::object(outputs[0]); }

  nb::list outputs;
  nb::object record = nb::none();
  nb::object plan = nb::none();

  TensorView allocate(Result result, const Dims& shape, const Dims& strides, DType dtype) override;
  [[noreturn]] void refuse(StatusCode code, const char* message) override;

 private:
  [[noreturn]] void reject(PyObject* type, const std::string& message) const;
  void check_rank(const char* name, std::size_t rank) const;
  [[noreturn]] void reject_dtype(const char* name, const std::string& dtype) const;
  TensorView view_outline(const char* name, const Outline& outline);
  void adopt_device(nb::handle array, const void* exchange, int device_type, int device_index);

  const Runtime& runtime_;
  std::string name_;
  nb::handle first_;
  const char* first_name_ = nullptr;
  std::pair<int, int> device_;
  bool is_outlined_ = false;
  DryRun dry_run_;
  std::vector<nb::object> kept_;  // Workspace and DLPack capsules.
  std::vector<std::unique_ptr<char[]>> small_workspaces_;
  nb::object metal_session_;
  MetalQueue metal_queue_;
};

template <class Enum, std::size_t N>
Enum enumerator(const std::array<std::string_view, N>& names, const char* argument, nb::handle text) {
  if (const auto value = operators::named<Enum>(names, nb::cast<std::string_view>(text))) return *value;
  std::string message = std::string(argument) + " is " + nb::repr(text).c_str() + ", but must be one of:";
  for (const std::string_view name : names) message.append(" ").append(name);
  throw nb::value_error(message.c_str());
}

void bind_catalogue(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_pool(nb::module_& module);
void bind_roi(nb::module_& module);
void bind_scatter(nb::module_& module);
void bind_shapes(nb::module_& module);

}  // namespace millpond::binding
