// Scratch memory. One routine both measures it and divides it, so the two cannot disagree.
#pragma once

#include <cstddef>

#include "core/error.h"
#include "millpond/context.h"

namespace millpond {

class Carver {
 public:
  explicit Carver(void* memory = nullptr) : memory_(static_cast<char*>(memory)) {}

  // Null while measuring, and for a count of 0.
  template <class T>
  T* take(Long count) {
    T* piece = memory_ != nullptr && count > 0 ? reinterpret_cast<T*>(memory_ + used_) : nullptr;
    used_ += ceil_div(static_cast<std::size_t>(count) * sizeof(T), kAlignment) * kAlignment;
    return piece;
  }
  [[nodiscard]] std::size_t used() const { return used_; }

  struct Span {
    void* memory;
    std::size_t bytes;
  };
  [[nodiscard]] Span taken() const { return {memory_, used_}; }

 private:
  static constexpr std::size_t kAlignment = 256;
  char* memory_;
  std::size_t used_ = 0;
};

// The caller's memory. Null if no bytes are wanted, and in a dry run.
void* ask_for_workspace(const Context& context, std::size_t bytes);

// Runs `divide(Carver&)` once to measure and, if it took anything and this is no dry run, again on the caller's memory.
template <class Divide>
void carve_workspace(const Context& context, Divide&& divide) {
  Carver measure;
  divide(measure);
  void* memory = ask_for_workspace(context, measure.used());
  if (memory == nullptr) return;
  Carver carver(memory);
  divide(carver);
}

}  // namespace millpond
