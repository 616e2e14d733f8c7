#include "core/workspace.h"

#include <cstdint>

namespace millpond {

void* ask_for_workspace(const Context& context, std::size_t bytes) {
  if (context.dry_run != nullptr) context.dry_run->workspace_bytes = greater(context.dry_run->workspace_bytes, bytes);
  if (context.dry_run != nullptr || bytes == 0) return nullptr;
  void* memory = context.workspace ? context.workspace(bytes) : nullptr;
  if (memory == nullptr)
    fail(StatusCode::kWorkspaceTooSmall, "the workspace is too small: this call needs ", bytes, " bytes");
  require(reinterpret_cast<std::uintptr_t>(memory) % 16 == 0, "the workspace is at address ", memory,
          ", but must be aligned to 16 bytes");
  return memory;
}

}  // namespace millpond
