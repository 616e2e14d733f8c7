// Turns a fuzzer's bytes into choices and tensors.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <vector>

#include "core/dtype.h"

namespace millpond::fuzz {

class Draw {
 public:
  Draw(const std::uint8_t* bytes, std::size_t count) : next_(bytes), end_(bytes + count) {}

  Long between(Long low, Long high) {
    const Long first = byte();
    return low + (high - low < 256 ? first : first << 8 | byte()) % (high - low + 1);
  }
  // False once the bytes run out, so that a short input is a valid call.
  bool one_in(Long chances) { return between(0, chances - 1) == chances - 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<Long>(choices.size()) - 1)];
  }

  // Now and then a value that a careless check would let through.
  Long mostly(Long low, Long high) {
    if (!one_in(64)) return between(low, high);
    return pick<Long>({0, -1, 255, 256, 257, 1 << 24, 1 << 30, INT32_MAX, Long{1} << 32, INT64_MAX, INT64_MIN});
  }

  DType dtype() { return static_cast<DType>(one_in(4) ? between(0, 5) : between(6, 9)); }
  // On both sides of each vector's length.
  Long channels() { return one_in(3) ? between(14, 70) : between(1, 9); }

 private:
  std::uint8_t byte() { return next_ < end_ ? *next_++ : 0; }

  const std::uint8_t *next_, *end_;
};

// Its memory ends with its last element, so that a sanitizer sees any access beyond.
struct Tensor {
  // Any order of axes, gaps and offset. An input may also repeat its elements.
  Tensor(Draw& draw, const Dims& shape, DType dtype, bool is_input = false);
  Tensor(const Dims& shape, DType dtype);
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  [[nodiscard]] Long stored() const { return static_cast<Long>(memory.size() / size_of(view.dtype)); }
  void set(Long at, double value);
  // Integers from `low` to `high`, which add exactly in any order, and if asked a few NaNs and infinities.
  void fill(Draw& draw, Long low, Long high, bool may_be_special = false);

  std::vector<char> memory;
  TensorView view;
};

inline Long volume(const Dims& shape) {
  double count = 1;
  for (const Long length : shape) count *= static_cast<double>(greater<Long>(length, 1));
  return static_cast<Long>(lesser(count, 1e18));
}

// Larger problems would only slow the search.
inline constexpr Long kMostElements = 60000;

}  // namespace millpond::fuzz
