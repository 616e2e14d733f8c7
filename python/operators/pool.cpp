#include <string>

#include "operators/frame.h"
#include "pool/problem.h"

namespace millpond::operators {
namespace {

enum Pass { kForward, kBackward, kSelect };

const char* name_for(Pooling pooling, const PoolWindows& windows, Pass pass) {
  constexpr std::array kPrefixes = {"", "adaptive_", "fractional_"};
  constexpr std::array kSuffixes = {"d", "d_backward", "d_select"};
  constexpr int kRanks = 3;
  static const auto& names = *[&] {
    auto* all = new std::vector<std::string>;  // Never destroyed, as threads may outlive main.
    for (const std::string prefix : kPrefixes)
      for (const std::string_view kind : kPoolingNames)
        for (const char* suffix : kSuffixes)
          for (int rank = 1; rank <= kRanks; ++rank)
            all->push_back(std::string(prefix).append(kind).append("_pool" + std::to_string(rank)).append(suffix));
    return all;
  }();
  if (windows.rank < 1 || windows.rank > kRanks) return "pooling";
  const int prefix = windows.rule == WindowRule::kAdaptive ? 1 : windows.rule == WindowRule::kFractional ? 2 : 0;
  const std::size_t kind = prefix * kPoolingNames.size() + static_cast<int>(pooling);
  return names[(kind * kSuffixes.size() + pass) * kRanks + windows.rank - 1].c_str();
}

bool slides(const PoolWindows& windows) { return windows.rule < WindowRule::kAdaptive; }

Dims with_batch(std::int64_t batch, const Dims& values) {
  Dims all{batch};
  for (const std::int64_t value : values) all.push_back(value);
  return all;
}

// Of a tensor with `rank` pooled axes, and a batch or none.
Dims strides_for(const Dims& shape, int rank, bool channels_last) {
  if (!channels_last) return contiguous_strides(shape);
  if (shape.size() != rank + 1) return channels_last_strides(shape);
  return {channels_last_strides(with_batch(1, shape)).begin() + 1, shape.size()};
}

bool is_unbatched_channels_last_3d(const ConstTensorView& input) {
  if (input.shape.size() != 4) return false;
  const auto has = [&](const Dims& strides) {
    return same_view(input, {input.data, input.dtype, input.shape, strides});
  };
  return has(strides_for(input.shape, 3, true)) && !has(contiguous_strides(input.shape));
}

struct Output {
  PoolShape shape;
  Dims strides;

  Output(Caller& caller, Pooling pooling, const ConstTensorView& input, const PoolWindows& windows,
         Positions positions = Positions::kNone) {
    const Status status = pool_shape(caller.context, input.shape, windows, shape);
    // For wrong or empty axes, stock's exception depends on the operator and the release. This code's is all of them.
    const int leading = input.shape.size() - windows.rank;
    if (!status.ok() && (leading < 1 || leading > 2 || std::count(input.shape.begin(), input.shape.end(), 0) > 0))
      caller.refuse(StatusCode::kIndexOutOfRange, status.message().c_str());
    accept(caller, status);
    const bool channels_last = pool_output_is_channels_last(pooling, caller.context.device, input, windows, positions);
    strides = strides_for(shape.output, windows.rank, channels_last);
  }

  TensorView allocate(Caller& caller, DType dtype, Result result = Result::kOutput) const {
    return operators::allocate(caller, result, shape.output, strides, dtype);
  }
};

TensorView allocate_gradient(Caller& caller, const InputForm& input, DType dtype, int rank) {
  return allocate(caller, Result::kOutput, input.shape, strides_for(input.shape, rank, input.channels_last), dtype);
}

}  // namespace

const char* pool_name(Pooling pooling, const PoolWindows& windows) { return name_for(pooling, windows, kForward); }

bool pool_gradient_is_channels_last(Pooling pooling, const ConstTensorView& input, const PoolWindows& windows) {
  const bool stock_keeps_layout =
      windows.rank < 3 ? windows.rule != WindowRule::kFractional : pooling == Pooling::kMax && slides(windows);
  return stock_keeps_layout && input.shape.size() == windows.rank + 2 && looks_channels_last(input);
}

bool pool_output_is_channels_last(Pooling pooling, DeviceType device, const ConstTensorView& input,
                                  const PoolWindows& windows, Positions positions) {
  if (pooling == Pooling::kMax && slides(windows)) {
    // Stock has a kernel of its own for each of these.
    if (windows.rank == 1 && device == DeviceType::kCpu && positions == Positions::kNone) return false;
    if (windows.rank == 3 && is_unbatched_channels_last_3d(input)) return true;
  }
  return pool_gradient_is_channels_last(pooling, input, windows);
}

bool unpool_output_is_channels_last(DeviceType device, const ConstTensorView& input, int rank) {
  return device != DeviceType::kCuda && rank == 2 && input.shape.size() == 4 && looks_channels_last(input);
}

void max_pool(Caller& caller, const ConstTensorView& input, const OptionalView& samples, Positions positions,
              const PoolWindows& windows) {
  as_operator(caller, pool_name(Pooling::kMax, windows), [&] {
    const Output output(caller, Pooling::kMax, input, windows, positions);
    const TensorView values = output.allocate(caller, input.dtype);
    std::optional<TensorView> record;
    if (positions != Positions::kNone) {
      const bool as_bytes = positions == Positions::kWinners && output.shape.byte_positions;
      record = output.allocate(caller, as_bytes ? DType::kUInt8 : DType::kInt64, Result::kRecord);
    }
    accept(caller, millpond::max_pool(caller.context, input, windows, values, record, samples));
  });
}

void max_pool_backward(Caller& caller, const ConstTensorView& grad, const ConstTensorView& positions,
                       const InputForm& input, const PoolWindows& windows) {
  as_operator(caller, name_for(Pooling::kMax, windows, kBackward), [&] {
    const TensorView result = allocate_gradient(caller, input, grad.dtype, windows.rank);
    accept(caller, millpond::max_pool_backward(caller.context, grad, positions, windows, result));
  });
}

void max_pool_select(Caller& caller, const ConstTensorView& input, const ConstTensorView& positions,
                     const PoolWindows& windows) {
  as_operator(caller, name_for(Pooling::kMax, windows, kSelect), [&] {
    const TensorView result = allocate(caller, Result::kOutput, positions.shape, input.dtype);
    accept(caller, millpond::max_pool_select(caller.context, input, positions, windows, result));
  });
}

void avg_pool(Caller& caller, const ConstTensorView& input, const AverageDivisor& divisor, const PoolWindows& windows) {
  as_operator(caller, pool_name(Pooling::kAverage, windows), [&] {
    const TensorView result = Output(caller, Pooling::kAverage, input, windows).allocate(caller, input.dtype);
    accept(caller, millpond::avg_pool(caller.context, input, windows, divisor, result));
  });
}

void avg_pool_backward(Caller& caller, const ConstTensorView& grad, const AverageDivisor& divisor,
                       const InputForm& input, const PoolWindows& windows) {
  as_operator(caller, name_for(Pooling::kAverage, windows, kBackward), [&] {
    const TensorView result = allocate_gradient(caller, input, grad.dtype, windows.rank);
    accept(caller, millpond::avg_pool_backward(caller.context, grad, windows, divisor, result));
  });
}

void lp_pool(Caller& caller, const ConstTensorView& input, double norm, const PoolWindows& windows) {
  as_operator(caller, pool_name(Pooling::kLp, windows), [&] {
    const TensorView result = Output(caller, Pooling::kLp, input, windows).allocate(caller, input.dtype);
    accept(caller, millpond::lp_pool(caller.context, input, windows, norm, result));
  });
}

void lp_pool_backward(Caller& caller, const ConstTensorView& grad, const ConstTensorView& input, double norm,
                      const PoolWindows& windows) {
  as_operator(caller, name_for(Pooling::kLp, windows, kBackward), [&] {
    const InputForm form{input.shape, pool_gradient_is_channels_last(Pooling::kLp, input, windows)};
    const TensorView result = allocate_gradient(caller, form, input.dtype, windows.rank);
    accept(caller, millpond::lp_pool_backward(caller.context, grad, input, windows, norm, result));
  });
}

void max_unpool(Caller& caller, const ConstTensorView& input, const ConstTensorView& indices, const Dims& size,
                bool backward) {
  const int rank = size.size();
  const std::string name = "max_unpool" + std::to_string(rank) + (backward ? "d_backward" : "d");
  as_operator(caller, name.c_str(), [&] {
    pool::check_rank("input", input.shape, rank);
    const Dims shape = with_output_size({input.shape.begin(), input.shape.size() - rank}, size);
    const auto run = [&](const Context& context, const TensorView& result) {
      return (backward ? max_unpool_backward : millpond::max_unpool)(context, input, indices, rank, result);
    };
    check_before_allocating(caller, shape, input.dtype, run);
    const bool channels_last = !backward && unpool_output_is_channels_last(caller.context.device, input, rank);
    accept(caller, run(caller.context,
                       allocate(caller, Result::kOutput, shape, strides_for(shape, rank, channels_last), input.dtype)));
  });
}

}  // namespace millpond::operators
