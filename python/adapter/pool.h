// Pooling: our own operators, and those of aten.
#pragma once

#include "adapter/derivative.h"
#include "adapter/request.h"

namespace millpond::adapter::pool {

using operators::InputForm;
using operators::Pooling;
using operators::Positions;

inline PoolWindows read_windows(Request& request) {
  return {operators::saturated(request.integer()),
          request.one_of<WindowRule>(operators::kRuleNames),
          request.integers(),
          request.integers(),
          request.integers(),
          request.integers(),
          request.integers(),
          request.flag()};
}

inline AverageDivisor read_divisor(Request& request) {
  return {request.flag(), request.any().toOptional<std::int64_t>()};
}

inline InputForm read_form(Request& request) { return {request.integers(), request.flag()}; }

inline c10::Stack then_windows(c10::Stack stack, const PoolWindows& windows) {
  // Lists in a schema are never written, so all nodes share the empty one.
  static const auto& kEmpty = *new c10::IValue(at::IntArrayRef());
  stack.emplace_back(windows.rank);
  stack.emplace_back(operators::kRuleNames[static_cast<int>(windows.rule)].data());
  for (const Dims* list :
       {&windows.kernel_size, &windows.stride, &windows.padding, &windows.dilation, &windows.output_size})
    stack.push_back(list->size() > 0 ? c10::IValue(array_of(*list)) : kEmpty);
  stack.emplace_back(windows.ceil_mode);
  return stack;
}

inline InputForm form_of(Pooling pooling, const Tensor& input, const PoolWindows& windows) {
  const ConstTensorView layout(nullptr, {}, dims_of(input.sizes()), dims_of(input.strides()));
  return {layout.shape, host.core->pool_gradient_is_channels_last(pooling, layout, windows)};
}

inline Step to_winners(const InputForm& input, const PoolWindows& windows) {
  static const auto operation = own_operator("max_pool_backward");
  return {&operation, then_windows(stack_of(array_of(input.shape), input.channels_last), windows), 0};
}

struct Maxima {
  Tensor values, positions;
};

inline Maxima largest(const Request& request, const Tensor& input, const Tensor& samples, Positions positions,
                      const PoolWindows& windows) {
  Call call(input);
  host.core->max_pool(call, call.view(input), call.view_if_defined(samples), positions, windows);
  if (request.trains(input)) {
    record("MillpondMaxPoolBackward", input, call.output(), call.record,
           to_winners(form_of(Pooling::kMax, input, windows), windows));
  }
  return {call.output(), call.record};
}

inline Tensor send_to_winners(const Request& request, const Tensor& grad, const Tensor& positions,
                              const InputForm& input, const PoolWindows& windows) {
  Call call(grad);
  host.core->max_pool_backward(call, call.view(grad), call.view(positions), input, windows);
  if (request.trains(grad)) {
    static const auto operation = own_operator("max_pool_select");
    record("MillpondMaxPoolBackwardBackward", grad, call.output(), positions,
           {&operation, then_windows(stack_of(), windows)});
  }
  return call.output();
}

inline Tensor mean(const Request& request, const Tensor& input, const AverageDivisor& divisor,
                   const PoolWindows& windows) {
  Call call(input);
  host.core->avg_pool(call, call.view(input), divisor, windows);
  if (request.trains(input)) {
    static const auto operation = own_operator("avg_pool_backward");
    const InputForm form = form_of(Pooling::kAverage, input, windows);
    c10::Stack leading =
        stack_of(divisor.count_include_pad, divisor.divisor_override, array_of(form.shape), form.channels_last);
    record("MillpondAvgPoolBackward", input, call.output(), {},
           {&operation, then_windows(std::move(leading), windows), 2});
  }
  return call.output();
}

inline Tensor share_out(const Request& request, const Tensor& grad, const AverageDivisor& divisor,
                        const InputForm& input, const PoolWindows& windows) {
  Call call(grad);
  host.core->avg_pool_backward(call, call.view(grad), divisor, input, windows);
  if (request.trains(grad)) {
    static const auto operation = own_operator("avg_pool");
    record("MillpondAvgPoolBackwardBackward", grad, call.output(), {},
           {&operation, then_windows(stack_of(divisor.count_include_pad, divisor.divisor_override), windows)});
  }
  return call.output();
}

inline Tensor unpool(const Request& request, const Tensor& input, const Tensor& indices, const Dims& size,
                     bool backward) {
  expect(!backward || !request.trains(input));
  Call call(input);
  host.core->max_unpool(call, call.view(input), call.view(indices), size, backward);
  if (request.trains(input)) {
    static const auto operation = own_operator("max_unpool");
    record("MillpondMaxUnpoolBackward", input, call.output(), indices,
           {&operation, stack_of(input.sizes().slice(input.dim() - size.size()), true), 0});
  }
  return call.output();
}

namespace own {

inline void max_pool(Request& request) {
  const Tensor& input = request.tensor();
  const Tensor samples = request.tensor_if_given();
  const auto positions = request.one_of<Positions>(operators::kPositionsNames);
  expect(positions != Positions::kNone || !request.trains(input));
  const Maxima maxima = largest(request, input, samples, positions, read_windows(request));
  request.reply(maxima.values, or_absent(maxima.positions, input));
}

inline void max_pool_backward(Request& request) {
  const Tensor& grad = request.tensor();
  const Tensor& positions = request.tensor();
  const InputForm input = read_form(request);
  request.reply(send_to_winners(request, grad, positions, input, read_windows(request)));
}

inline void max_pool_select(Request& request) {
  const Tensor& input = request.tensor();
  const Tensor& positions = request.tensor();
  const PoolWindows windows = read_windows(request);
  Call call(input);
  host.core->max_pool_select(call, call.view(input), call.view(positions), windows);
  if (request.trains(input)) {
    record("MillpondMaxPoolSelectBackward", input, call.output(), positions,
           to_winners({dims_of(input.sizes())}, windows));
  }
  request.reply(call.output());
}

inline void avg_pool(Request& request) {
  const Tensor& input = request.tensor();
  const AverageDivisor divisor = read_divisor(request);
  request.reply(mean(request, input, divisor, read_windows(request)));
}

inline void avg_pool_backward(Request& request) {
  const Tensor& grad = request.tensor();
  const AverageDivisor divisor = read_divisor(request);
  const InputForm input = read_form(request);
  request.reply(share_out(request, grad, divisor, input, read_windows(request)));
}

inline void lp_pool(Request& request) {
  const Tensor& input = request.tensor();
  const double norm = request.real();
  const PoolWindows windows = read_windows(request);
  Call call(input);
  host.core->lp_pool(call, call.view(input), norm, windows);
  if (request.trains(input)) {
    static const auto operation = own_operator("lp_pool_backward");
    record("MillpondLpPoolBackward", input, call.output(), input, {&operation, then_windows(stack_of(norm), windows)});
  }
  request.reply(call.output());
}

inline void lp_pool_backward(Request& request) {
  const Tensor& grad = request.tensor();
  const Tensor& input = request.tensor();
  const double norm = request.real();
  expect(!request.trains(grad) && !request.trains(input));
  Call call(grad);
  host.core->lp_pool_backward(call, call.view(grad), call.view(input), norm, read_windows(request));
  request.reply(call.output());
}

inline void max_unpool(Request& request) {
  const Tensor& input = request.tensor();
  const Tensor& indices = request.tensor();
  const Dims size = request.integers();
  request.reply(unpool(request, input, indices, size, request.flag()));
}

}  // namespace own

// Each is for the operator of its name with kRank pooled axes.
template <int kRank>
struct Aten {
  static PoolWindows read_max_windows(Request& request) {
    return {kRank, WindowRule::kSliding, request.integers(), request.integers(), request.integers(), request.integers(),
            {},    request.flag()};
  }

  static PoolWindows read_avg_windows(Request& request) {
    return {kRank, WindowRule::kSliding, request.integers(), request.integers(), request.integers(), {},
            {},    request.flag()};
  }

  static PoolWindows read_fractional_windows(Request& request) {
    return {kRank, WindowRule::kFractional, request.integers(), {}, {}, {}, request.integers()};
  }

  static PoolWindows adaptive(const Dims& output_size) {
    return {kRank, WindowRule::kAdaptive, {}, {}, {}, {}, output_size};
  }

  static PoolWindows adaptive_for(const Tensor& grad) {
    expect(grad.dim() > kRank);
    return adaptive(dims_of(grad.sizes().slice(grad.dim() - kRank)));
  }

  static void reply_with_indices(Request& request, const Tensor& input, const Tensor& samples,
                                 const PoolWindows& windows) {
    const Maxima maxima = largest(request, input, samples, Positions::kIndices, windows);
    request.reply(maxima.values, maxima.positions);
  }

  static void reply_with_max_gradient(Request& request, const Tensor& grad, const Tensor& input,
                                      const PoolWindows& windows) {
    request.reply(send_to_winners(request, grad, request.tensor(), form_of(Pooling::kMax, input, windows), windows));
  }

  static void max_pool(Request& request) {
    const Tensor& input = request.tensor();
    const Positions positions = request.trains(input) ? Positions::kWinners : Positions::kNone;
    request.reply(largest(request, input, {}, positions, read_max_windows(request)).values);
  }

  static void max_pool_with_indices(Request& request) {
    const Tensor& input = request.tensor();
    reply_with_indices(request, input, {}, read_max_windows(request));
  }

  static void max_pool_with_indices_backward(Request& request) {
    const Tensor& grad = request.tensor();
    const Tensor& input = request.tensor();
    reply_with_max_gradient(request, grad, input, read_max_windows(request));
  }

  static void adaptive_max_pool(Request& request) {
    const Tensor& input = request.tensor();
    reply_with_indices(request, input, {}, adaptive(request.integers()));
  }

  static void adaptive_max_pool_backward(Request& request) {
    const Tensor& grad = request.tensor();
    reply_with_max_gradient(request, grad, request.tensor(), adaptive_for(grad));
  }

  static void fractional_max_pool(Request& request) {
    const Tensor& input = request.tensor();
    const PoolWindows windows = read_fractional_windows(request);
    reply_with_indices(request, input, request.tensor(), windows);
  }

  static void fractional_max_pool_backward(Request& request) {
    const Tensor& grad = request.tensor();
    const Tensor& input = request.tensor();
    reply_with_max_gradient(request, grad, input, read_fractional_windows(request));
  }

  static void max_unpool(Request& request) {
    const Tensor& input = request.tensor();
    const Tensor& indices = request.tensor();
    const Dims size = request.integers();
    if (kRank == 3) request.skip(2);  // The stride and the padding, which decide nothing.
    request.reply(unpool(request, input, indices, size, false));
  }

  static void avg_pool(Request& request) {
    const Tensor& input = request.tensor();
    const PoolWindows windows = read_avg_windows(request);
    request.reply(
        mean(request, input, kRank == 1 ? AverageDivisor{request.flag(), {}} : read_divisor(request), windows));
  }

  static void avg_pool_backward(Request& request) {
    const Tensor& grad = request.tensor();
    const Tensor& input = request.tensor();
    const PoolWindows windows = read_avg_windows(request);
    request.reply(share_out(request, grad, read_divisor(request), form_of(Pooling::kAverage, input, windows), windows));
  }

  static void adaptive_avg_pool(Request& request) {
    const Tensor& input = request.tensor();
    expect(input.numel() > 0 && (input.dim() == kRank + 1 || input.dim() == kRank + 2));
    request.reply(mean(request, input, {}, adaptive(request.integers())));
  }

  static void adaptive_avg_pool_backward(Request& request) {
    const Tensor& grad = request.tensor();
    const PoolWindows windows = adaptive_for(grad);
    request.reply(share_out(request, grad, {}, form_of(Pooling::kAverage, request.tensor(), windows), windows));
  }

  // `name` has "#" for "2d" and the like.
  template <Serve kServe>
  static void add(std::vector<Route>& routes, std::string name, const char* out_overload = nullptr) {
    name = "aten::" + name.replace(name.find('#'), 1, std::to_string(kRank) + "d");
    routes.push_back({name, kServe});
    if (out_overload != nullptr) routes.push_back({name + "." + out_overload, writing_to_outs<kServe>});
  }

  // Also names some overloads that aten lacks, which no one asks for.
  static void add_routes(std::vector<Route>& routes) {
    add<max_pool>(routes, "max_pool#");
    add<max_pool_with_indices>(routes, "max_pool#_with_indices", "out");
    add<adaptive_max_pool>(routes, "adaptive_max_pool#", "out");
    add<avg_pool>(routes, "avg_pool#", "out");
    add<adaptive_avg_pool>(routes, "adaptive_avg_pool#", "out");
    if constexpr (kRank > 1) {
      add<max_pool_with_indices_backward>(routes, "max_pool#_with_indices_backward", "grad_input");
      add<adaptive_max_pool_backward>(routes, "adaptive_max_pool#_backward", "grad_input");
      add<fractional_max_pool>(routes, "fractional_max_pool#", "output");
      add<fractional_max_pool_backward>(routes, "fractional_max_pool#_backward", "grad_input");
      add<max_unpool>(routes, "max_unpool#", "out");
      add<avg_pool_backward>(routes, "avg_pool#_backward", "grad_input");
      add<adaptive_avg_pool>(routes, "_adaptive_avg_pool#");
      add<adaptive_avg_pool_backward>(routes, "_adaptive_avg_pool#_backward");
      add<adaptive_avg_pool_backward>(routes, "adaptive_avg_pool#_backward", "grad_input");
    }
  }
};

inline void add_routes(std::vector<Route>& routes) {
  routes.insert(routes.end(), {{"millpond::max_pool", own::max_pool},
                               {"millpond::max_pool_backward", own::max_pool_backward},
                               {"millpond::max_pool_select", own::max_pool_select},
                               {"millpond::avg_pool", own::avg_pool},
                               {"millpond::avg_pool_backward", own::avg_pool_backward},
                               {"millpond::lp_pool", own::lp_pool},
                               {"millpond::lp_pool_backward", own::lp_pool_backward},
                               {"millpond::max_unpool", own::max_unpool}});
  Aten<1>::add_routes(routes);
  Aten<2>::add_routes(routes);
  Aten<3>::add_routes(routes);
}

}  // namespace millpond::adapter::pool
