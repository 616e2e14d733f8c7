// One call of the core: turns tensors into views, and lends it PyTorch's allocator, stream and threads.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>

#include <atomic>
#include <optional>

#include "operators/operators.h"

namespace millpond::adapter {

using at::Tensor;
using operators::OptionalView;
using operators::Result;

// What Python hands over once, before any kernel is registered.
struct Host {
  const operators::Table* core = nullptr;
  std::atomic<ParallelFor> parallel_for{nullptr};
  std::int32_t (*current_cuda_stream)(std::int32_t device, void** stream) = nullptr;
};
inline Host host;

// Thrown, before anything is written, at a call that is malformed or rare. The general path then serves it, or words
// the refusal, so that each rule is stated in one place.
struct Unfit {};

inline void expect(bool fits) {
  if (!fits) throw Unfit{};
}

// In the order of DType.
inline constexpr std::array kScalarTypes = {at::kBool, at::kByte, at::kChar,     at::kShort, at::kInt,
                                            at::kLong, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};

inline std::optional<DType> dtype_of(const Tensor& tensor) {
  const auto* found = std::find(kScalarTypes.begin(), kScalarTypes.end(), tensor.scalar_type());
  return found == kScalarTypes.end() ? std::nullopt : std::optional(static_cast<DType>(found - kScalarTypes.begin()));
}

inline Dims dims_of(at::IntArrayRef values) {
  expect(values.size() <= kMaxRank);
  return {values.data(), static_cast<int>(values.size())};
}

inline at::IntArrayRef array_of(const Dims& dims) { return {dims.begin(), dims.end()}; }

// One of those that Python defines in torch.ops.millpond.
inline c10::OperatorHandle own_operator(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("millpond::" + name).c_str(), "");
}

class Call final : public operators::Caller {
 public:
  explicit Call(const Tensor& first) : device_(first.device()) {
    context.parallel_for = host.parallel_for.load(std::memory_order_relaxed);
    if (!device_.is_cuda()) return;
    context.device = DeviceType::kCuda;
    context.device_index = device_.index();
    TORCH_CHECK(host.current_cuda_stream(device_.index(), &context.stream) == 0, "millpond: ", device_,
                " has no stream");
  }

  [[nodiscard]] ConstTensorView view(const Tensor& tensor) const {
    const std::optional<DType> dtype = dtype_of(tensor);
    expect(dtype && tensor.device() == device_);
    return {tensor.const_data_ptr(), *dtype, dims_of(tensor.sizes()), dims_of(tensor.strides())};
  }

  [[nodiscard]] OptionalView view_if_defined(const Tensor& tensor) const {
    return tensor.defined() ? OptionalView(view(tensor)) : std::nullopt;
  }

  [[nodiscard]] TensorView writable_view(const Tensor& tensor) const {
    const ConstTensorView read = view(tensor);
    return {tensor.mutable_data_ptr(), read.dtype, read.shape, read.strides};
  }

  [[nodiscard]] const Tensor& output() const { return outputs.front(); }

  c10::SmallVector<Tensor, 1> outputs;
  Tensor record, plan;

  TensorView allocate(Result result, const Dims& shape, const Dims& strides, DType dtype) override {
    Tensor& fresh = result == Result::kOutput   ? outputs.emplace_back()
                    : result == Result::kRecord ? record
                    : result == Result::kPlan   ? plan
                                                : workspaces_.emplace_back();
    fresh = at::empty_strided(array_of(shape), array_of(strides),
                              at::TensorOptions(kScalarTypes[static_cast<int>(dtype)]).device(device_));
    return {fresh.mutable_data_ptr(), dtype, shape, strides};
  }

  [[noreturn]] void refuse(StatusCode code, const char* message) override {
    if (code == StatusCode::kIndexOutOfRange) {
      // Its exception is both an IndexError and a RuntimeError, which only Python can raise.
      c10::Stack stack{message};
      own_operator("raise_index_error").callBoxed(stack);
    }
    TORCH_CHECK_NOT_IMPLEMENTED(code != StatusCode::kUnsupportedType, message);
    TORCH_CHECK(false, message);
  }

 private:
  c10::Device device_;
  c10::SmallVector<Tensor, 2> workspaces_;
};

}  // namespace millpond::adapter
