#include <cfloat>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/checks.h"
#include "operators/frame.h"

namespace millpond::operators {
namespace {

// PyTorch's rule: an integer type must hold alpha once it is truncated, except that uint8 may subtract by wrapping.
bool holds_alpha(DType dtype, const ScatterOptions& options) {
  const double size = std::abs(options.alpha);
  switch (dtype) {
    case DType::kBool:
    case DType::kFloat64: return true;
    case DType::kFloat32: return !std::isfinite(size) || size <= FLT_MAX;
    case DType::kBFloat16: return !std::isfinite(size) || size <= 0x1.fep127;
    case DType::kFloat16: return !std::isfinite(size) || size <= 0x1.ffcp15;
    case DType::kUInt8: return size < 256;
    case DType::kInt64: return options.exact_alpha || (options.alpha >= -0x1p63 && options.alpha < 0x1p63);
    default: {
      const double limit = std::ldexp(1, 8 * static_cast<int>(size_of(dtype)) - 1);
      return options.alpha > -limit - 1 && options.alpha < limit;
    }
  }
}

ScatterParams params_for(DType dtype, const ScatterOptions& options) {
  ScatterParams params;
  params.dim = options.dim;
  params.reduce = options.reduce;
  params.include_self = options.include_self;
  params.alpha = options.alpha;
  require(holds_alpha(dtype, options), "alpha is ", options.alpha, ", but must be convertible to ", dtype,
          " without overflow");
  if (dtype == DType::kBool) {
    params.integer_alpha = options.alpha != 0;
  } else if (!is_float(dtype)) {
    params.integer_alpha = options.exact_alpha ? *options.exact_alpha : static_cast<std::int64_t>(options.alpha);
  }
  return params;
}

TensorView sort(Caller& caller, const Dims& self_shape, const ConstTensorView& index, const Dims& src_shape, int dim,
                std::int64_t length) {
  const TensorView plan = allocate(caller, Result::kPlan, {length}, DType::kInt32);
  accept(caller, scatter_plan(caller.context, self_shape, index, src_shape, dim, plan));
  return plan;
}

// A gradient that follows a plan writes its rows in sorted order, which is slow unless they are whole cache lines.
bool has_long_rows(const ConstTensorView& index, const Dims& src_shape, int dim, DType dtype) {
  auto bytes = static_cast<double>(size_of(dtype));
  for (int axis = std::min(index.shape.size(), src_shape.size()) - 1; axis > dim && axis >= 0; --axis) {
    if (index.shape[axis] > 1 && index.strides[axis] != 0) break;
    bytes *= static_cast<double>(src_shape[axis]);
  }
  return bytes >= 128;
}

// Dense strides with the axes in the order of `model`'s. Axes along which it is expanded keep their places.
Dims strides_like(const Dims& shape, const OptionalView& model) {
  if (!model || model->shape != shape) return contiguous_strides(shape);
  const auto is_placed = [&](int axis) { return shape[axis] > 1 && model->strides[axis] != 0; };
  std::array<int, kMaxRank> order{};
  std::iota(order.begin(), order.end(), 0);
  for (int first = 0; first < shape.size(); ++first) {
    for (int second = first + 1; second < shape.size() && is_placed(first); ++second) {
      if (is_placed(second) && model->strides[order[first]] < model->strides[order[second]])
        std::swap(order[first], order[second]);
    }
  }
  Dims strides = shape;
  Long stride = 1;
  for (int at = shape.size() - 1; at >= 0; --at) {
    strides[order[at]] = stride;
    stride = times(stride, greater<Long>(shape[order[at]], 1));
  }
  return strides;
}

// Stock's gradients end in a pointwise operator, whose result is laid out like this tensor.
OptionalView model_for_gradient(const ConstTensorView& grad, const ScatterSaved& saved, bool of_self,
                                const ScatterOptions& options) {
  if (!of_self) return options.reduce == Reduce::kLogSumExp ? std::nullopt : saved.src;
  if (!options.include_self) return std::nullopt;
  return options.reduce == Reduce::kMax || options.reduce == Reduce::kMin ? saved.self : grad;
}

}  // namespace

void scatter_reduce(Caller& caller, const ConstTensorView& self, const ConstTensorView& index,
                    const ConstTensorView& src, const OptionalView& plan, const std::optional<TensorView>& out,
                    bool keep, const ScatterOptions& options) {
  as_operator(caller, options.name, [&] {
    const Context& context = caller.context;
    ScatterParams params = params_for(self.dtype, options);
    params.plan = plan;
    check_before_allocating(caller, self.shape, self.dtype, [&](const Context& dry, const TensorView& result) {
      return scatter_reduce(dry, self, index, src, params, result);
    });
    std::optional<TensorView> record;
    if (keep) {
      ScatterSizes sizes;
      accept(caller, scatter_sizes(context, self, index, src, params, sizes));
      if (sizes.record > 0) record = allocate(caller, Result::kRecord, {sizes.record}, DType::kInt32);
      if (sizes.sorts && !plan) params.plan = sort(caller, self.shape, index, src.shape, params.dim, sizes.plan);
    }
    const TensorView result = out ? *out : allocate(caller, Result::kOutput, self.shape, self.dtype);
    accept(caller, scatter_reduce(context, self, index, src, params, result, record));
  });
}

void scatter_backward(Caller& caller, const ConstTensorView& grad, const ConstTensorView& index,
                      const OptionalView& plan, const ScatterSaved& saved, const Dims& src_shape, bool of_self,
                      const ScatterOptions& options) {
  as_operator(caller, options.name, [&] {
    ScatterParams params = params_for(grad.dtype, options);
    if (has_long_rows(index, src_shape, params.dim, grad.dtype)) params.plan = plan;
    const Dims& shape = of_self ? grad.shape : src_shape;
    const Dims strides = strides_like(shape, model_for_gradient(grad, saved, of_self, options));
    const TensorView result = allocate(caller, Result::kOutput, shape, strides, grad.dtype);
    accept(caller, of_self ? scatter_self_backward(caller.context, grad, index, src_shape, saved, params, result)
                           : scatter_src_backward(caller.context, grad, index, saved, params, result));
  });
}

void scatter_plan(Caller& caller, const ConstTensorView& index, std::int64_t size) {
  as_operator(caller, "ScatterPlan",
              [&] { sort(caller, {size}, index, index.shape, 0, 2 * count_elements("index", index.shape)); });
}

}  // namespace millpond::operators
