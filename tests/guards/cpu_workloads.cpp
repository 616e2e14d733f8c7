// Runs one small training step of each kind on the CPU, so that callgrind can count the instructions of each call.
#include <functional>
#include <iostream>
#include <numeric>
#include <random>
#include <vector>

#include "millpond/pool.h"
#include "millpond/roi.h"
#include "millpond/scatter.h"

using namespace millpond;

// Callgrind counts within this function, and writes its counts after each call.
extern "C" __attribute__((noinline)) bool counted_call(const std::function<Status()>& call) { return call().ok(); }

namespace {

std::vector<char> workspace(64 << 20);
Context context;

struct Tensor {
  Tensor(const Dims& shape, DType dtype, bool channels_last = false)
      : words(std::accumulate(shape.begin(), shape.end(), std::int64_t{2}, std::multiplies<>())),
        view{words.data(), dtype, shape, channels_last ? channels_last_strides(shape) : contiguous_strides(shape)} {
    std::minstd_rand generator(1);
    for (unsigned& word : words) word = 0x3c003c00 | (generator() & 0x03ff03ff);  // Normal in every float type.
  }

  std::vector<unsigned> words;
  TensorView view;
};

void count(const std::string& name, const std::function<Status()>& call) {
  std::cout << name << (counted_call(call) ? "\n" : " was refused\n");
}

void pool(const std::string& name, DType dtype, bool channels_last) {
  PoolWindows windows;
  windows.kernel_size = {3};
  windows.stride = {2};
  windows.padding = {1};
  const Tensor x({1, 32, 56, 56}, dtype, channels_last);
  const Tensor y({1, 32, 28, 28}, dtype, channels_last);
  const Tensor places(y.view.shape, DType::kUInt8, channels_last);
  count("max_pool " + name, [&] { return max_pool(context, x.view, windows, y.view, places.view); });
  count("max_pool_backward " + name, [&] { return max_pool_backward(context, y.view, places.view, windows, x.view); });
  count("avg_pool " + name, [&] { return avg_pool(context, x.view, windows, {}, y.view); });
  count("avg_pool_backward " + name, [&] { return avg_pool_backward(context, y.view, windows, {}, x.view); });
  windows.kernel_size = {2};
  windows.padding = {0};
  count("disjoint max_pool_backward " + name,
        [&] { return max_pool_backward(context, y.view, places.view, windows, x.view); });
  windows.kernel_size = {9};
  windows.stride = {1};
  windows.padding = {4};
  const Tensor same(x.view.shape, dtype, channels_last);
  count("wide max_pool " + name, [&] { return max_pool(context, x.view, windows, same.view); });
  windows.rule = WindowRule::kAdaptive;
  windows.output_size = {1};
  const Tensor global({1, 32, 1, 1}, dtype, channels_last);
  count("global_max_pool " + name, [&] { return max_pool(context, x.view, windows, global.view); });
}

void roi(const std::string& name, DType dtype, bool channels_last, RoiMethod method) {
  constexpr int kBoxes = 40;
  std::vector<float> corners;
  for (int box = 0; box < kBoxes; ++box) {
    const auto at = static_cast<float>(box);
    corners.insert(corners.end(), {0, at / 3, 12 - at / 4, 14 + at / 3, 17 + at / 4});
  }
  const ConstTensorView boxes(corners.data(), DType::kFloat32, {kBoxes, 5}, {5, 1});
  RoiParams params;
  params.method = method;
  const Tensor x({1, method == RoiMethod::kPsAlign ? 32 * 16 : 32, 30, 30}, dtype, channels_last);
  const Tensor y({kBoxes, 32, 4, 4}, dtype);
  const Tensor winners(y.view.shape, DType::kInt32);
  const auto record = method == RoiMethod::kPool ? std::optional(winners.view) : std::nullopt;
  count(name, [&] { return roi_forward(context, {x.view}, boxes, params, y.view, record); });
  count(name + " backward", [&] { return roi_backward(context, y.view, boxes, params, {x.view}, record); });
}

void scatter(const std::string& name, DType dtype, std::int64_t width, Reduce reduce) {
  Tensor index({4000, 1}, DType::kInt32);
  for (unsigned& word : index.words) word %= 300;
  const Tensor src({4000, width}, dtype);
  const Tensor grad_src(src.view.shape, dtype);
  const Tensor out({300, width}, dtype);
  const Tensor record({300 * width}, DType::kInt32);
  ScatterParams params;
  params.reduce = reduce;
  const ScatterSaved saved{record.view, src.view, out.view, std::nullopt};
  count(name, [&] { return scatter_reduce(context, out.view, index.view, src.view, params, out.view, record.view); });
  count(name + " backward",
        [&] { return scatter_src_backward(context, out.view, index.view, saved, params, grad_src.view); });
}

}  // namespace

int main() {
  context.workspace = [](std::size_t bytes) { return bytes <= workspace.size() ? workspace.data() : nullptr; };
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (const bool second : {false, true}) {
      const std::string form = name_of(dtype) + std::string(second ? " channels-last" : " contiguous");
      pool(form, dtype, second);
      roi("roi_align " + form, dtype, second, RoiMethod::kAlign);
      roi("roi_pool " + form, dtype, second, RoiMethod::kPool);
      roi("ps_roi_align " + form, dtype, second, RoiMethod::kPsAlign);
      const std::string rows = name_of(dtype) + std::string(second ? " wide" : " narrow");
      scatter("scatter_sum " + rows, dtype, second ? 64 : 1, Reduce::kSum);
      scatter("scatter_max " + rows, dtype, second ? 64 : 1, Reduce::kMax);
    }
  }
}
