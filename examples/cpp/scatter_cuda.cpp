// A scatter sum and its gradient on a CUDA stream, with a workspace that the caller owns.
#include <cuda_runtime.h>
#include <millpond/scatter.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

namespace mp = millpond;

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
  std::exit(1);
}

void check(const mp::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "%s\n", status.message().c_str());
  std::exit(1);
}

template <class T>
mp::TensorView upload(const std::vector<T>& values, mp::DType dtype, const mp::Dims& shape) {
  void* data = nullptr;
  check(cudaMalloc(&data, values.size() * sizeof(T)));
  check(cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return {data, dtype, shape, mp::contiguous_strides(shape)};
}

int main() {
  constexpr std::size_t kWorkspaceBytes = 1 << 20;
  void* workspace = nullptr;
  cudaStream_t stream = nullptr;
  check(cudaMalloc(&workspace, kWorkspaceBytes));
  check(cudaStreamCreate(&stream));
  mp::Context context;
  context.device = mp::DeviceType::kCuda;
  context.stream = stream;
  context.workspace = [&](std::size_t bytes) { return bytes <= kWorkspaceBytes ? workspace : nullptr; };

  const mp::TensorView table = upload<float>({0, 0, 0, 0}, mp::DType::kFloat32, {2, 2});
  const mp::TensorView rows = upload<float>({1, 2, 3, 4, 5, 6}, mp::DType::kFloat32, {3, 2});
  const mp::TensorView index = upload<int>({1, 0, 1}, mp::DType::kInt32, {3, 1});
  check(mp::scatter_reduce(context, table, index, rows, {}, table));
  check(mp::scatter_src_backward(context, table, index, {}, {}, rows));
  check(mp::check_errors());

  std::vector<float> result(6);
  check(cudaMemcpy(result.data(), rows.data, result.size() * sizeof(float), cudaMemcpyDeviceToHost));
  std::printf("the first row's group sums to %g %g\n", result[0], result[1]);
  return result == std::vector<float>{6, 8, 3, 4, 6, 8} ? 0 : 1;
}
