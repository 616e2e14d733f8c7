// Which kernel runs on the CPU.
#include "core/choice.h"
#include "runtime/cpu/launcher.h"
#include "scatter/launches.h"

namespace millpond::scatter {
namespace {

constexpr Rule<Problem> kRules[] = {
    {"portable", always, always, run_portable<cpu::Launcher>, "handles every valid problem"},
};

}  // namespace

void run_on(OnCpu /*device*/, const Context& context, const Problem& problem) {
  choose_and_run(kRules, context, problem);
}

bool sorts_on(OnCpu /*device*/, const Problem& /*problem*/) { return true; }

}  // namespace millpond::scatter
