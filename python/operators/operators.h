// The operators as a framework sees them: each checks its arguments, allocates its results in PyTorch's layout through
// the caller, and runs the core. The Python binding and the PyTorch adapter both come through here, so they agree in
// every bit. The adapter is compiled on the user's machine and links nothing of ours; it is handed a Table.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "millpond/graph.h"
#include "millpond/pool.h"
#include "millpond/roi.h"
#include "millpond/scatter.h"

namespace millpond::operators {

enum class Result { kOutput, kRecord, kPlan, kWorkspace };

// One call. Its two methods may throw the framework's own exceptions.
class Caller {
 public:
  Context context;  // All but its workspace and operator_name is the caller's to fill.

  // A call makes one output, or one for each map of a pyramid, and at most one record and one plan.
  virtual TensorView allocate(Result result, const Dims& shape, const Dims& strides, DType dtype) = 0;
  [[noreturn]] virtual void refuse(StatusCode code, const char* message) = 0;

 protected:
  ~Caller() = default;
};

using OptionalView = std::optional<ConstTensorView>;

// The input of a forward pass, as its backward pass knows it.
struct InputForm {
  Dims shape;
  bool channels_last = false;
};

enum class Pooling { kMax, kAverage, kLp };
// What a max pool records: nothing, whatever is smallest for the backward pass, or PyTorch's int64 indices.
enum class Positions { kNone, kWinners, kIndices };

// Such as "adaptive_max_pool2d". It lives as long as the process.
const char* pool_name(Pooling pooling, const PoolWindows& windows);
bool pool_output_is_channels_last(Pooling pooling, DeviceType device, const ConstTensorView& input,
                                  const PoolWindows& windows, Positions positions);
bool pool_gradient_is_channels_last(Pooling pooling, const ConstTensorView& input, const PoolWindows& windows);
bool unpool_output_is_channels_last(DeviceType device, const ConstTensorView& input, int rank);

void max_pool(Caller& caller, const ConstTensorView& input, const OptionalView& samples, Positions positions,
              const PoolWindows& windows);
void max_pool_backward(Caller& caller, const ConstTensorView& grad, const ConstTensorView& positions,
                       const InputForm& input, const PoolWindows& windows);
void max_pool_select(Caller& caller, const ConstTensorView& input, const ConstTensorView& positions,
                     const PoolWindows& windows);
void avg_pool(Caller& caller, const ConstTensorView& input, const AverageDivisor& divisor, const PoolWindows& windows);
void avg_pool_backward(Caller& caller, const ConstTensorView& grad, const AverageDivisor& divisor,
                       const InputForm& input, const PoolWindows& windows);
void lp_pool(Caller& caller, const ConstTensorView& input, double norm, const PoolWindows& windows);
void lp_pool_backward(Caller& caller, const ConstTensorView& grad, const ConstTensorView& input, double norm,
                      const PoolWindows& windows);
// `size` is that of the result's pooled axes.
void max_unpool(Caller& caller, const ConstTensorView& input, const ConstTensorView& indices, const Dims& size,
                bool backward);

constexpr bool has_winners(RoiMethod method) { return method == RoiMethod::kPool || method == RoiMethod::kAlignMax; }
constexpr bool is_position_sensitive(RoiMethod method) {
  return method == RoiMethod::kPsAlign || method == RoiMethod::kPsPool;
}
bool roi_gradient_is_channels_last(const ConstTensorView& map, RoiMethod method);

void roi_forward(Caller& caller, const std::vector<ConstTensorView>& maps, const ConstTensorView& boxes,
                 const Dims& size, bool records_winners, const RoiParams& params);
void roi_backward(Caller& caller, const ConstTensorView& grad, const ConstTensorView& boxes,
                  const OptionalView& winners, const std::vector<InputForm>& maps, const RoiParams& params);

struct ScatterOptions {
  const char* name = "";
  int dim = 0;
  Reduce reduce = Reduce::kSum;
  bool include_self = true;
  double alpha = 1;
  std::optional<std::int64_t> exact_alpha{};  // If it was given as an integer.
};

constexpr bool takes_first(Reduce reduce) { return reduce == Reduce::kFirstMax || reduce == Reduce::kFirstMin; }

// Without `out` it allocates the output. With `keep`, also the record and the plan that a backward pass can use.
void scatter_reduce(Caller& caller, const ConstTensorView& self, const ConstTensorView& index,
                    const ConstTensorView& src, const OptionalView& plan, const std::optional<TensorView>& out,
                    bool keep, const ScatterOptions& options);
void scatter_backward(Caller& caller, const ConstTensorView& grad, const ConstTensorView& index,
                      const OptionalView& plan, const ScatterSaved& saved, const Dims& src_shape, bool of_self,
                      const ScatterOptions& options);
// The plan for a 1-D index, which serves every call that spreads it along other axes.
void scatter_plan(Caller& caller, const ConstTensorView& index, std::int64_t size);

// Indices that stand side by side, as in x[:, i, j].
struct Subscript {
  int first_axis = 0;
  std::vector<ConstTensorView> indices;
};

// These two return false, and have done nothing, if the call is malformed or needs a copy first.
// self[subscript] += values, however often an element is named.
bool accumulate_at(Caller& caller, const TensorView& self, const Subscript& subscript, const ConstTensorView& values);
// self[subscript], on CUDA.
bool gather_rows(Caller& caller, const ConstTensorView& self, const Subscript& subscript, bool is_index_select);

// See src/graph/products.h.
enum class Place { kSources, kEdges, kTargets };

struct GraphCounts {
  std::int64_t sources, edges, targets;
};

struct GraphTensors {
  OptionalView at_sources, at_edges, at_targets;
  ConstTensorView by_target;
  OptionalView by_source;
  OptionalView x, weight, out, ties;  // Of the extremes that set the shares.
};

struct GraphOptions {
  GraphCounts counts;
  int edge_rank;  // Of what belongs to the edges.
  Reduce reduce;
  Place to;
};

void sort_edges(Caller& caller, const ConstTensorView& source, const ConstTensorView& target, std::int64_t sources,
                std::int64_t targets);
void reverse_edges(Caller& caller, const ConstTensorView& by_target, const GraphCounts& counts);
void aggregate(Caller& caller, const GraphTensors& tensors, const GraphOptions& options);
// The record is the ties.
void aggregate_extremes(Caller& caller, const ConstTensorView& x, const OptionalView& weight,
                        const ConstTensorView& by_target, const GraphCounts& counts, Reduce reduce);

// Why the CUDA kernels cannot run on this device and what would mend that, or null if they can.
const char* cuda_obstacle(Caller& caller);

// How each enumerator is spelled in Python and in the operators' schemas.
inline constexpr std::array<std::string_view, 3> kPoolingNames = {"max", "avg", "lp"};
inline constexpr std::array<std::string_view, 3> kPositionsNames = {"none", "winners", "indices"};
inline constexpr std::array<std::string_view, 5> kRuleNames = {"sliding", "padded", "same", "adaptive", "fractional"};
inline constexpr std::array<std::string_view, 6> kMethodNames = {"roi_align", "roi_align_max", "roi_align_rotated",
                                                                 "roi_pool",  "ps_roi_align",  "ps_roi_pool"};
inline constexpr std::array<std::string_view, 8> kReduceNames = {"sum",  "mean",      "prod",      "amax",
                                                                 "amin", "first_max", "first_min", "logsumexp"};
inline constexpr std::array<std::string_view, 3> kPlaceNames = {"sources", "edges", "targets"};

template <class Enum, std::size_t N>
std::optional<Enum> named(const std::array<std::string_view, N>& names, std::string_view name) {
  const auto found = std::find(names.begin(), names.end(), name);
  return found == names.end() ? std::nullopt : std::optional(static_cast<Enum>(found - names.begin()));
}

// The core takes an int, and refuses far less than its range.
constexpr int saturated(std::int64_t value) {
  return static_cast<int>(std::clamp<std::int64_t>(value, INT32_MIN, INT32_MAX));
}

#define MP_TABLE_ENTRY(function) decltype(&operators::function) function = &operators::function
struct Table {
  MP_TABLE_ENTRY(pool_gradient_is_channels_last);
  MP_TABLE_ENTRY(max_pool);
  MP_TABLE_ENTRY(max_pool_backward);
  MP_TABLE_ENTRY(max_pool_select);
  MP_TABLE_ENTRY(avg_pool);
  MP_TABLE_ENTRY(avg_pool_backward);
  MP_TABLE_ENTRY(lp_pool);
  MP_TABLE_ENTRY(lp_pool_backward);
  MP_TABLE_ENTRY(max_unpool);
  MP_TABLE_ENTRY(roi_gradient_is_channels_last);
  MP_TABLE_ENTRY(roi_forward);
  MP_TABLE_ENTRY(roi_backward);
  MP_TABLE_ENTRY(scatter_reduce);
  MP_TABLE_ENTRY(scatter_backward);
  MP_TABLE_ENTRY(accumulate_at);
  MP_TABLE_ENTRY(gather_rows);
  MP_TABLE_ENTRY(sort_edges);
  MP_TABLE_ENTRY(reverse_edges);
  MP_TABLE_ENTRY(aggregate);
  MP_TABLE_ENTRY(aggregate_extremes);
  MP_TABLE_ENTRY(cuda_obstacle);
};
#undef MP_TABLE_ENTRY

}  // namespace millpond::operators
