// The one autograd node. Each of our derivatives is another of our operators, so a node is only those calls, waiting
// for their gradient. They go through the dispatcher, which is how higher derivatives, batched gradients and
// subclasses find the general path.
#pragma once

#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <memory>
#include <mutex>

#include "adapter/call.h"

namespace millpond::adapter {

using torch::autograd::variable_list;

// The next input's gradient: `operation(gradient, saved tensors..., arguments...)`. Inputs without a step get none.
struct Step {
  const c10::OperatorHandle* operation = nullptr;  // Null passes the gradient on as it is.
  c10::Stack arguments;
  int shape_at = -1;  // The argument that is an input's shape, which compiled autograd may let vary.
  int inputs = 1;     // More if the operation returns a list.
};

template <class... Values>
c10::Stack stack_of(Values&&... values) {
  c10::Stack stack;
  constexpr int kMostArguments = 12;
  stack.reserve(kMostArguments);
  (stack.emplace_back(std::forward<Values>(values)), ...);
  return stack;
}

class Derivative final : public torch::autograd::Node {
 public:
  // A shared_ptr until torch 2.13, and an intrusive_ptr since.
  using Pointer = decltype(torch::autograd::Edge::function);

  Derivative(const char* name, torch::autograd::edge_list&& inputs) : Node(std::move(inputs)), name_(name) {}

  std::vector<Step> steps;
  std::vector<torch::autograd::SavedVariable> saved;

  [[nodiscard]] std::string name() const override { return name_; }

  variable_list apply(variable_list&& gradients) override {
    const std::lock_guard lock(mutex_);
    return take(steps, gradients[0], unpacked(), wanted());
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (torch::autograd::SavedVariable& tensor : saved) tensor.reset_data();
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& key) const override {
    key.collect(name());
    key.collect(saved, /*is_output=*/true);
    for (const Step& step : steps) {
      key.collect(step.operation != nullptr ? step.operation->operator_name().name : "");
      for (int at = 0; at < static_cast<int>(step.arguments.size()); ++at) {
        if (at != step.shape_at) key.collect(step.arguments[at], /*nested=*/true);
      }
    }
    for (const std::vector<c10::SymInt>& shape : shapes()) key.collect(shape);
  }

  variable_list apply_with_saved(const variable_list& gradients,
                                 torch::dynamo::autograd::SwapSavedVariables& proxies) override {
    namespace compiled = torch::dynamo::autograd;
    std::vector<std::vector<c10::SymInt>> sizes = shapes();
    proxies.before(saved);
    proxies.before(sizes);
    c10::Stack variables = unpacked();
    std::vector<at::TypePtr> types(variables.size(), at::OptionalType::ofTensor());
    for (const std::vector<c10::SymInt>& shape : sizes) variables.emplace_back(shape);
    types.resize(variables.size(), at::ListType::ofSymInts());

    const auto function = [recorded = steps, count = saved.size(), wanted = wanted()](const variable_list& given,
                                                                                      const c10::Stack& values) {
      std::vector<Step> traced = recorded;
      std::size_t next = count;
      for (Step& step : traced) {
        if (step.shape_at >= 0) step.arguments[step.shape_at] = values[next++];
      }
      return take(traced, given[0], at::ArrayRef(values).slice(0, count), wanted);
    };
    const auto& python = compiled::getPyCompilerInterface();
    const std::string bound =
        python->bind_function(proxies.get_py_compiler(), name(), function, types, /*is_custom_function=*/true);
    variable_list results =
        python->call_function(proxies.get_py_compiler(), "apply_functional", bound, gradients, variables,
                              compiled::IValuePacker<std::vector<std::optional<torch::autograd::InputMetadata>>>::pack(
                                  compiled::get_input_metadata(next_edges())));
    proxies.after(saved);
    proxies.after(sizes);
    return results;
  }

 private:
  using Flags = c10::SmallVector<bool, kMaxPyramidLevels + 1>;

  static variable_list take(const std::vector<Step>& steps, const Tensor& gradient, at::ArrayRef<c10::IValue> saved,
                            const Flags& wanted) {
    variable_list results(wanted.size());
    if (!gradient.defined()) return results;
    int next = 0;
    for (const Step& step : steps) {
      const int input = std::exchange(next, next + step.inputs);
      if (std::count(wanted.begin() + input, wanted.begin() + next, true) == 0) continue;
      if (step.operation == nullptr) {
        results[input] = gradient;
        continue;
      }
      c10::Stack stack;
      stack.reserve(1 + saved.size() + step.arguments.size());
      stack.emplace_back(gradient);
      stack.insert(stack.end(), saved.begin(), saved.end());
      stack.insert(stack.end(), step.arguments.begin(), step.arguments.end());
      step.operation->callBoxed(stack);
      if (stack[0].isTensor()) {
        results[input] = std::move(stack[0]).toTensor();
      } else {
        for (int at = 0; at < step.inputs; ++at) results[input + at] = stack[0].toListRef()[at].toTensor();
      }
    }
    return results;
  }

  c10::Stack unpacked() {
    c10::Stack tensors;
    tensors.reserve(saved.size());
    for (const torch::autograd::SavedVariable& variable : saved) {
      Tensor tensor = variable.unpack(getptr());
      tensors.push_back(tensor.defined() ? c10::IValue(std::move(tensor)) : c10::IValue());
    }
    return tensors;
  }

  [[nodiscard]] Flags wanted() const {
    Flags flags;
    for (std::size_t input = 0; input < num_outputs(); ++input) flags.push_back(task_should_compute_output(input));
    return flags;
  }

  [[nodiscard]] std::vector<std::vector<c10::SymInt>> shapes() const {
    std::vector<std::vector<c10::SymInt>> all;
    for (const Step& step : steps) {
      if (step.shape_at >= 0) all.push_back(step.arguments[step.shape_at].toSymIntVector());
    }
    return all;
  }

  const char* name_;
};

// Puts a call into the autograd graph. Make it before an input is changed in place.
class History {
 public:
  template <class... Inputs>
  explicit History(const char* name, const Inputs&... inputs)
      : node_(make<Derivative::Pointer>(name, torch::autograd::collect_next_edges(inputs...))) {}

  void add(Step step) const { derivative().steps.push_back(std::move(step)); }
  void save(const Tensor& tensor) const { derivative().saved.emplace_back(tensor, false); }
  // After `made` or `changed`.
  void save_result(const Tensor& result) const { derivative().saved.emplace_back(result, true, result.is_view()); }

  void made(const Tensor& output) const { torch::autograd::set_history(output, node_); }

  // `announce` comes last, once everything is saved. Newer releases of torch have hooks for it.
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  void changed(const Tensor& self) { attached_ = torch::autograd::rebase_history(self, node_); }
  void announce() const { torch::autograd::fire_node_creation_hooks(attached_ ? attached_ : node_); }
#else
  void changed(const Tensor& self) { torch::autograd::rebase_history(self, node_); }
  void announce() const {}
#endif

 private:
  template <class Pointer, class Made = Derivative>
  static Pointer make(const char* name, torch::autograd::edge_list&& inputs) {
    if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
      // deleteNode takes a long chain apart without recursion.
      return {new Derivative(name, std::move(inputs)), [](typename Pointer::element_type* node) { deleteNode(node); }};
    } else {
      return c10::make_intrusive<Made>(name, std::move(inputs));
    }
  }

  [[nodiscard]] Derivative& derivative() const { return static_cast<Derivative&>(*node_); }

  Derivative::Pointer node_;
  Derivative::Pointer attached_;  // After an update of a view, the node that wraps ours.
};

// For an operator of one input and at most one saved tensor.
inline void record(const char* name, const Tensor& input, const Tensor& output, const Tensor& saved, Step step) {
  const History history(name, input);
  history.add(std::move(step));
  history.made(output);
  if (saved.defined()) history.save(saved);
  history.announce();
}

}  // namespace millpond::adapter
