#include "core/portable/scalar.h"

#include <gtest/gtest.h>

#include <cmath>

namespace millpond {
namespace {

// Every value round-trips, and each midpoint between neighbours goes to the even one.
template <class T>
void check_rounding(unsigned infinity_bits) {
  for (unsigned bits = 0; bits < infinity_bits; ++bits) {
    const float low = widen(T{static_cast<unsigned short>(bits)});
    const float high = widen(T{static_cast<unsigned short>(bits + 1)});
    ASSERT_EQ(narrow<T>(low).bits, bits);
    ASSERT_EQ(narrow<T>(-low).bits, bits | 0x8000);
    ASSERT_LT(rank_of(narrow<T>(low)), rank_of(narrow<T>(high)));
    if (std::isinf(high)) continue;
    const float middle = low + (high - low) / 2;
    ASSERT_EQ(narrow<T>(middle).bits, bits + bits % 2);
    ASSERT_EQ(narrow<T>(std::nextafter(middle, high)).bits, bits + 1);
    ASSERT_EQ(narrow<T>(std::nextafter(middle, low)).bits, bits);
  }
  EXPECT_TRUE(std::isnan(widen(narrow<T>(bit_cast<float>(0x7f800001)))));
  EXPECT_EQ(narrow<T>(3.4e38f).bits, infinity_bits);
  EXPECT_EQ(widen(narrow<T>(1.5f)), 1.5f);
}

TEST(Scalar, HalfRoundsToNearestEven) { check_rounding<Half>(0x7c00); }
TEST(Scalar, BFloat16RoundsToNearestEven) { check_rounding<BFloat16>(0x7f80); }

TEST(Scalar, ZerosTieAndNanIsHighest) {
  EXPECT_EQ(rank_of(-0.f), rank_of(0.f));
  EXPECT_GT(rank_of(-not_a_number()), rank_of(infinity()));
  EXPECT_LT(rank_of(-infinity()), rank_of(-1.f));
}

}  // namespace
}  // namespace millpond
