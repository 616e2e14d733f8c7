#include "millpond/pool.h"

#include "agree.h"

namespace millpond::fuzz {
namespace {

constexpr std::string_view kFamily = "pool";

PoolWindows draw_windows(Draw& draw) {
  PoolWindows windows;
  windows.rank = static_cast<int>(draw.between(1, 3));
  windows.rule = draw.one_in(2) ? static_cast<WindowRule>(draw.between(1, 4)) : WindowRule::kSliding;
  windows.ceil_mode = draw.one_in(3);
  for (int axis = 0; axis < windows.rank; ++axis) {
    const Long taps = draw.mostly(1, draw.one_in(8) ? 20 : 4);
    windows.kernel_size.push_back(taps);
    windows.stride.push_back(draw.mostly(1, 3));
    windows.dilation.push_back(draw.one_in(6) ? draw.mostly(1, 3) : 1);
    windows.output_size.push_back(draw.mostly(1, 7));
    if (windows.rule == WindowRule::kPadded) windows.padding.push_back(draw.mostly(0, 5));
    windows.padding.push_back(draw.mostly(0, windows.rule == WindowRule::kPadded ? 5 : clamped<Long>(taps / 2, 0, 9)));
  }
  return windows;
}

void fuzz_max(Draw& draw, const Tensor& input, const PoolWindows& windows, const PoolShape& shape) {
  const DType dtype = input.view.dtype;
  const Dims& in = input.view.shape;
  Tensor output(draw, shape.output, dtype);
  Tensor positions(draw, shape.output, draw.one_in(2) ? DType::kInt64 : DType::kUInt8);
  Tensor samples({in.size() > windows.rank + 1 ? in[0] : 1, in[in.size() - windows.rank - 1], windows.rank}, dtype);
  for (Long at = 0; at < samples.stored(); ++at) samples.set(at, static_cast<double>(at % 7) / 5 - 0.1);
  const bool records = !draw.one_in(4);
  const bool ran = agrees(draw, kFamily, {&output, &positions}, 0, [&](const Context& context) {
    return max_pool(
        context, input.view, windows, output.view, records ? std::optional(positions.view) : std::nullopt,
        windows.rule == WindowRule::kFractional ? std::optional<ConstTensorView>(samples.view) : std::nullopt);
  });
  if (!ran || !records) return;

  Tensor grad(draw, shape.output, dtype, true);
  Tensor grad_input(draw, in, dtype);
  grad.fill(draw, -3, 3, true);
  const auto backward = [&](const Context& context) {
    return max_pool_backward(context, grad.view, positions.view, windows, grad_input.view);
  };
  agrees(draw, kFamily, {&grad_input}, 0, backward);

  // Winners from elsewhere may be anything. They must be safe, but a place outside its window has no one meaning.
  if (draw.one_in(4)) positions.fill(draw, -2, 300);
  agrees(draw, kFamily, {}, 0, backward);
  agrees(draw, kFamily, {&output}, 0, [&](const Context& context) {
    return max_pool_select(context, input.view, positions.view, windows, output.view);
  });
  agrees(draw, kFamily, {&grad_input}, 0, [&](const Context& context) {
    return max_unpool(context, grad.view, positions.view, windows.rank, grad_input.view);
  });
  agrees(draw, kFamily, {}, 0, [&](const Context& context) {
    return max_unpool_backward(context, input.view, positions.view, windows.rank, output.view);
  });
}

void fuzz_sums(Draw& draw, const Tensor& input, const PoolWindows& windows, const PoolShape& shape) {
  const DType dtype = input.view.dtype;
  Tensor output(draw, shape.output, dtype);
  Tensor grad(draw, shape.output, dtype, true);
  Tensor grad_input(draw, input.view.shape, dtype);
  grad.fill(draw, -3, 3, true);
  const AverageDivisor divisor{draw.one_in(2), draw.one_in(6) ? std::optional(draw.mostly(-2, 9)) : std::nullopt};
  const bool is_norm = draw.one_in(8);
  const double norm = draw.pick({2.0, 1.0, 0.5, -1.0, 0.0, 1e300});
  agrees(draw, kFamily, {&output}, 100, [&](const Context& context) {
    return is_norm ? lp_pool(context, input.view, windows, norm, output.view)
                   : avg_pool(context, input.view, windows, divisor, output.view);
  });
  agrees(draw, kFamily, {&grad_input}, 100, [&](const Context& context) {
    return is_norm ? lp_pool_backward(context, grad.view, input.view, windows, norm, grad_input.view)
                   : avg_pool_backward(context, grad.view, windows, divisor, grad_input.view);
  });
}

}  // namespace

void fuzz_pool(Draw& draw) {
  const PoolWindows windows = draw_windows(draw);
  Dims in;
  if (!draw.one_in(4)) in.push_back(draw.one_in(32) ? 0 : draw.between(1, 2));
  in.push_back(draw.channels());
  for (int axis = 0; axis < windows.rank; ++axis)
    in.push_back(draw.between(1, windows.rank == 1 ? 300 : 60 / windows.rank / windows.rank + 6));
  PoolShape shape;
  if (!pool_shape({}, in, windows, shape).ok() || greater(volume(in), volume(shape.output)) > kMostElements) return;
  if (draw.one_in(128)) ++shape.output[shape.output.size() - 1];
  Tensor input(draw, in, draw.dtype(), true);
  input.fill(draw, -9, 9, true);
  draw.one_in(2) ? fuzz_sums(draw, input, windows, shape) : fuzz_max(draw, input, windows, shape);
}

}  // namespace millpond::fuzz
