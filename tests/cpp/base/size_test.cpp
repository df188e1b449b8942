// Tests the parsing and formatting of byte sizes.
#include "shardfit/size.h"

#include <fmt/core.h>

#include <random>

#include "base/limits.h"
#include "support/scratch.h"

namespace shardfit::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

TEST(Size, ReadsEverySpelling) {
  const std::pair<const char*, uint64_t> cases[] = {{"0", 0},
                                                    {"1000", 1000},
                                                    {"12B", 12},
                                                    {"1KiB", kKiB},
                                                    {"64MiB", 64 * kMiB},
                                                    {"1.5GiB", 1536 * kMiB},
                                                    {"2TiB", 2048 * kGiB},
                                                    {"1KB", 1000},
                                                    {"5MB", 5'000'000},
                                                    {"8.2GB", 8'200'000'000},
                                                    {"1TB", 1'000'000'000'000},
                                                    {"1K", kKiB},
                                                    {"3M", 3 * kMiB},
                                                    {"2G", 2 * kGiB},
                                                    {"1T", 1024 * kGiB},
                                                    {" 8 gib ", 8 * kGiB},
                                                    {"1e9", 1'000'000'000}};
  for (const auto& [text, bytes] : cases) EXPECT_EQ(parse_size(text), bytes) << text;
}

TEST(Size, SmallBNeverMeansBits) {
  EXPECT_EQ(parse_size("8Gb"), 8'000'000'000);
  EXPECT_EQ(parse_size("8Gib"), 8 * kGiB);
}

TEST(Size, RefusesWhatIsNotASize) {
  for (const char* text : {"", "GiB", "-1", "-1GiB", "nan", "1,5GB", "1.2.3", "8Gbit", "1PiB",
                           "50%", "0x10", "1 G B", "1iB"}) {
    EXPECT_THAT(error_of([&] { parse_size(text); }),
                AllOf(HasSubstr(fmt::format("'{}' is not a size", text)), HasSubstr("GiB")));
  }
}

TEST(Size, RefusesAFractionOfAByte) {
  // Whoever writes "1.5" has forgotten the unit.
  for (const char* text : {"1.5", "0.4", "2.5B"}) {
    EXPECT_THAT(error_of([&] { parse_size(text); }), HasSubstr("is not a size")) << text;
  }
}

TEST(Size, NamesItsLimit) {
  EXPECT_EQ(parse_size("8192TiB"), uint64_t{1} << 53);
  for (const char* text : {"8193TiB", "18446744073709551616", "1e300", "inf"}) {
    EXPECT_THAT(error_of([&] { parse_size(text); }), HasSubstr("limit of 8192 TiB")) << text;
  }
}

TEST(Size, IsExactForWholeCountsInAnyLetterCase) {
  std::mt19937 random(1);
  for (int round = 0; round < 5000; ++round) {
    const uint64_t count = random() % 8000;
    const size_t power = random() % 4;
    const std::string_view suffix = std::array{"", "iB", "B"}[random() % 3];
    std::string text = fmt::format("{}{:{}}{}{}", count, "", random() % 2, "KMGT"[power], suffix);
    for (char& c : text) c = static_cast<char>(random() % 2 == 0 ? std::tolower(c) : c);
    uint64_t bytes = count;
    for (size_t i = 0; i <= power; ++i) bytes *= suffix == "B" ? 1000 : 1024;
    ASSERT_EQ(parse_size(text), bytes) << text;
  }
}

TEST(Size, FormatsInTheLargestUnit) {
  EXPECT_EQ(format_size(1023), "1023 B");
  EXPECT_EQ(format_size(1024), "1.0 KiB");
  EXPECT_EQ(format_size(269'060'552), "256.6 MiB");
  EXPECT_EQ(format_size(kGiB - 1), "1.0 GiB");
  EXPECT_EQ(format_size(uint64_t{1} << 52), "4096.0 TiB");
}

TEST(Size, ReadsWhatItPrintsWithinTheRounding) {
  std::mt19937_64 random(2);
  for (int round = 0; round < 5000; ++round) {
    const uint64_t bytes = random() >> (12 + random() % 52);
    const auto exact = static_cast<double>(bytes);
    // The printed count is at least 1 and has one decimal, so the error is at most 5%.
    ASSERT_NEAR(static_cast<double>(parse_size(format_size(bytes))), exact, 0.05 * exact);
  }
}

}  // namespace
}  // namespace shardfit::test
