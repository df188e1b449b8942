// Tests the YAML parser's line endings, error messages and limits.
#include "compress/recipe/yaml.h"

#include "base/strings.h"
#include "support/scratch.h"

namespace shardfit::test {
namespace {

using testing::HasSubstr;

std::string yaml_refusal(std::string_view text) {
  return error_of([&] { parse_yaml(text, "r.yaml"); });
}

TEST(Yaml, TakesEveryLineEndAndAByteOrderMark) {
  for (const char* line_end : {"\n", "\r\n", "\r"}) {
    for (const char* mark : {"", "\xEF\xBB\xBF"}) {
      const std::string text = mark + join({"a: # b", "", "  - 1", "  - c", ""}, line_end);
      EXPECT_EQ(parse_yaml(text, "r.yaml").dump(), R"({"a":[1,"c"]})");
    }
  }
}

TEST(Yaml, NamesTheSpacesThatBreakIt) {
  EXPECT_THAT(yaml_refusal("a:\u00A01\nb: 2\n"), HasSubstr("no-break spaces"));
  EXPECT_THAT(yaml_refusal("a:\n\tb: 1\n\tc: [\n"), HasSubstr("not tabs"));
}

TEST(Yaml, NestsAsDeepAsJson) {
  const std::string deepest = std::string(128, '[') + "1" + std::string(128, ']');
  EXPECT_EQ(parse_yaml(deepest, "r.yaml").dump(), deepest);
  EXPECT_THAT(yaml_refusal(std::string(129, '[') + std::string(129, ']')),
              HasSubstr("deeper than 128"));
}

// Reading to the end would find the quote that is never closed.
TEST(Yaml, StopsReadingAtTheLimitOnNodes) {
  for (const auto& [start, item] : {std::pair{"[", "x,"}, {"", "- x\n"}, {"", "x:\n"}}) {
    std::string text = start;
    for (int i = 0; i < 1'000'100; ++i) text += item;
    EXPECT_THAT(yaml_refusal(text + "- \"\\"), HasSubstr("limit of 1000000 nodes"));
  }
}

}  // namespace
}  // namespace shardfit::test
