// Max pooling and its gradient on the CPU.
#include <millpond/pool.h>

#include <cstdint>
#include <cstdio>
#include <vector>

namespace mp = millpond;

mp::TensorView view(void* data, mp::DType dtype, const mp::Dims& shape) {
  return {data, dtype, shape, mp::contiguous_strides(shape)};
}

int main() {
  std::vector<float> input = {1, 5, 2, 0, 3, 4, 8, 7};
  std::vector<float> output(2);
  std::vector<float> grad_input(8);
  std::vector<std::uint8_t> winners(2);
  const mp::TensorView y = view(output.data(), mp::DType::kFloat32, {1, 1, 2});
  const mp::TensorView positions = view(winners.data(), mp::DType::kUInt8, y.shape);

  const mp::Context context;
  mp::PoolWindows windows;
  windows.kernel_size = {2};
  mp::Status status = mp::max_pool(context, view(input.data(), y.dtype, {1, 2, 4}), windows, y, positions);
  if (status.ok()) {
    status = mp::max_pool_backward(context, y, positions, windows, view(grad_input.data(), y.dtype, {1, 2, 4}));
  }
  if (!status.ok()) {
    std::fprintf(stderr, "%s\n", status.message().c_str());
    return 1;
  }
  std::printf("maxima %g %g\n", output[0], output[1]);
  return grad_input == std::vector<float>{0, 5, 0, 0, 0, 0, 8, 0} ? 0 : 1;
}
