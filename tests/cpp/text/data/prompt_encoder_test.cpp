// Tests how PromptEncoder adds special tokens, loads its files and reports errors.

#include "byte_model.h"

namespace shardfit::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::IsSubsetOf;
using testing::Not;
using testing::StartsWith;
using text::RowUse;

class PromptEncoderTest : public testing::Test, protected ByteModel {
 protected:
  static text::Row parse(std::string_view row) {
    return text::parse_row(Json::parse(row, "test"), "rows line 3");
  }
  std::string encode(std::string_view row) { return to_text(prompt_encoder.encode(parse(row))); }
  std::string encode(std::string_view row, RowUse use) {
    return to_text(prompt_encoder.samples(parse(row), use, SIZE_MAX).at(0).ids);
  }

  static constexpr auto kMessages = R"({"messages": [{"role": "user", "content": "a"}]})";
  static constexpr auto kPair = R"({"prompt": "a", "completion": "b"})";
};

TEST_F(PromptEncoderTest, EveryKindOfTextGetsExactlyOneStartToken) {
  EXPECT_EQ(encode(R"({"text": "a"})"), "<s>a");
  EXPECT_EQ(encode(R"({"text": "<s>a"})"), "<s>a");
  EXPECT_EQ(encode(R"({"text": "<s>a"})", RowUse::train), "<s>a");
  EXPECT_EQ(encode(kMessages), "<s>[user]a[assistant]");
  EXPECT_EQ(encode(kMessages, RowUse::score), "<s>[user]a");
  EXPECT_EQ(encode(kPair), "<s>[user]a[assistant]");
  EXPECT_EQ(encode(kPair, RowUse::score), "<s>[user]a[assistant]b");
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(PromptEncoderTest, EachFileIsRequestedOnceAndOnlyWhenNeeded) {
  EXPECT_EQ(encode(R"({"input_ids": [97]})"), "a");
  EXPECT_THAT(files_requested, IsEmpty());
  encode(R"({"text": "a"})");
  EXPECT_THAT(files_requested, Not(testing::Contains("chat_template.jinja")));
  encode(kMessages);
  encode(kPair);
  EXPECT_THAT(files_requested, IsSubsetOf(text::PromptEncoder::file_names()));
}

TEST_F(PromptEncoderTest, WithoutATemplateAPromptIsPlainTextAndMessagesAreRefused) {
  remove(folder.path() / "chat_template.jinja");
  EXPECT_EQ(encode(kPair), "<s>a");
  EXPECT_EQ(encode(kPair, RowUse::score), "<s>ab");
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("no chat template")));
  EXPECT_THAT(error_of([&] { encode(kMessages); }),
              StartsWith("rows line 3: 'messages' needs a chat template"));
}

TEST_F(PromptEncoderTest, WithoutATokenizerTextIsRefused) {
  remove(folder.path() / "tokenizer.json");
  EXPECT_FALSE(prompt_encoder.has_tokenizer());
  EXPECT_THAT(error_of([&] { encode(kPair); }), HasSubstr("no tokenizer.json"));
}

TEST_F(PromptEncoderTest, AnErrorInARowNamesTheRow) {
  EXPECT_THAT(error_of([&] { encode(R"({"messages": [{"role": "system", "content": "a"}]})"); }),
              AllOf(StartsWith("rows line 3: "), HasSubstr("no system turns")));
  EXPECT_THAT(error_of([&] {
                prompt_encoder.encode({text::Row::Text{"\xff"}, "--prompt"});
              }),
              AllOf(StartsWith("--prompt: "), HasSubstr("UTF-8")));
}

TEST_F(PromptEncoderTest, ABrokenTokenizerIsNamedEachTimeInPlaceOfTheRow) {
  folder.write("tokenizer.json", "{");
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT(error_of([&] { encode(kPair); }),
                AllOf(HasSubstr(folder.path() / "tokenizer.json"), Not(HasSubstr("rows line"))));
  }
}

}  // namespace
}  // namespace shardfit::test
