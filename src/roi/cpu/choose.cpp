// Which kernel runs on the CPU.
#include "core/choice.h"
#include "roi/launches.h"
#include "runtime/cpu/launcher.h"

namespace millpond::roi {
namespace {

constexpr Rule<Problem> kRules[] = {
    {"portable", always, always, run_portable<cpu::Launcher>, "handles every valid problem"},
};

}  // namespace

void run_on(OnCpu /*device*/, const Context& context, const Problem& problem) {
  choose_and_run(kRules, context, problem);
}

}  // namespace millpond::roi
