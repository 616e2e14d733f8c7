#include "draw.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "core/checks.h"

namespace millpond::fuzz {
namespace {

constexpr char kUnwritten = 1;  // A finite value in every dtype.

}  // namespace

Tensor::Tensor(const Dims& shape, DType dtype) : view{nullptr, dtype, shape, contiguous_strides(shape)} {
  memory.assign(extent_of(view) * size_of(dtype), kUnwritten);
  view.data = memory.data();
}

Tensor::Tensor(Draw& draw, const Dims& shape, DType dtype, bool is_input) : view{nullptr, dtype, shape, shape} {
  std::vector<int> order(shape.size());  // From the fastest axis.
  std::iota(order.rbegin(), order.rend(), 0);
  const Long layout = draw.between(0, 7);
  if (layout >= 4 && shape.size() > 2) std::rotate(order.begin(), order.end() - 2, order.end() - 1);
  if (layout == 3) std::shuffle(order.begin(), order.end(), std::minstd_rand(draw.between(1, 255)));
  const bool is_odd = draw.one_in(4);
  Long stride = is_odd ? draw.between(1, 2) : 1;
  for (const int axis : order) {
    view.strides[axis] = is_odd && is_input && draw.one_in(4) ? 0 : stride;
    stride = stride * greater<Long>(shape[axis], 1) + (is_odd ? draw.between(0, 2) : 0);
  }
  const Long offset = is_odd ? draw.between(0, 3) : 0;
  memory.assign((offset + extent_of(view)) * size_of(dtype), kUnwritten);
  view.data = memory.data() + offset * size_of(dtype);
  if (shape.size() > 0 && draw.one_in(256)) view.strides[0] = draw.pick<Long>({-1, INT64_MAX, INT64_MIN});
}

void Tensor::set(Long at, double value) {
  with_type(view.dtype, [&](auto element) {
    using T = decltype(element);
    element = narrow<T>(static_cast<Wide<T>>(value));
    std::memcpy(&memory[at * sizeof(T)], &element, sizeof(T));
  });
}

void Tensor::fill(Draw& draw, Long low, Long high, bool may_be_special) {
  std::minstd_rand generator(draw.between(1, 255));
  const bool is_special = may_be_special && is_float(view.dtype) && draw.one_in(4);
  for (Long at = 0; at < stored(); ++at) {
    const double special[] = {NAN, INFINITY, -INFINITY, -0.0};
    const auto number = static_cast<Long>(generator() >> 4);
    set(at,
        is_special && number % 37 == 0 ? special[number % 4] : static_cast<double>(low + number % (high - low + 1)));
  }
}

}  // namespace millpond::fuzz
