// Tests Json and JsonField.
#include "base/json.h"

#include <fmt/core.h>

#include <cmath>
#include <random>

#include "support/scratch.h"

namespace shardfit::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

Json parse(std::string_view text) {
  return Json::parse(text, "f.json");
}

Json random_json(std::mt19937_64& random, int depth) {
  switch (random() % (depth > 0 ? 7 : 5)) {
    case 0:
      return nullptr;
    case 1:
      return random() % 2 == 0;
    case 2:
      return static_cast<int64_t>(random()) >> (random() % 64);
    case 3:
      return std::ldexp(static_cast<int64_t>(random()), static_cast<int>(random() % 2000) - 1100);
    case 4: {
      using namespace std::string_view_literals;
      constexpr std::array kPieces = {"a"sv, "\""sv, "\\"sv, "\n"sv, "\0"sv, "é"sv, "😀"sv, "}"sv};
      std::string text;
      while (random() % 5 != 0) text += kPieces[random() % kPieces.size()];
      return text;
    }
    case 5: {
      Json::Array items;
      while (random() % 4 != 0) items.push_back(random_json(random, depth - 1));
      return items;
    }
    default: {
      Json object = Json::Object();
      while (random() % 4 != 0) {
        const std::string key = std::to_string(random() % 20);
        object.set(key, random_json(random, depth - 1));
      }
      return object;
    }
  }
}

TEST(Json, SurvivesARoundTrip) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 1000; ++round) {
    const Json json = random_json(random, 4);
    const std::string text = json.dump(round % 2 == 0 ? -1 : 2);
    ASSERT_TRUE(parse(text) == json) << text;
  }
}

TEST(Json, ARepeatedKeyKeepsItsFirstPlaceAndLastValue) {
  EXPECT_EQ(parse(R"({"b": 1, "a": 2, "b": 3})").dump(), R"({"b":3,"a":2})");
}

TEST(Json, KeepsIntegersExactUpTo64Bits) {
  EXPECT_TRUE(parse("9223372036854775807") == Json(INT64_MAX));
  EXPECT_TRUE(parse("-9223372036854775808") == Json(INT64_MIN));
  EXPECT_TRUE(parse("9223372036854775808") == Json(0x1p63));
  EXPECT_TRUE(parse("1000000000000000019884624838656") == Json(1e30));
}

TEST(Json, PrintsValidJsonForAnyValue) {
  EXPECT_EQ(Json(Json::Array{NAN, INFINITY, "\xff"}).dump(), "[null,null,\"\uFFFD\"]");
}

TEST(Json, ReadsAFileAsWindowsSavesIt) {
  const ScratchFolder folder;
  const auto path = folder.write("f.json", "\xEF\xBB\xBF{\r\n\"a\": 1\r\n}\r\n");
  EXPECT_EQ(Json::read(path, 100).dump(), R"({"a":1})");
  EXPECT_THAT(error_of([&] { Json::read(path, 10); }), HasSubstr("limit of 10 B"));
}

TEST(Json, RefusesMalformedText) {
  using namespace std::string_view_literals;
  for (const std::string_view text : {""sv, "{"sv, "[1,]"sv, "{} {}"sv, "{'a': 1}"sv, "1e999"sv,
                                      "\"\xff\""sv, R"("\ud800")"sv, "{}\0x"sv}) {
    EXPECT_THAT(error_of([&] { parse(text); }), StartsWith("f.json is not valid JSON: ")) << text;
  }
}

TEST(Json, AnErrorCountsLinesOnlyInTextThatHasSeveral) {
  EXPECT_THAT(error_of([] { parse("[1,\n2,\nx]"); }), HasSubstr("line 3, column 1"));
  EXPECT_THAT(error_of([] { Json::parse("[1, x]", "rows.jsonl line 7"); }),
              AllOf(HasSubstr("at column 5"), Not(HasSubstr("line 1"))));
}

TEST(Json, NamesTheLimitOfDepth) {
  const std::string deepest = std::string(128, '[') + std::string(128, ']');
  EXPECT_EQ(parse(deepest).dump(), deepest);
  for (const std::string& text : {"[" + deepest + "]", std::string(1'000'000, '[')}) {
    EXPECT_THAT(error_of([&] { parse(text); }), HasSubstr("limit of 128 levels"));
  }
}

TEST(Json, TakesAnObjectOfManyKeys) {
  // Quadratic work would take minutes here.
  std::string text = "{";
  for (int key = 0; key < 200'000; ++key) text += fmt::format("\"{}\":0,", key);
  text.back() = '}';
  EXPECT_TRUE(parse(text).dump() == text);
}

class JsonFieldTest : public testing::Test {
 protected:
  const Json json = parse(R"({"size": 4096.0, "half": 0.5, "huge": 1e30, "zero": 0, "on": true,
                              "none": null, "name": "x", "layers": [{"kind": 3}]})");
  const JsonField root{json, "f.json"};
};

TEST_F(JsonFieldTest, ReadsValues) {
  EXPECT_EQ(root["size"].integer(1, 4096), 4096);
  EXPECT_EQ(root["zero"].number(), 0.0);
  EXPECT_EQ(root["half"].positive_number(), 0.5);
  EXPECT_TRUE(root["on"].boolean());
  EXPECT_EQ(root["layers"].items().at(0)["kind"].integer(0, 9), 3);
  EXPECT_EQ(root.members().at(1).first, "half");
}

TEST_F(JsonFieldTest, NullAndAbsentTakeTheFallback) {
  for (const JsonField& field : {root["none"], root["absent"], root["none"]["child"]}) {
    EXPECT_FALSE(field.given());
    EXPECT_EQ(field.integer_or(7, 0, 9), 7);
    EXPECT_EQ(field.number_or(0.5), 0.5);
    EXPECT_EQ(field.string_or("y"), "y");
    EXPECT_TRUE(field.boolean_or(true));
  }
  EXPECT_TRUE(root["none"].present());
  EXPECT_FALSE(root["absent"].present());
}

TEST_F(JsonFieldTest, AnErrorNamesTheFileThePathAndTheRule) {
  EXPECT_EQ(error_of([&] { root["layers"].items().at(0)["kind"].string(); }),
            "f.json: 'layers[0].kind' must be a string, not 3");
  EXPECT_EQ(error_of([&] { root["absent"].boolean(); }),
            "f.json: 'absent' is missing; it must be true or false");
  EXPECT_EQ(error_of([&] { root["name"]["child"]; }),
            "f.json: 'name' must be an object, not \"x\"");
  EXPECT_EQ(error_of([&] { root.items(); }), "f.json: the top level must be a list, not an object");
  EXPECT_THAT(error_of([&] { root["half"].integer_or(0, 0, 9); }), HasSubstr("a whole number"));
  EXPECT_THAT(error_of([&] { root["on"].integer(0, 9); }), HasSubstr("a whole number"));
  EXPECT_THAT(error_of([&] { root["zero"].positive_number(); }), HasSubstr("above zero"));
  EXPECT_THAT(error_of([&] { root["size"].integer(1, 4095); }), HasSubstr("limits of 1 to 4095"));
  EXPECT_THAT(error_of([&] { root["huge"].integer(INT64_MIN, INT64_MAX); }), HasSubstr("1e+30"));
}

}  // namespace
}  // namespace shardfit::test
