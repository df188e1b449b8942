// Tests the tokenizer's errors, limits, streaming and thread safety. tests/python/test_tokenizer.py
// compares its ids with the `tokenizers` library.

#include "text/tokenizer.h"

#include <random>
#include <thread>

#include "base/error.h"
#include "base/json.h"
#include "base/limits.h"
#include "base/strings.h"
#include "support/scratch.h"

namespace shardfit::text {
namespace {

using test::error_of;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr SpecialTokens kWith = SpecialTokens::with;
constexpr SpecialTokens kWithout = SpecialTokens::without;
constexpr std::string_view kModel = R"("vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"])";

// `members` end in a comma.
std::string file_with(std::string_view members, std::string_view model = kModel) {
  return fmt::format(R"({{{} "model": {{{}}}}})", members, model);
}

std::string split_by(const std::string& regex) {
  return fmt::format(R"("pre_tokenizer": {{"type": "Split", "pattern": {{"Regex": {}}},
                        "behavior": "Isolated", "invert": false}},)",
                     Json(regex).dump());
}

std::string added(std::string_view content) {
  return fmt::format(R"("added_tokens": [{{"content": "{}", "single_word": false, "lstrip": false,
                        "rstrip": false, "normalized": false, "special": true}}],)",
                     content);
}

Tokenizer parse(const std::string& json) {
  return Tokenizer::parse(json, "t.json");
}

std::string load_error(const std::string& json) {
  std::string message = error_of([&] { parse(json); });
  EXPECT_THAT(message, testing::StartsWith("t.json"));
  return message;
}

std::string repeat(std::string_view text, int times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

std::vector<std::string> stream_decode(const Tokenizer& tokenizer,
                                       const std::vector<TokenId>& ids) {
  StreamDecoder decoder(tokenizer, kWith);
  std::vector<std::string> chunks;
  chunks.reserve(ids.size() + 1);
  for (const TokenId id : ids) chunks.push_back(decoder.push(id));
  chunks.push_back(decoder.finish());
  return chunks;
}

TEST(Tokenizer, ReadsMergesAsStringsOrPairs) {
  for (const char* merges : {R"(["a b"])", R"([["a", "b"]])"}) {
    const std::string model =
        fmt::format(R"("merges": {}, "vocab": {{"a": 0, "b": 1, "ab": 2}})", merges);
    EXPECT_THAT(parse(file_with("", model)).encode("aabb", kWith), ElementsAre(0, 2, 1));
  }
}

TEST(Tokenizer, LoadsAFileWithAByteOrderMarkAndCrlf) {
  const test::ScratchFolder folder;
  const auto path = folder.write("tokenizer.json", "\xEF\xBB\xBF" + file_with("\r\n") + "\r\n");
  EXPECT_THAT(Tokenizer::load(path).encode("aab", kWith), ElementsAre(0, 2));
}

TEST(Tokenizer, IgnoresTruncationAndPadding) {
  const Tokenizer tokenizer = parse(file_with(
      R"("truncation": {"max_length": 1}, "padding": {"strategy": {"Fixed": 9}, "pad_id": 1},)"));
  EXPECT_THAT(tokenizer.encode("aab", kWith), ElementsAre(0, 2));
}

TEST(Tokenizer, FindsTokensAndDecodesUnknownIdsToNothing) {
  const Tokenizer tokenizer = parse(file_with(added("<s>")));
  EXPECT_EQ(tokenizer.find("ab"), 2);
  EXPECT_EQ(tokenizer.find("<s>"), 3);
  EXPECT_EQ(tokenizer.find("ba"), std::nullopt);
  const std::vector<TokenId> ids = {-1, 3, 2, 4, INT32_MAX};
  EXPECT_EQ(tokenizer.decode(ids, kWith), "<s> ab");
  EXPECT_EQ(tokenizer.decode(ids, kWithout), "ab");
}

TEST(Tokenizer, RefusesUnsupportedComponentsByName) {
  for (const char* part : {"normalizer", "pre_tokenizer", "post_processor", "decoder"}) {
    EXPECT_THAT(load_error(file_with(fmt::format(R"("{}": {{"type": "Exotic"}},)", part))),
                AllOf(HasSubstr(part), HasSubstr("Exotic"), HasSubstr("supported are")));
  }
  EXPECT_THAT(load_error(file_with("", R"("type": "Unigram", "vocab": [["a", -1.5]])")),
              HasSubstr("Unigram"));
  EXPECT_THAT(load_error(file_with("", R"("dropout": 0.1)")), HasSubstr("dropout"));
  EXPECT_THAT(load_error(file_with("", R"("end_of_word_suffix": "</w>")")),
              HasSubstr("end_of_word_suffix"));
}

TEST(Tokenizer, RefusesPatternsThatWouldChangeTheirMeaning) {
  for (const char* construct : {"\\K", "\\1", "\\x", "(?m)", "(?i)", "(*F)"}) {
    EXPECT_THAT(load_error(file_with(split_by(fmt::format("a{}ff", construct)))),
                AllOf(HasSubstr("pre_tokenizer.pattern"), HasSubstr(construct)));
  }
  EXPECT_THAT(load_error(file_with(split_by("[a&&b]"))), HasSubstr("&&"));
  EXPECT_THAT(load_error(file_with(split_by("[a[b]]"))), HasSubstr("inside a class"));
  EXPECT_THAT(load_error(file_with(split_by("(a"))), HasSubstr("cannot be compiled"));
}

TEST(Tokenizer, NamesWhatIsWrongWithAModel) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("merges": [])", "model.vocab must map tokens to ids"},
      {R"("vocab": {"a": "0"}, "merges": [])", "model.vocab must map tokens to ids"},
      {R"("vocab": {"a": 0})", "model.merges must be a list"},
      {R"("vocab": {"a": 0}, "merges": [7])", "model.merges must be a list"},
      {R"("vocab": {"a": 0, "b": 0}, "merges": [])", "the id 0 twice"},
      {R"("vocab": {"a": 0, "a": 1}, "merges": [])", "twice"},
      {R"("vocab": {"a": -1}, "merges": [])", "has id -1"},
      {R"("vocab": {"a": 0}, "merges": ["a a"])", "must be in model.vocab"},
      {R"("vocab": {"a": 0}, "merges": ["a a a"])", "model.merges[0] must name exactly two"},
      {R"("vocab": {"a": 0}, "merges": [["a"]])", "model.merges[0] must name exactly two"},
      {R"("vocab": {"a": 0}, "merges": [], "merges": [])", "twice"},
  };
  for (const auto& [model, message] : cases) {
    EXPECT_THAT(load_error(file_with("", model)), HasSubstr(message)) << model;
  }
  EXPECT_THAT(load_error(file_with(R"("added_tokens": [{"content": "x"}],)")),
              AllOf(HasSubstr("added_tokens[0]"), HasSubstr("single_word")));
  const Tokenizer tokenizer =
      parse(file_with("", R"("unk_token": "?", "vocab": {}, "merges": [])"));
  EXPECT_THAT(error_of([&] { tokenizer.encode("a", kWith); }), HasSubstr("unk_token"));
}

TEST(Tokenizer, RefusesEveryTruncationAndTrailingText) {
  const std::string json = file_with(added("<s>") + split_by("a"));
  for (size_t size = 0; size < json.size(); ++size) load_error(json.substr(0, size));
  EXPECT_THAT(load_error(json + json), HasSubstr("not valid JSON"));
  EXPECT_THAT(load_error(file_with(R"("unused": [1, tru],)")), HasSubstr("not valid JSON"));
}

TEST(Tokenizer, NamesItsLimits) {
  const test::ScratchFolder folder;
  const auto path = folder.write("tokenizer.json", "");
  std::filesystem::resize_file(path, limits::kTokenizerBytes + 1);
  EXPECT_THAT(error_of([&] { Tokenizer::load(path); }), HasSubstr("limit of 256"));

  const auto nested = [](int depth) {
    return file_with(fmt::format(R"("x": {}{},)", repeat("[", depth), repeat("]", depth)));
  };
  EXPECT_EQ(parse(nested(127)).find("a"), 0);
  EXPECT_THAT(load_error(nested(128)), HasSubstr("limit of 128"));
  EXPECT_THAT(load_error(nested(100'000)), HasSubstr("limit of 128"));
  EXPECT_THAT(load_error(file_with("", R"("vocab": {"a": 4194304})")),
              HasSubstr("limit of 4194304"));
  EXPECT_THAT(load_error(file_with(added(repeat("x", 1025)))), HasSubstr("1024"));

  const std::string doubling =
      R"({"type": "Replace", "pattern": {"String": "a"}, "content": "aa"})";
  EXPECT_THAT(load_error(file_with(
                  fmt::format(R"("normalizer": {{"type": "Sequence", "normalizers": [{}{}]}},)",
                              repeat(doubling + ",", 20), doubling))),
              HasSubstr("limit of 256 times"));
}

TEST(Tokenizer, StopsAPatternThatBacktracksWithoutEnd) {
  const Tokenizer tokenizer = parse(file_with(split_by("(a|aa)+$")));
  EXPECT_THAT(error_of([&] { tokenizer.encode(repeat("a", 80) + "b", kWith); }),
              HasSubstr("backtracks too much"));
}

TEST(Tokenizer, NamesTheByteWhereTextIsNotUtf8) {
  const Tokenizer tokenizer = parse(file_with(""));
  for (const std::string text : {"abé\xFF", "abé\xE4\xB8", "abé\xED\xA0\x80", "abé\xC3z"}) {
    EXPECT_THAT(error_of([&] { tokenizer.encode(text, kWith); }), HasSubstr("UTF-8 at byte 4"));
    StreamEncoder stream(tokenizer);
    const auto feed = [&] {
      for (const char& byte : text) stream.push({&byte, 1});
      stream.finish();
    };
    EXPECT_THAT(error_of(feed), HasSubstr("UTF-8 at byte 4"));
  }
}

TEST(Tokenizer, ThreadsShareOne) {
  const Tokenizer tokenizer = parse(file_with(split_by("a?b")));
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 100; ++i)
        EXPECT_THAT(tokenizer.encode("abbab", kWith), ElementsAre(2, 1, 2));
    });
  }
}

TEST(StreamDecoder, HoldsBackAnUnfinishedByteLevelCharacter) {
  const Tokenizer tokenizer =
      parse(file_with(R"("decoder": {"type": "ByteLevel"},)",
                      R"("vocab": {"ð": 0, "Ł": 1, "ĺ": 2, "Ģ": 3, "a": 4}, "merges": [])"));
  EXPECT_THAT(stream_decode(tokenizer, {0, 1, 2, 3, 4}), ElementsAre("", "", "", "😀", "a", ""));
  EXPECT_THAT(stream_decode(tokenizer, {0, 1, 4, 0}), ElementsAre("", "", "\uFFFDa", "", "\uFFFD"));
}

TEST(StreamDecoder, HoldsBackARunOfFallbackBytes) {
  const Tokenizer tokenizer = parse(file_with(
      R"("decoder": {"type": "ByteFallback"},)",
      R"("vocab": {"<0xF0>": 0, "<0x9F>": 1, "<0x98>": 2, "<0x80>": 3, "a": 4}, "merges": [])"));
  EXPECT_THAT(stream_decode(tokenizer, {4, 0, 1, 2, 3}), ElementsAre("a", "", "", "", "", "😀"));
  EXPECT_EQ(join(stream_decode(tokenizer, {0, 1, 2, 3, 3, 4}), ""), repeat("\uFFFD", 5) + "a");
}

// Random merges over two letters leave no boundary at which a text can obviously be split.
std::string random_model(std::mt19937& random) {
  std::vector<std::string> tokens = {"a", "b"};
  Json::Array merges;
  while (merges.size() < 30) {
    const std::string left = tokens[random() % tokens.size()];
    const std::string right = tokens[random() % tokens.size()];
    if (left.size() + right.size() > 5) continue;
    merges.emplace_back(Json::Array{left, right});
    if (std::count(tokens.begin(), tokens.end(), left + right) == 0) tokens.push_back(left + right);
  }
  if (random() % 2 == 0) std::shuffle(merges.begin(), merges.end(), random);
  Json::Object vocabulary;
  for (const std::string& token : tokens) vocabulary.emplace_back(token, vocabulary.size());
  return fmt::format(R"("vocab": {}, "merges": {})", Json(vocabulary).dump(), Json(merges).dump());
}

TEST(StreamEncoder, EncodesAVeryLongWordIncrementally) {
  std::mt19937 random(1);
  for (int round = 0; round < 4; ++round) {
    const Tokenizer tokenizer = parse(file_with("", random_model(random)));
    std::string text(340'000, 'a');
    for (char& letter : text) letter += static_cast<int>(random() % 4) < round ? 1 : 0;
    StreamEncoder stream(tokenizer);
    std::vector<TokenId> ids;
    for (size_t at = 0; at < text.size(); at += 9999) {
      for (const TokenId id : stream.push(text.substr(at, 9999))) ids.push_back(id);
    }
    EXPECT_FALSE(ids.empty());
    for (const TokenId id : stream.finish()) ids.push_back(id);
    EXPECT_TRUE(ids == tokenizer.encode(text, kWithout));
  }
}

TEST(StreamEncoder, NamesTheLimitOnAMatchThatNeverEnds) {
  StreamEncoder stream(parse(file_with(split_by("a+"))));
  const std::string letters(limits::kRowBytes + 1, 'a');
  EXPECT_THAT(error_of([&] { stream.push(letters); }), HasSubstr("limit of 64"));
}

}  // namespace
}  // namespace shardfit::text
