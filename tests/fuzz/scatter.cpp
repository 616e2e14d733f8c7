#include "millpond/scatter.h"

#include "agree.h"

namespace millpond::fuzz {
namespace {

constexpr std::string_view kFamily = "scatter";

struct Shapes {
  Dims self, src, index;
};

// The index varies along `dim`, and along each other axis or not.
Shapes draw_shapes(Draw& draw, int rank, int dim) {
  Shapes shapes;
  for (int axis = 0; axis < rank; ++axis) {
    const Long along = draw.one_in(8) ? draw.between(0, 5000) : draw.between(0, 60);
    const Long length = axis == dim ? along : axis == rank - 1 ? draw.channels() : draw.between(1, 3);
    shapes.src.push_back(length);
    shapes.self.push_back(axis == dim ? draw.between(0, draw.pick({3, 40, 400})) : length + (draw.one_in(8) ? 1 : 0));
    shapes.index.push_back(axis == dim || draw.one_in(4) ? length : 1);
  }
  return shapes;
}

void fuzz_gradients(Draw& draw, const Shapes& shapes, const Tensor& index, const ScatterSaved& saved,
                    const ScatterParams& params, DType dtype) {
  Tensor grad(draw, shapes.self, dtype, true);
  Tensor grad_src(draw, shapes.src, dtype);
  Tensor grad_self(draw, shapes.self, dtype);
  grad.fill(draw, -3, 3, true);
  agrees(draw, kFamily, {&grad_src}, 10, [&](const Context& context) {
    return scatter_src_backward(context, grad.view, index.view, saved, params, grad_src.view);
  });
  agrees(draw, kFamily, {&grad_self}, 10, [&](const Context& context) {
    return scatter_self_backward(context, grad.view, index.view, shapes.src, saved, params, grad_self.view);
  });
}

}  // namespace

void fuzz_scatter(Draw& draw) {
  const auto rank = static_cast<int>(draw.between(1, 4));
  const auto dim = static_cast<int>(draw.between(0, rank - 1));
  const Shapes shapes = draw_shapes(draw, rank, dim);
  if (greater(volume(shapes.self), volume(shapes.src)) > kMostElements) return;
  ScatterParams params;
  params.dim = draw.one_in(64) ? draw.pick({-1, 4, INT32_MIN, INT32_MAX}) : dim;
  params.reduce = static_cast<Reduce>(draw.between(0, 8));
  params.include_self = !draw.one_in(3);
  params.integer_alpha = params.reduce == Reduce::kSum && draw.one_in(4) ? draw.between(-2, 2) : 1;
  params.alpha = static_cast<double>(params.integer_alpha);

  const DType dtype = draw.dtype();
  const bool in_place = draw.one_in(3);
  Tensor self(draw, shapes.self, dtype, !in_place);
  Tensor src(draw, shapes.src, dtype, true);
  Tensor fresh(draw, shapes.self, dtype);
  Tensor& out = in_place ? self : fresh;
  const Long largest = params.reduce == Reduce::kProd ? 1 : 5;  // Or a product would overflow in some orders.
  self.fill(draw, -largest, largest, true);
  src.fill(draw, -largest, largest, true);
  Tensor index(draw, shapes.index, draw.one_in(3) ? DType::kInt32 : DType::kInt64, true);
  index.fill(draw, 0, greater<Long>(shapes.self[dim] - 1, 0) / draw.pick({1, 1, 50}));
  if (index.stored() > 0 && draw.one_in(16))
    index.set(draw.between(0, index.stored() - 1),
              draw.pick<double>({-1, static_cast<double>(shapes.self[dim]), 0x1p31, 0x1p32, -0x1p63}));

  ScatterSizes sizes;
  if (!scatter_sizes({}, self.view, index.view, src.view, params, sizes).ok()) return;
  Tensor plan({sizes.plan}, DType::kInt32);
  if (draw.one_in(4) && agrees(draw, kFamily, {&plan}, 0, [&](const Context& context) {
        return scatter_plan(context, shapes.self, index.view, shapes.src, params.dim, plan.view);
      }))
    params.plan = plan.view;

  Tensor record({sizes.record}, DType::kInt32);
  const bool records = sizes.record > 0 && !draw.one_in(3);
  const std::optional<TensorView> kept = records ? std::optional(record.view) : std::nullopt;
  if (agrees(draw, kFamily, {&out}, 10, [&](const Context& context) {
        return scatter_reduce(context, self.view, index.view, src.view, params, out.view, kept);
      }))
    fuzz_gradients(draw, shapes, index, {kept, src.view, out.view, self.view}, params, dtype);
}

}  // namespace millpond::fuzz
