#include "operators/frame.h"

#include <sys/mman.h>

#include <memory>
#include <numeric>

#include "core/checks.h"

namespace millpond::operators {
namespace {

// Fresh memory faults in a page at a time, which takes longer than most kernels take to fill it. NumPy asks the same.
void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = 2 << 20;
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace

TensorView allocate(Caller& caller, Result result, const Dims& shape, const Dims& strides, DType dtype) {
  const Long count = count_elements("the result", shape);
  const TensorView fresh = caller.allocate(result, shape, strides, dtype);
  if (caller.context.device == DeviceType::kCpu && caller.context.dry_run == nullptr) {
    prefer_huge_pages(fresh.data, count * size_of(dtype));
  }
  return fresh;
}

void* allocate_workspace(Caller& caller, std::size_t bytes) {
  return allocate(caller, Result::kWorkspace, {static_cast<Long>(bytes)}, DType::kUInt8).data;
}

bool looks_channels_last(const ConstTensorView& tensor) {
  if (tensor.shape.size() < 3 || tensor.strides[1] == 0) return false;
  Long spanned = tensor.strides[1] * tensor.shape[1];
  for (int axis = tensor.shape.size() - 1; axis > 1; --axis) {
    if (tensor.strides[axis] < spanned) return false;
    spanned = tensor.strides[axis] * tensor.shape[axis];
  }
  return tensor.shape[0] > 0 && tensor.strides[0] >= spanned && spanned != tensor.strides[1];
}

Dims with_output_size(Dims before, const Dims& output_size) {
  for (const Long length : output_size) {
    require(length >= 0, "output_size holds ", length, ", but may not be negative");
    before.push_back(length);
  }
  return before;
}

bool is_large(const Dims& shape) {
  return std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies<double>()) >= 1 << 24;
}

const char* cuda_obstacle(Caller& caller) {
  const char* obstacle = nullptr;
  as_operator(caller, "millpond", [&] { obstacle = cuda::obstacle_in_this_build(caller.context.device_index); });
  return obstacle;
}

}  // namespace millpond::operators
