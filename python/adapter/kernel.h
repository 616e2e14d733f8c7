// What the dispatcher calls. A kernel lies over the general path's, which lies over stock's if there is one, and sends
// each call to one of the three. The dispatcher's table cannot safely change during calls, so it is never removed.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>

#include "adapter/request.h"

namespace millpond::adapter {

// One bit for each family that enable() routes.
inline std::atomic<unsigned> enabled_families{0};
// While it is set, the general path serves every call.
inline std::atomic<bool> stands_aside{false};

// One operator on one dispatch key.
struct Slot {
  Route route;
  c10::DispatchKey key = c10::DispatchKey::Undefined;
  unsigned family = 0;  // Its bit, or 0 for an operator of our own.
  std::optional<c10::SafeKernelFunction> stock, general;
  std::optional<c10::RegistrationHandleRAII> registration;
  std::atomic<std::int64_t> served{0}, passed_on{0};
};

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(Slot& slot)
      : slot_(slot),
        is_on_autograd_key_(c10::isIncludedInAlias(slot.key, c10::DispatchKey::Autograd)),
        is_on_device_key_(c10::isBackendDispatchKey(slot.key)) {}

  void operator()(const c10::OperatorHandle& operation, c10::DispatchKeySet keys, c10::Stack* stack) const {
    if (slot_.family != 0 && (enabled_families.load(std::memory_order_relaxed) & slot_.family) == 0) {
      return pass_to_stock(operation, keys, stack);
    }
    const at::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, operation.schema().arguments().size());
    const bool is_plain = !stands_aside.load(std::memory_order_relaxed) && are_plain(keys, arguments);
    Request request(arguments, is_on_autograd_key_);
    switch (is_plain ? serve(request, arguments[0]) : has_names(arguments) ? Outcome::kNeverOurs : Outcome::kUnfit) {
      case Outcome::kUnfit: return slot_.general->callBoxed(operation, keys, stack);
      case Outcome::kNeverOurs:
        if (is_on_device_key_ && !slot_.route.is_selective) slot_.passed_on.fetch_add(1, std::memory_order_relaxed);
        return pass_to_stock(operation, keys, stack);
      case Outcome::kPassesAutocast: return pass_autocast(operation, stack);
      case Outcome::kServed:
        slot_.served.fetch_add(1, std::memory_order_relaxed);
        torch::jit::drop(*stack, arguments.size());
        for (c10::IValue& result : request.results) stack->push_back(std::move(result));
    }
  }

 private:
  enum class Outcome { kServed, kPassesAutocast, kNeverOurs, kUnfit };

  static bool is_ordinary(c10::DispatchKeySet keys) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet kOrdinary({Key::CPU, Key::CUDA, Key::BackendSelect, Key::ADInplaceOrView,
                                             Key::AutogradCPU, Key::AutogradCUDA, Key::AutocastCPU, Key::AutocastCUDA});
    return (keys.raw_repr() & ~kOrdinary.raw_repr()) == 0;
  }

  [[nodiscard]] bool is_plain(const Tensor& tensor) const {
    // The general path asks the core whether it takes a tensor this large, and the asking costs nothing beside it.
    constexpr std::int64_t kLarge = std::int64_t{1} << 31;
    if (!tensor.defined()) return true;
    return is_ordinary(tensor.key_set()) && (slot_.family == 0 || tensor.numel() < kLarge) &&
           (!is_on_autograd_key_ || !tensor._fw_grad(0).defined());
  }

  // Whether the tensors are their memory and no more, and nothing is watching operators.
  [[nodiscard]] bool are_plain(c10::DispatchKeySet keys, at::ArrayRef<c10::IValue> arguments) const {
    if (!is_ordinary(keys)) return false;
    for (const c10::IValue& argument : arguments) {
      if (argument.isTensor() && !is_plain(argument.toTensor())) return false;
      if (!argument.isTensorList()) continue;
      for (const c10::IValue& member : argument.toListRef()) {
        if (!is_plain(member.toTensor())) return false;
      }
    }
    return true;
  }

  // No kernel in Python can be handed a named tensor. Newer releases of torch have none, nor a key for them.
  [[nodiscard]] bool has_names(at::ArrayRef<c10::IValue> arguments) const {
    const auto is_named = [](c10::DispatchKey key) { return c10::toString(key) == std::string_view("Named"); };
    return slot_.family != 0 && std::any_of(arguments.begin(), arguments.end(), [&](const c10::IValue& argument) {
             const c10::DispatchKeySet keys =
                 argument.isTensor() ? argument.toTensor().key_set() : c10::DispatchKeySet();
             return std::any_of(keys.begin(), keys.end(), is_named);
           });
  }

  // The general path warns of a GPU that our kernels cannot use, so it is shown one call.
  static bool is_never_ours(const Tensor& first) {
    if (!dtype_of(first)) return true;
    static std::array<std::atomic<bool>, std::numeric_limits<c10::DeviceIndex>::max() + 1> is_usable{};
    if (!first.is_cuda() || is_usable[first.get_device()].load(std::memory_order_relaxed)) return false;
    Call call(first);
    is_usable[first.get_device()] = host.core->cuda_obstacle(call) == nullptr;
    if (is_usable[first.get_device()]) return false;
    static std::atomic<bool> has_warned{false};
    expect(has_warned.exchange(true));
    return true;
  }

  Outcome serve(Request& request, const c10::IValue& first) const {
    try {
      if (slot_.family != 0 && is_never_ours(first.toTensor())) return Outcome::kNeverOurs;
      const bool is_on_autocast_key = !is_on_autograd_key_ && !is_on_device_key_;
      (is_on_autocast_key ? slot_.route.check : slot_.route.serve)(request);
      return request.is_declined  ? Outcome::kNeverOurs
             : is_on_autocast_key ? Outcome::kPassesAutocast
                                  : Outcome::kServed;
    } catch (const Unfit&) {
      return Outcome::kUnfit;
    }
  }

  void pass_to_stock(const c10::OperatorHandle& operation, c10::DispatchKeySet keys, c10::Stack* stack) const {
    TORCH_CHECK_NOT_IMPLEMENTED(slot_.stock, slot_.route.name, ": PyTorch has no kernel for ", slot_.key);
    slot_.stock->callBoxed(operation, keys, stack);
  }

  // torchvision's autocast copies the map to float32 and rounds the result back. Our kernels do both as they go.
  void pass_autocast(const c10::OperatorHandle& operation, c10::Stack* stack) const {
    const c10::impl::ExcludeDispatchKeyGuard without_autocast(slot_.key);
    c10::IValue& boxes = torch::jit::peek(*stack, 1, operation.schema().arguments().size());
    if (boxes.toTensor().element_size() == 2) boxes = boxes.toTensor().to(at::kFloat);
    operation.callBoxed(stack);
  }

  Slot& slot_;
  bool is_on_autograd_key_, is_on_device_key_;
};

}  // namespace millpond::adapter
