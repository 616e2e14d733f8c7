// What the fuzzers hold every call to: it is refused and writes nothing, or it agrees with the portable kernel.
#pragma once

#include <functional>
#include <string_view>

#include "draw.h"
#include "millpond/context.h"

namespace millpond::fuzz {

using Operation = std::function<Status(const Context&)>;

// Runs `operation` on the portable kernel, then on a drawn kernel of the family, instruction set and workspace. Aborts
// if they differ by more than rounding on terms as large as `scale`. Returns whether `outputs` now hold a result.
bool agrees(Draw& draw, std::string_view family, const std::vector<Tensor*>& outputs, double scale,
            const Operation& operation);

// How many calls so far were compared after a tuned kernel ran.
Long tuned_calls();

void fuzz_graph(Draw& draw);
void fuzz_pool(Draw& draw);
void fuzz_roi(Draw& draw);
void fuzz_scatter(Draw& draw);

}  // namespace millpond::fuzz
