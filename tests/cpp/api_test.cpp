// What only a C++ caller sees: statuses, the workspace and its own threads. The Python tests cover the arithmetic.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "core/dtype.h"
#include "millpond/graph.h"
#include "millpond/pool.h"
#include "millpond/roi.h"
#include "millpond/scatter.h"
#include "runtime/cpu/threads.h"

namespace millpond {
namespace {

// Exactly as large as its shape, so that a sanitizer sees any access beyond it.
template <class T>
struct Tensor {
  explicit Tensor(const Dims& shape, T fill = {})
      : shape(shape), values(std::accumulate(shape.begin(), shape.end(), Long{1}, std::multiplies<>()), fill) {}
  TensorView view() { return {values.data(), dtype_of<T>(), shape, contiguous_strides(shape)}; }

  Dims shape;
  std::vector<T> values;
};

template <class T>
Tensor<T> random_tensor(const Dims& shape, float limit) {
  std::mt19937 generator(shape[0]);
  Tensor<T> tensor(shape);
  for (T& value : tensor.values) value = static_cast<T>(std::uniform_real_distribution<float>(0, limit)(generator));
  return tensor;
}

class Api : public testing::Test {
 protected:
  Api() {
    context.workspace = [this](std::size_t bytes) { return (scratch = std::vector<char>(bytes)).data(); };
  }

  Context context;
  std::vector<char> scratch;
};

// Runs the ranges one item at a time, backwards.
void backwards(std::int64_t begin, std::int64_t end, std::int64_t /*grain*/,
               void (*body)(std::int64_t, std::int64_t, void*), void* state) {
  for (; end > begin; --end) body(end - 1, end, state);
}

TEST_F(Api, ChannelsLastPoolingNeedsNoWorkspace) {
  const Dims shape = {1, 64, 40, 40};
  Tensor<float> input = random_tensor<float>(shape, 1);
  const auto pooled = [&](const Context& given) {
    Tensor<float> output(shape);
    const auto view = [&](Tensor<float>& tensor) {
      return TensorView{tensor.values.data(), DType::kFloat32, shape, channels_last_strides(shape)};
    };
    PoolWindows windows;
    windows.kernel_size = {9};
    windows.stride = {1};
    windows.padding = {4};
    EXPECT_TRUE(max_pool(given, view(input), windows, view(output)).ok());
    return output.values;
  };
  EXPECT_EQ(pooled(Context{}), pooled(context));
}

TEST_F(Api, ErrorsNameTheOperatorTheArgumentAndTheRule) {
  Tensor<float> input({1, 4, 4});
  Tensor<float> output({1, 2, 2}, 7);
  PoolWindows windows;
  windows.kernel_size = {3};
  windows.padding = {1, 2};
  const Status status = max_pool(context, input.view(), windows, output.view());
  EXPECT_EQ(status.code(), StatusCode::kInvalidArgument);
  EXPECT_EQ(status.message(),
            "max_pool: padding[1] is 2, but must be at most 1 (half of kernel_size[1] = 3, rounded down)");
  EXPECT_EQ(output.values, std::vector<float>(4, 7));
}

TEST_F(Api, AMissingWorkspaceIsRefusedWithItsSize) {
  Tensor<float> map({1, 1, 4, 4});
  Tensor<float> boxes({3, 5});
  Tensor<float> output({3, 1, 2, 2}, 7);
  const Status status = roi_forward({}, {map.view()}, boxes.view(), {}, output.view());
  EXPECT_EQ(status.code(), StatusCode::kWorkspaceTooSmall);
  EXPECT_EQ(output.values, std::vector<float>(12, 7));
  ASSERT_TRUE(roi_forward(context, {map.view()}, boxes.view(), {}, output.view()).ok());
  EXPECT_NE(status.message().find(std::to_string(scratch.size()) + " bytes"), std::string::npos);
}

TEST_F(Api, ABadIndexLeavesAnInPlaceTargetAlone) {
  Tensor<float> table({3}, 1);
  Tensor<float> src({2}, 5);
  Tensor<Long> index({2});
  index.values[1] = 3;
  const Status status = scatter_reduce(context, table.view(), index.view(), src.view(), {}, table.view());
  EXPECT_EQ(status.code(), StatusCode::kIndexOutOfRange);
  EXPECT_EQ(table.values, std::vector<float>(3, 1));
}

TEST_F(Api, NegativeStridesAreRefused) {
  Tensor<float> input({1, 4});
  Tensor<float> output({1, 2});
  TensorView reversed = input.view();
  reversed.strides[1] = -1;
  PoolWindows windows;
  windows.rank = 1;
  windows.kernel_size = {2};
  EXPECT_EQ(avg_pool(context, reversed, windows, {}, output.view()).code(), StatusCode::kInvalidArgument);
}

TEST_F(Api, AHugeStrideIsRefusedEvenIfItIsNeverTaken) {
  Tensor<Long> index({0, 1});
  for (const Dims& shape : {Dims{3, 0}, Dims{1, 2}}) {
    Tensor<float> table(shape);
    Tensor<float> src({0, shape[1]});
    TensorView wild = table.view();
    wild.strides[0] = INT64_MIN;
    EXPECT_EQ(scatter_reduce(context, wild, index.view(), src.view(), {}, wild).code(), StatusCode::kInvalidArgument);
  }
}

TEST_F(Api, TheDivisionOfWorkDoesNotShow) {
  auto map = random_tensor<float>({2, 12, 40, 50}, 1);
  auto boxes = random_tensor<float>({90, 5}, 45);
  for (int box = 0; box < 90; ++box) boxes.values[5 * box] = box % 2;
  auto index = random_tensor<int>({2, 12, 40, 50}, 3);
  PoolWindows windows;
  windows.kernel_size = {3};
  windows.stride = windows.padding = {1};
  ScatterParams along_rows;
  along_rows.dim = 2;

  const auto run_all = [&] {
    Tensor<float> pooled(map.shape);
    Tensor<float> bins({90, 12, 5, 5});
    Tensor<float> spread(map.shape);
    EXPECT_TRUE(avg_pool(context, map.view(), windows, {}, pooled.view()).ok());
    EXPECT_TRUE(roi_forward(context, {pooled.view()}, boxes.view(), {}, bins.view()).ok());
    EXPECT_TRUE(roi_backward(context, bins.view(), boxes.view(), {}, {spread.view()}).ok());
    EXPECT_TRUE(scatter_reduce(context, pooled.view(), index.view(), spread.view(), along_rows, pooled.view()).ok());
    return pooled.values;
  };
  const std::vector<float> on_own_threads = run_all();
  context.parallel_for = backwards;
  EXPECT_EQ(run_all(), on_own_threads);
  EXPECT_GT(*std::max_element(on_own_threads.begin(), on_own_threads.end()), 2) << "nothing was summed";
}

TEST_F(Api, ADryRunNamesTheKernelAndItsWorkspaceAndWritesNothing) {
  Tensor<float> input = random_tensor<float>({1, 16, 40, 40}, 1);
  Tensor<float> output({1, 16, 28, 28});
  const std::vector<float> before = output.values;
  PoolWindows windows;
  windows.kernel_size = {13};
  windows.stride = {1};
  DryRun with;
  context.dry_run = &with;
  ASSERT_TRUE(max_pool(context, input.view(), windows, output.view()).ok());
  EXPECT_STREQ(with.kernels.at(0).kernel, "slide_tiles");
  EXPECT_GT(with.workspace_bytes, 0U);

  DryRun without;
  context.dry_run = &without;
  context.workspace = nullptr;
  const auto channels_last = [](TensorView view) { return view.strides = channels_last_strides(view.shape), view; };
  ASSERT_TRUE(max_pool(context, channels_last(input.view()), windows, channels_last(output.view())).ok());
  EXPECT_STREQ(without.kernels.at(0).kernel, "gather_channels");
  EXPECT_EQ(without.workspace_bytes, 0U);
  EXPECT_EQ(output.values, before);
}

TEST_F(Api, MessagesPassBothWays) {
  Tensor<std::int64_t> source({3});
  Tensor<std::int64_t> target({3});
  source.values = {1, 0, 1};
  target.values = {2, 2, 0};
  Tensor<int> by_target({sorted_edges_length(3, 3)});
  Tensor<int> by_source({sorted_edges_length(3, 2)});
  ASSERT_TRUE(sort_edges(context, source.view(), target.view(), 2, 3, by_target.view()).ok());
  Edges edges{2, 3, by_target.view()};

  Tensor<float> x({2});
  Tensor<float> weight({3});
  Tensor<float> out({3});
  x.values = {10, 100};
  weight.values = {1, 2, 3};
  const AggregateParams params{Reduce::kMean, weight.view()};
  ASSERT_TRUE(aggregate(context, x.view(), edges, params, out.view()).ok());
  EXPECT_EQ(out.values, (std::vector<float>{300, 0, 60}));

  Tensor<float> grad({3}, 1);
  EXPECT_FALSE(aggregate_x_backward(context, grad.view(), edges, params, {}, x.view()).ok());
  ASSERT_TRUE(reverse_edges(context, edges, by_source.view()).ok());
  edges.by_source = by_source.view();
  ASSERT_TRUE(aggregate_x_backward(context, grad.view(), edges, params, {}, x.view()).ok());
  EXPECT_EQ(x.values, (std::vector<float>{1, 3.5}));
}

TEST_F(Api, ACallersPoolIsAskedForNoMoreRangesThanThereMayBeThreads) {
  static Long most_ranges = 0;
  context.parallel_for = [](Long begin, Long end, Long grain, void (*body)(Long, Long, void*), void* state) {
    most_ranges = std::max(most_ranges, ceil_div(end - begin, grain));
    body(begin, end, state);
  };
  Tensor<float> input = random_tensor<float>({1, 1, 2048, 2048}, 1);
  Tensor<float> output({1, 1, 2048, 2048});
  PoolWindows windows;
  windows.kernel_size = {1};
  ASSERT_TRUE(lp_pool(context, input.view(), windows, 2, output.view()).ok());
  EXPECT_LE(most_ranges, cpu::most_threads());
  EXPECT_EQ(most_ranges > 0, cpu::most_threads() > 1);
}

}  // namespace
}  // namespace millpond
