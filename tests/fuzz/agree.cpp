#include "agree.h"

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <utility>

#include "core/catalogue.h"
#include "runtime/cpu/isa.h"

namespace millpond::fuzz {
namespace {

using Memories = std::vector<std::vector<char>>;

Long compared = 0;
std::string_view running;

template <class... Parts>
void expect(bool holds, const Parts&... parts) {
  if (holds) return;
  ((std::cerr << "kernel " << running << " on " << cpu::name_of(cpu::best_isa()) << ": ") << ... << parts) << '\n';
  std::abort();
}

Memories contents_of(const std::vector<Tensor*>& tensors) {
  Memories memories;
  memories.reserve(tensors.size());
  for (const Tensor* tensor : tensors) memories.push_back(tensor->memory);
  return memories;
}

void restore(const std::vector<Tensor*>& tensors, const Memories& memories) {
  for (std::size_t at = 0; at < tensors.size(); ++at)
    std::copy(memories[at].begin(), memories[at].end(), tensors[at]->memory.begin());
}

// After a dry run, which must foretell its workspace.
Status run_with(std::string_view kernel, std::size_t most_workspace, const Operation& operation) {
  DryRun foretold;
  std::size_t asked = 0;
  std::vector<char> workspace;
  Context context;
  context.workspace = [&](std::size_t bytes) -> void* {
    expect(std::exchange(asked, bytes) == 0, "the workspace was asked for twice");
    if (bytes > most_workspace) return nullptr;
    workspace.assign(bytes, -1);
    return workspace.data();
  };
  force_kernel(kernel);
  context.dry_run = &foretold;
  const bool is_accepted = operation(context).ok();
  expect(asked == 0, "a dry run asked for workspace");
  running = foretold.kernels.empty() ? "portable" : foretold.kernels[0].kernel;
  context.dry_run = nullptr;
  Status status = operation(context);
  force_kernel("");
  expect(is_accepted || !status.ok(), "only the dry run refused");
  expect(!status.ok() || asked == foretold.workspace_bytes, "it asked for ", asked, " bytes, not ",
         foretold.workspace_bytes);
  return status;
}

std::string_view draw_kernel(Draw& draw, std::string_view family) {
  std::vector<std::string_view> kernels;
  for (const Listed& entry : catalogue()) {
    if (entry.family == family && entry.device == "cpu" && entry.kernel != "portable") kernels.push_back(entry.kernel);
  }
  return kernels[draw.between(0, static_cast<Long>(kernels.size()) - 1)];
}

template <class T>
void expect_close(const Tensor& tensor, const std::vector<char>& reference, double scale) {
  const double rounding = sizeof(T) == 2 ? 0x1p-7 : sizeof(T) == 4 ? 1e-5 : 1e-12;
  for (Long at = 0; at < tensor.stored(); ++at) {
    T ours;
    T theirs;
    std::memcpy(&ours, &tensor.memory[at * sizeof(T)], sizeof(T));
    std::memcpy(&theirs, &reference[at * sizeof(T)], sizeof(T));
    const auto a = static_cast<double>(widen(ours));
    const auto b = static_cast<double>(widen(theirs));
    const bool is_near = Scalar<T>::kIsFloat && std::isfinite(b) &&
                         std::abs(a - b) <= rounding * std::abs(b) + lesser(rounding, 1e-5) * scale;
    expect(widen(ours) == widen(theirs) || is_near || (std::isnan(a) && std::isnan(b)), "element ", at, " is ", a,
           ", but the portable kernel gives ", b);
  }
}

}  // namespace

Long tuned_calls() { return compared; }

bool agrees(Draw& draw, std::string_view family, const std::vector<Tensor*>& outputs, double scale,
            const Operation& operation) {
  constexpr std::size_t kPlenty = 64 << 20;
  const Memories before = contents_of(outputs);
  const Status expected = run_with("portable", kPlenty, operation);
  const Memories reference = contents_of(outputs);
  expect(expected.ok() || reference == before, "it wrote before it refused: ", expected.message());
  restore(outputs, before);

  cpu::limit_isa(draw.pick({"", "avx2", "baseline"}));
  const std::string_view kernel = draw.one_in(2) ? draw_kernel(draw, family) : "";
  const Status status = run_with(kernel, draw.one_in(32) ? draw.between(0, 9999) : kPlenty, operation);
  expect(status.ok() || contents_of(outputs) == before, "it wrote before it refused: ", status.message());
  if (status.code() != StatusCode::kWorkspaceTooSmall && expected.code() != StatusCode::kWorkspaceTooSmall) {
    expect(status.code() == expected.code(), "'", status.message(), "' differs from '", expected.message(), "'");
  }
  const bool has_result = status.ok() && expected.ok();
  for (std::size_t at = 0; has_result && at < outputs.size(); ++at) {
    with_type(outputs[at]->view.dtype,
              [&](auto element) { expect_close<decltype(element)>(*outputs[at], reference[at], scale); });
  }
  compared += has_result && running != "portable" ? 1 : 0;
  cpu::limit_isa("");
  return has_result;
}

}  // namespace millpond::fuzz
