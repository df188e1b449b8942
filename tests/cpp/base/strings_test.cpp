// Tests the string helpers.
#include "base/strings.h"

#include "base/error.h"
#include "support/scratch.h"

namespace shardfit::test {
namespace {

using testing::ElementsAre;

TEST(Strings, SplitKeepsEmptyParts) {
  EXPECT_THAT(split(",a,,b", ','), ElementsAre("", "a", "", "b"));
  EXPECT_THAT(split("", ','), ElementsAre(""));
  EXPECT_EQ(join({"", "a", ""}, ", "), ", a, ");
}

TEST(Strings, AnIntegerIsTheWholeText) {
  EXPECT_EQ(parse_integer("-12"), -12);
  for (const char* text : {"", "1 ", "1.0", "max", "9223372036854775808"}) {
    EXPECT_EQ(parse_integer(text), std::nullopt) << text;
  }
}

TEST(Strings, PrintableEscapesControlCharacters) {
  EXPECT_EQ(printable("é\x1b[2J\n"), "é\\x1b[2J\\x0a");
  EXPECT_EQ(printable("caf\xe9"), "caf\\xe9");
}

TEST(Strings, QuoteCutsBetweenCharacters) {
  std::string start = "a";
  for (int i = 0; i < 99; ++i) start += "é";
  EXPECT_EQ(quote(start + "ééé"), "'" + start + "...'");
}

TEST(Strings, AnEmptyVariableIsUnset) {
  const ScopedVariable set("SHARDFIT_TEST_SET", "1");
  const ScopedVariable empty("SHARDFIT_TEST_EMPTY", "");
  EXPECT_EQ(environment("SHARDFIT_TEST_SET"), "1");
  EXPECT_EQ(environment("SHARDFIT_TEST_EMPTY"), std::nullopt);
}

}  // namespace
}  // namespace shardfit::test
