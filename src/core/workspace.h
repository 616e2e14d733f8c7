// Scratch memory. One routine both measures it and divides it, so the two cannot disagree.
#pragma once

#include <cstddef>
#include <cstdint>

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

// Runs `divide(Carver&)` once to measure and, if it took anything and this is no dry run, again on the caller's memory.
template <class Divide>
void carve_workspace(const Context& context, Divide&& divide) {
  Carver measure;
  divide(measure);
  if (context.dry_run != nullptr) {
    context.dry_run->workspace_bytes = greater(context.dry_run->workspace_bytes, measure.used());
    return;
  }
  if (measure.used() == 0) return;
  void* memory = context.workspace ? context.workspace(measure.used()) : nullptr;
  if (memory == nullptr) {
    fail(StatusCode::kWorkspaceTooSmall, "the workspace is too small: this call needs ", measure.used(), " bytes");
  }
  require(reinterpret_cast<std::uintptr_t>(memory) % 16 == 0, "the workspace is at address ", memory,
          ", but must be aligned to 16 bytes");
  Carver carver(memory);
  divide(carver);
}

}  // namespace millpond
