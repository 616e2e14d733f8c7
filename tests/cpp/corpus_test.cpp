// Replays seeded inputs through the fuzzers, which abort on a finding. This also takes every tuned CPU kernel to the
// sanitizers and the emulators.
#include <gtest/gtest.h>

#include <array>

#include "../fuzz/agree.h"

namespace millpond::fuzz {
namespace {

void replay(void (*family)(Draw&)) {
  constexpr int kInputs = 1500;
  const Long before = tuned_calls();
  for (int seed = 0; seed < kInputs; ++seed) {
    std::mt19937 generator(seed);
    std::array<std::uint8_t, 400> bytes{};
    for (std::uint8_t& byte : bytes) byte = static_cast<std::uint8_t>(generator());
    Draw draw(bytes.data(), bytes.size());
    family(draw);
  }
  EXPECT_GT(tuned_calls() - before, kInputs / 3);
}

TEST(Corpus, Graph) { replay(fuzz_graph); }
TEST(Corpus, Pool) { replay(fuzz_pool); }
TEST(Corpus, Roi) { replay(fuzz_roi); }
TEST(Corpus, Scatter) { replay(fuzz_scatter); }

}  // namespace
}  // namespace millpond::fuzz
