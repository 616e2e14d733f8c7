// The names in every table of rules, so that a mistyped MILLPOND_KERNEL can be told from one that exists.
#pragma once

#include "core/choice.h"

namespace millpond {

void add_kernel_name(const char* kernel);

// Each file of rule tables holds one of these.
struct KernelNames {
  template <class... Tables>
  explicit KernelNames(const Tables&... tables) {
    (add(tables), ...);
  }

  template <class Table>
  static void add(const Table& table) {
    for (const auto& rule : table) add_kernel_name(rule.kernel);
  }
};

}  // namespace millpond
