// How a kernel reports a bad index without ending the CUDA context.
#pragma once

#include "core/portable/dialect.h"
#include "millpond/context.h"

namespace millpond::cuda {

// One per device, in pinned host memory, so the host reads it without waiting.
struct FaultRecord {
  Fault fault;
  int operator_id;  // 0 while all is well. Written last.
};

struct FaultFlag {
  FaultRecord* record;  // Null in a captured graph, which has no next call to raise from.
  int* claimed;         // On the device. The first thread to set it writes the record.
  int operator_id;
};

FaultFlag fault_flag(const Context& context);

MP_FN void report_fault([[maybe_unused]] FaultFlag flag, [[maybe_unused]] Fault fault) {
#ifdef __CUDA_ARCH__
  if (flag.record == nullptr) __trap();
  if (atomicExch(flag.claimed, 1) != 0) return;
  flag.record->fault = fault;
  __threadfence_system();
  flag.record->operator_id = flag.operator_id;
#endif
}

}  // namespace millpond::cuda
