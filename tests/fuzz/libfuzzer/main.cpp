// libFuzzer's entry point, built once for each family.
#include "../agree.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t count) {
  millpond::fuzz::Draw draw(bytes, count);
  millpond::fuzz::MILLPOND_FUZZ_FAMILY(draw);
  return 0;
}
