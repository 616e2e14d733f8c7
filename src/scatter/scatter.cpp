// The public scatter functions: check the tensors, then hand a Problem to the device's back end.
#include "millpond/scatter.h"

#include "core/checks.h"
#include "scatter/in_place.h"
#include "scatter/portable/backward.h"
#include "scatter/problem.h"

namespace millpond {
namespace {

using scatter::Operation;
using scatter::Problem;
using scatter::Split;

static_assert(static_cast<int>(Reduce::kLogSumExp) == scatter::kLogSumExp);

unsigned* int32_vector(const char* name, const ConstTensorView& tensor, Long length) {
  check_input(name, tensor, DType::kInt32, {length});
  require(length < 2 || tensor.strides[0] == 1, name, " has strides ", tensor.strides, ", but must be contiguous");
  return static_cast<unsigned*>(const_cast<void*>(tensor.data));
}

void bind_options(Problem& problem, DType dtype, const ScatterParams& params) {
  scatter::Options& options = problem.params.options;
  require(params.reduce >= Reduce::kSum && params.reduce <= Reduce::kLogSumExp, "the reduction is unknown");
  if (params.reduce == Reduce::kLogSumExp) check_float("src", dtype);
  problem.dtype = dtype;
  options.reduce = static_cast<int>(params.reduce);
  options.include_self = params.include_self && params.reduce <= Reduce::kMin;
  options.alpha = params.reduce == Reduce::kSum ? number_of(params.alpha, params.integer_alpha) : number_of(1, 1);
  problem.params.keying.wraps = params.wraps;
  if (!params.plan) return;
  problem.plan = int32_vector("plan", *params.plan, 2 * problem.params.entries);
  problem.params.has_plan = 1;
}

// In int32 words. The factors follow the tallies, at a multiple of 16 bytes.
struct RecordLayout {
  Long tallies, factors;
};

RecordLayout record_layout(const Problem& problem) {
  const scatter::Params& params = problem.params;
  const int reduce = params.options.reduce;
  const Long targets = target_count(&params);
  if (reduce == scatter::kSum && params.options.include_self != 0) return {0, 0};
  if (scatter::is_additive(reduce)) return {targets > 0 ? params.slots : 0, 0};
  const Long arrays = reduce == scatter::kLogSumExp ? 2 : reduce == scatter::kProd ? 1 : 0;
  const auto words = static_cast<Long>(wide_bytes(problem.dtype) / sizeof(unsigned));
  return {arrays > 0 ? ceil_div<Long>(targets, 4) * 4 : targets, arrays * targets * words};
}

void bind_record(Problem& problem, const std::optional<ConstTensorView>& record) {
  const RecordLayout layout = record_layout(problem);
  if (!record || layout.tallies == 0) {
    require(layout.tallies == 0 || problem.operation == Operation::kReduce,
            "this reduction's gradient needs the forward pass's record");
    return;
  }
  problem.record_words = layout.tallies + layout.factors;
  problem.tallies = int32_vector("record", *record, problem.record_words);
  require(reinterpret_cast<std::uintptr_t>(record->data) % 16 == 0, "record must be aligned to 16 bytes");
  problem.factors = layout.factors > 0 ? problem.tallies + layout.tallies : nullptr;
  problem.params.has_record = 1;
}

void bind_saved(Problem& problem, Split split, scatter::Role role, const char* name,
                const std::optional<ConstTensorView>& tensor, const Dims& shape) {
  if (!tensor) fail(StatusCode::kInvalidArgument, "this reduction's gradient needs the forward pass's ", name);
  check_input(name, *tensor, problem.dtype, shape);
  bind_tensor(problem, split, role, *tensor);
}

Split bind_reduction(Problem& problem, const ConstTensorView& self, const ConstTensorView& index,
                     const ConstTensorView& src, const ScatterParams& params) {
  const Split split = bind_index(problem, self.shape, index, src.shape, params.dim);
  bind_options(problem, self.dtype, params);
  check_input("self", self);
  check_input("src", src, self.dtype, src.shape);
  bind_tensor(problem, split, scatter::kSrc, src);
  return split;
}

Split bind_gradient(Problem& problem, const ConstTensorView& grad_out, const ConstTensorView& index,
                    const Dims& src_shape, const ScatterSaved& saved, const ScatterParams& params,
                    const TensorView& result) {
  const Split split = bind_index(problem, grad_out.shape, index, src_shape, params.dim);
  bind_options(problem, grad_out.dtype, params);
  const bool of_src = problem.operation == Operation::kSrcGradient;
  if (!of_src || params.reduce != Reduce::kSum) check_float("the gradient", grad_out.dtype);
  if (!of_src || params.reduce != Reduce::kSum) bind_record(problem, saved.record);
  check_input("the gradient", grad_out);
  check_output("the result", result, grad_out.dtype, of_src ? src_shape : grad_out.shape);
  check_disjoint("the result", result, "the gradient", grad_out);
  bind_tensor(problem, split, scatter::kGradOut, grad_out);
  bind_tensor(problem, split, scatter::kResult, result);
  if (scatter::shares_ties(problem.params.options.reduce)) {
    bind_saved(problem, split, scatter::kOut, "out", saved.out, grad_out.shape);
  }
  return split;
}

bool would_sort(const Context& context, const Problem& problem) {
  if (context.device == DeviceType::kCpu) return sorts_on(OnCpu{}, problem);
  if constexpr (kWithCuda) {
    if (context.device == DeviceType::kCuda) return sorts_on(OnCuda{}, problem);
  }
  return portable_kernels_sort(problem);
}

}  // namespace

Status scatter_sizes(const Context& context, const ConstTensorView& self, const ConstTensorView& index,
                     const ConstTensorView& src, const ScatterParams& params, ScatterSizes& sizes) {
  return public_call(context, "scatter_sizes", [&] {
    Problem problem;
    bind_reduction(problem, self, index, src, params);
    const RecordLayout layout = record_layout(problem);
    problem.params.has_record = layout.tallies > 0;
    sizes = {2 * problem.params.entries, layout.tallies + layout.factors,
             problem.lanes() > 0 && would_sort(context, problem)};
  });
}

Status scatter_plan(const Context& context, const Dims& self_shape, const ConstTensorView& index, const Dims& src_shape,
                    int dim, const TensorView& plan) {
  return public_call(context, "scatter_plan", [&] {
    Problem problem;
    problem.operation = Operation::kPlan;
    bind_index(problem, self_shape, index, src_shape, dim);
    problem.plan = int32_vector("plan", plan, 2 * problem.params.entries);
    if (problem.params.entries > 0) run(context, problem);
  });
}

Status scatter_reduce(const Context& context, const ConstTensorView& self, const ConstTensorView& index,
                      const ConstTensorView& src, const ScatterParams& params, const TensorView& out,
                      const std::optional<TensorView>& record) {
  return public_call(context, "scatter_reduce", [&] {
    Problem problem;
    const Split split = bind_reduction(problem, self, index, src, params);
    check_output("out", out, self.dtype, self.shape);
    check_disjoint("out", out, "src", src);
    check_disjoint("out", out, "index", index);
    const bool in_place = out.data != unallocated() && same_view(out, self);
    if (!in_place) check_disjoint("out", out, "part of self", self);
    bind_tensor(problem, split, scatter::kSelf, self);
    const std::size_t staged_inputs = problem.staged.size();
    bind_tensor(problem, split, scatter::kOut, out);
    problem.params.in_place = in_place && problem.staged.size() == staged_inputs;
    bind_record(problem, record);
    if (problem.lanes() == 0 || problem.params.entries + problem.params.slots == 0) return;
    const bool has_stand_in = in_place && problem.params.in_place == 0;
    const bool is_by_slices = split.end == split.begin + 1 && problem.params.has_record == 0;
    if (has_stand_in && is_by_slices && update_few_slices(context, problem, out, src, params.dim)) return;
    run(context, problem);
  });
}

Status scatter_src_backward(const Context& context, const ConstTensorView& grad_out, const ConstTensorView& index,
                            const ScatterSaved& saved, const ScatterParams& params, const TensorView& grad_src) {
  return public_call(context, "scatter_src_backward", [&] {
    Problem problem;
    problem.operation = Operation::kSrcGradient;
    const Split split = bind_gradient(problem, grad_out, index, grad_src.shape, saved, params, grad_src);
    if (scatter::share_reads_src(problem.params.options.reduce)) {
      bind_saved(problem, split, scatter::kSrc, "src", saved.src, grad_src.shape);
    }
    if (problem.lanes() * problem.params.entries > 0) run(context, problem);
  });
}

Status scatter_self_backward(const Context& context, const ConstTensorView& grad_out, const ConstTensorView& index,
                             const Dims& src_shape, const ScatterSaved& saved, const ScatterParams& params,
                             const TensorView& grad_self) {
  return public_call(context, "scatter_self_backward", [&] {
    Problem problem;
    problem.operation = Operation::kSelfGradient;
    const Split split = bind_gradient(problem, grad_out, index, src_shape, saved, params, grad_self);
    if (params.reduce == Reduce::kProd && params.include_self) {
      bind_saved(problem, split, scatter::kSelf, "self", saved.self, grad_out.shape);
    }
    if (target_count(&problem.params) > 0) run(context, problem);
  });
}

}  // namespace millpond
