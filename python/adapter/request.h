// A dispatched call, as the function that serves it sees it.
#pragma once

#include <ATen/core/grad_mode.h>

#include "adapter/call.h"

namespace millpond::adapter {

// Each reader takes the next of the operator's arguments, so no expression may hold two unless braces order them.
class Request {
 public:
  Request(at::ArrayRef<c10::IValue> arguments, bool is_on_autograd_key)
      : is_on_autograd_key(is_on_autograd_key), next_(arguments.begin()) {}

  const c10::IValue& any() { return *next_++; }
  void skip(int count) { next_ += count; }

  const Tensor& tensor() { return any().toTensor(); }
  Tensor tensor_if_given() { return any().toOptional<Tensor>().value_or(Tensor()); }
  std::int64_t integer() { return any().toInt(); }
  double real() { return any().toDouble(); }
  bool flag() { return any().toBool(); }
  const std::string& text() { return any().toStringRef(); }

  Dims integers() {
    const at::ArrayRef<c10::IValue> list = any().toListRef();
    expect(list.size() <= kMaxRank);
    Dims values;
    for (const c10::IValue& value : list) values.push_back(value.toInt());
    return values;
  }

  template <class Enum, std::size_t N>
  Enum one_of(const std::array<std::string_view, N>& names) {
    const std::optional<Enum> value = operators::named<Enum>(names, text());
    expect(value.has_value());
    return *value;
  }

  // Whether the result must join the autograd graph for this input's sake.
  [[nodiscard]] bool trains(const Tensor& input) const {
    return is_on_autograd_key && input.defined() && input.requires_grad() && at::GradMode::is_enabled();
  }

  template <class... Values>
  void reply(Values&&... values) {
    (results.emplace_back(std::forward<Values>(values)), ...);
  }

  // Hands the call to stock, at less cost than Unfit.
  void decline() { is_declined = true; }

  const bool is_on_autograd_key;
  bool is_declined = false;
  c10::SmallVector<c10::IValue, 2> results;

 private:
  const c10::IValue* next_;
};

using Serve = void (*)(Request&);

struct Route {
  std::string name;  // With its namespace and overload.
  Serve serve = nullptr;
  Serve check = nullptr;      // On the autocast key: only throws Unfit if `serve` would.
  bool is_selective = false;  // Most of its calls are stock's, and are not counted.
};

// Stands for a second result that was not asked for.
inline Tensor or_absent(const Tensor& second, const Tensor& first) {
  return second.defined() ? second : at::empty_strided({0}, {1}, first.options().dtype(at::kChar));
}

// The overload of `kServe` whose results go to its last arguments.
template <Serve kServe>
void writing_to_outs(Request& request) {
  kServe(request);
  c10::SmallVector<Tensor, 2> outs;
  for (const c10::IValue& result : request.results) {
    const Tensor& out = outs.emplace_back(request.tensor());
    expect(out.dtype() == result.toTensor().dtype() && out.device() == result.toTensor().device());
  }
  for (std::size_t number = 0; number < outs.size(); ++number) {
    const Tensor result = request.results[number].toTensor();
    if (outs[number].sizes() != result.sizes()) outs[number].resize_as_(result, at::MemoryFormat::Preserve);
    request.results[number] = outs[number].copy_(result);
  }
}

}  // namespace millpond::adapter
