// The public pooling functions: check the tensors, then hand a Problem to the device's back end.
#include "millpond/pool.h"

#include <cmath>

#include "core/checks.h"
#include "pool/problem.h"

namespace millpond {
namespace {

using pool::as_five;
using pool::Operation;
using pool::Problem;

// Binds the tensor that is read and the one that is written, once the sizes are in `params`.
Problem bind(Operation operation, const pool::Params& params, const ConstTensorView& source, const TensorView& result) {
  Problem problem{operation, source.dtype, params, source.data, nullptr, nullptr, result.data};
  const bool backward = problem.writes_input_side();
  const pool::Five written = as_five(result.strides, params.rank, 0);
  const pool::Five read = as_five(source.strides, params.rank, 0);
  problem.params.input = backward ? written : read;
  problem.params.output = backward ? read : written;
  problem.params.channels_last = params.channels > 1 && written.c == 1;
  return problem;
}

Problem forward(Operation operation, const ConstTensorView& input, const PoolWindows& windows,
                const TensorView& output) {
  const pool::Params params = pool::place_windows(input.shape, windows);
  check_input("input", input);
  check_output("output", output, input.dtype, output_shape_of(input.shape, params));
  check_disjoint("output", output, "input", input);
  return bind(operation, params, input, output);
}

Problem backward(Operation operation, const ConstTensorView& grad_output, const PoolWindows& windows,
                 const TensorView& grad_input) {
  const pool::Params params = pool::place_windows(grad_input.shape, windows);
  check_float("grad_output", grad_output.dtype);
  check_input("grad_output", grad_output, grad_input.dtype, output_shape_of(grad_input.shape, params));
  check_output("grad_input", grad_input, grad_input.dtype, grad_input.shape);
  check_disjoint("grad_input", grad_input, "grad_output", grad_output);
  return bind(operation, params, grad_output, grad_input);
}

void bind_positions(Problem& problem, const ConstTensorView& positions, const Dims& shape, const TensorView& result) {
  const bool as_places = positions.dtype == DType::kUInt8 && places_fit_a_byte(problem.params);
  check_input("indices", positions, as_places ? DType::kUInt8 : DType::kInt64, shape);
  check_disjoint("the result", result, "indices", positions);
  problem.params.recorded = as_places ? pool::kPlaces : pool::kIndices;
  problem.params.positions = as_five(positions.strides, problem.params.rank, 0);
  problem.positions = const_cast<void*>(positions.data);
}

void bind_samples(Problem& problem, const std::optional<ConstTensorView>& samples) {
  pool::Params& params = problem.params;
  require(samples.has_value() == (params.placement == pool::kFractional),
          "samples must be given for fractional windows, and only for them");
  if (!samples) return;
  check_float("input", problem.dtype);
  const Dims& shape = samples->shape;
  require(shape.size() == 3 && shape[0] >= params.batch && shape[1] == params.channels && shape[2] == params.rank,
          "_random_samples has shape ", shape, ", but must have shape ",
          Dims{params.batch, params.channels, params.rank});
  check_input("_random_samples", *samples, problem.dtype, shape);
  params.extra = as_five(samples->strides, 1, 0);
  problem.extra = samples->data;
}

void refuse_fractional(const Problem& problem) {
  require(problem.params.placement != pool::kFractional, "the windows are fractional, which only max pooling allows");
}

void set_divisor(Problem& problem, const AverageDivisor& divisor) {
  refuse_fractional(problem);
  require(divisor.divisor_override != 0, "divisor_override is 0, but the divisor must not be zero");
  problem.params.divisor = {divisor.divisor_override.value_or(0), divisor.count_include_pad};
}

void set_norm(Problem& problem, const PoolWindows& windows, double norm) {
  check_float("input", problem.dtype);
  require(windows.rule != WindowRule::kAdaptive, "the windows are adaptive, but must be sliding");
  require(std::isfinite(norm) && norm != 0, "norm_type is ", norm, ", but must be finite and not zero");
  set_divisor(problem, {});
  problem.params.norm = number_of(norm);
}

// The sizes of an unpooling: `small` is the pooled side.
pool::Params unpool_sizes(const ConstTensorView& small, const ConstTensorView& large, int rank) {
  pool::check_rank("input", small.shape, rank);
  pool::check_rank("the unpooled tensor", large.shape, rank);
  const pool::Five from = as_five(small.shape, rank, 1);
  const pool::Five to = as_five(large.shape, rank, 1);
  require(small.shape.size() == large.shape.size() && from.n == to.n && from.c == to.c, "the pooled shape is ",
          small.shape, " and the unpooled shape is ", large.shape, ", but their batch and channels must agree");
  require(from.c * from.z * from.y * from.x > 0, "input has shape ", small.shape, ", but only its batch may be empty");
  require(to.z * to.y * to.x > 0, "the unpooled shape is ", large.shape, ", but only its batch may be empty");
  pool::Params params{};
  params.batch = to.n;
  params.channels = to.c;
  params.z = {to.z, from.z, 1, 1, 1, 0, 0};
  params.y = {to.y, from.y, 1, 1, 1, 0, 0};
  params.x = {to.x, from.x, 1, 1, 1, 0, 0};
  params.rank = rank;
  return params;
}

Problem unpooling(Operation operation, const ConstTensorView& source, const ConstTensorView& indices, int rank,
                  const TensorView& result) {
  const ConstTensorView written = result;
  const ConstTensorView& small = operation == Operation::kUnpool ? source : written;
  const pool::Params params = unpool_sizes(small, operation == Operation::kUnpool ? written : source, rank);
  check_input("input", source);
  check_input("indices", indices, DType::kInt64, small.shape);
  check_output("output", result, source.dtype, result.shape);
  check_disjoint("output", result, "input", source);
  Problem problem = bind(operation, params, source, result);
  bind_positions(problem, indices, small.shape, result);
  return problem;
}

void run_unless_empty(const Context& context, const Problem& problem) {
  if ((problem.writes_input_side() ? problem.inputs() : problem.outputs()) > 0) run(context, problem);
}

}  // namespace

Status pool_shape(const Context& context, const Dims& input_shape, const PoolWindows& windows, PoolShape& shape) {
  return public_call(context, "pool_shape", [&] {
    const pool::Params params = pool::place_windows(input_shape, windows);
    shape = {output_shape_of(input_shape, params), places_fit_a_byte(params)};
  });
}

Status max_pool(const Context& context, const ConstTensorView& input, const PoolWindows& windows,
                const TensorView& output, const std::optional<TensorView>& positions,
                const std::optional<ConstTensorView>& samples) {
  return public_call(context, "max_pool", [&] {
    Problem problem = forward(Operation::kMax, input, windows, output);
    bind_samples(problem, samples);
    if (positions) {
      bind_positions(problem, *positions, output.shape, output);
      check_output("indices", *positions, positions->dtype, output.shape);
      check_disjoint("indices", *positions, "input", input);
    }
    run_unless_empty(context, problem);
  });
}

Status max_pool_backward(const Context& context, const ConstTensorView& grad_output, const ConstTensorView& positions,
                         const PoolWindows& windows, const TensorView& grad_input) {
  return public_call(context, "max_pool_backward", [&] {
    Problem problem = backward(Operation::kMaxBackward, grad_output, windows, grad_input);
    bind_positions(problem, positions, grad_output.shape, grad_input);
    run_unless_empty(context, problem);
  });
}

Status max_pool_select(const Context& context, const ConstTensorView& input, const ConstTensorView& positions,
                       const PoolWindows& windows, const TensorView& output) {
  return public_call(context, "max_pool_select", [&] {
    Problem problem = forward(Operation::kMaxSelect, input, windows, output);
    bind_positions(problem, positions, output.shape, output);
    run_unless_empty(context, problem);
  });
}

Status avg_pool(const Context& context, const ConstTensorView& input, const PoolWindows& windows,
                const AverageDivisor& divisor, const TensorView& output) {
  return public_call(context, "avg_pool", [&] {
    Problem problem = forward(Operation::kAverage, input, windows, output);
    if (!is_float(input.dtype) && input.dtype != DType::kInt64) {
      fail(StatusCode::kUnsupportedType, "input has dtype ", input.dtype, ", but must be floating-point or int64");
    }
    set_divisor(problem, divisor);
    run_unless_empty(context, problem);
  });
}

Status avg_pool_backward(const Context& context, const ConstTensorView& grad_output, const PoolWindows& windows,
                         const AverageDivisor& divisor, const TensorView& grad_input) {
  return public_call(context, "avg_pool_backward", [&] {
    Problem problem = backward(Operation::kAverageBackward, grad_output, windows, grad_input);
    set_divisor(problem, divisor);
    run_unless_empty(context, problem);
  });
}

Status lp_pool(const Context& context, const ConstTensorView& input, const PoolWindows& windows, double norm,
               const TensorView& output) {
  return public_call(context, "lp_pool", [&] {
    Problem problem = forward(Operation::kLp, input, windows, output);
    set_norm(problem, windows, norm);
    run_unless_empty(context, problem);
  });
}

Status lp_pool_backward(const Context& context, const ConstTensorView& grad_output, const ConstTensorView& input,
                        const PoolWindows& windows, double norm, const TensorView& grad_input) {
  return public_call(context, "lp_pool_backward", [&] {
    Problem problem = backward(Operation::kLpBackward, grad_output, windows, grad_input);
    set_norm(problem, windows, norm);
    check_input("input", input, grad_input.dtype, grad_input.shape);
    check_disjoint("grad_input", grad_input, "input", input);
    problem.extra = input.data;
    problem.params.extra = as_five(input.strides, windows.rank, 0);
    run_unless_empty(context, problem);
  });
}

Status max_unpool(const Context& context, const ConstTensorView& input, const ConstTensorView& indices, int rank,
                  const TensorView& output) {
  return public_call(context, "max_unpool", [&] {
    const Problem problem = unpooling(Operation::kUnpool, input, indices, rank, output);
    require(problem.outputs() <= kMaxInt && input_plane(&problem.params) <= kMaxInt, "input has shape ", input.shape,
            " and output has shape ", output.shape,
            ", but the input and an output channel must be under 2^31 elements");
    run_unless_empty(context, problem);
  });
}

Status max_unpool_backward(const Context& context, const ConstTensorView& grad_output, const ConstTensorView& indices,
                           int rank, const TensorView& grad_input) {
  return public_call(context, "max_unpool_backward", [&] {
    run_unless_empty(context, unpooling(Operation::kMaxSelect, grad_output, indices, rank, grad_input));
  });
}

}  // namespace millpond
