#include "runtime/cpu/launcher.h"

namespace millpond::cpu {

void report_fault(FaultLog* log, Fault fault) {
  const std::lock_guard lock(log->mutex);
  if (!log->first || fault.position < log->first->position) log->first = fault;
}

void Launcher::raise_faults() const {
  if (faults_.first) fail(StatusCode::kIndexOutOfRange, describe(*faults_.first));
}

}  // namespace millpond::cpu
