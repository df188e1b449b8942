// Tests row parsing and the JSON Lines reader.

#include "text/row.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "base/file.h"
#include "support/scratch.h"

namespace shardfit::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;
using text::Conversation;
using text::Row;

template <typename Content>
Content parse(std::string_view json) {
  return std::get<Content>(text::parse_row(Json::parse(json, "test"), "rows line 3").content);
}

TEST(Row, LeavesOutPadding) {
  const Json padded = Json::parse(
      R"({"input_ids": [2, 5, 6, 2], "labels": [2, -100, 6, 2], "attention_mask": [0, 1, 1, 0]})",
      "test");
  const Row row = text::parse_row(padded, "test");
  EXPECT_THAT(std::get<Row::Ids>(row.content), ElementsAre(5, 6));
  EXPECT_EQ(Json(row.columns).dump(), R"({"labels":[-100,6]})");
  for (const char* bad : {R"({"input_ids": [1], "attention_mask": [1, 1]})",
                          R"({"input_ids": [1], "attention_mask": [2]})"}) {
    EXPECT_THAT([&] { parse<Row::Ids>(bad); },
                testing::ThrowsMessage<InputError>(HasSubstr("attention_mask")));
  }
}

TEST(Row, TakesOneContentKeyAndIgnoresNullsAndOtherKeys) {
  EXPECT_EQ(parse<Row::Text>(R"({"id": 1, "text": "a", "prompt": null, "tools": null})").text, "a");
  EXPECT_EQ(parse<Row::Text>(R"({"text": ""})").text, "");
  EXPECT_EQ(parse<Row::Prompt>(R"({"prompt": "a", "completion": "b"})").completion, "b");
  EXPECT_EQ(parse<Row::Prompt>(R"({"prompt": "a", "completion": null})").completion, std::nullopt);
  EXPECT_THAT(parse<Row::Ids>(R"({"input_ids": [0, 7.0, 4194303]})"), ElementsAre(0, 7, 4194303));
  EXPECT_THAT(parse<Row::Ids>(R"({"input_ids": []})"), IsEmpty());
}

TEST(Row, FindsTheKeysThatGoWithItsContentInAnyLetterCase) {
  EXPECT_EQ(parse<Row::Prompt>(R"({"prompt": "a", "Completion": "b"})").completion, "b");
  EXPECT_EQ(
      parse<Row::Prompt>(R"({"prompt": "a", "COMPLETION": "c", "completion": "b"})").completion,
      "b");

  const Row row = text::parse_row(
      Json::parse(R"({"input_ids": [2, 5], "Labels": [2, -100], "Attention_Mask": [0, 1]})",
                  "test"),
      "test");
  EXPECT_THAT(std::get<Row::Ids>(row.content), ElementsAre(5));
  EXPECT_EQ(Json(row.columns).dump(), R"({"labels":[-100]})");

  const auto conversation = parse<Conversation>(R"({"messages": [{"role": "user", "content": "a"}],
    "Tools": [{"name": "f"}], "Chat_Template_Kwargs": {"x": 1}})");
  EXPECT_EQ(conversation.tools.dump(), R"([{"name":"f"}])");
  EXPECT_EQ(Json(conversation.variables).dump(), R"({"x":1})");
}

TEST(Row, KeepsTextPartsAndDropsNullsFromMessages) {
  const auto conversation = parse<Conversation>(R"({
    "messages": [
      {"content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "role": "user"},
      {"role": "assistant", "content": null, "tool_calls": [{"name": "f"}]}],
    "tools": [{"name": "f"}],
    "chat_template_kwargs": {"enable_thinking": false}})");
  EXPECT_EQ(conversation.messages.dump(),
            R"([{"content":[{"type":"text","text":"a"},{"type":"text","text":"b"}],"role":"user"},)"
            R"({"role":"assistant","tool_calls":[{"name":"f"}],"content":""}])");
  EXPECT_EQ(conversation.tools.dump(), R"([{"name":"f"}])");
  EXPECT_EQ(Json(conversation.variables).dump(), R"({"enable_thinking":false})");
}

TEST(Row, KnownRolesAreReadInAnyLetterCase) {
  const auto conversation = parse<Conversation>(
      R"({"messages": [{"role": "User", "content": ""}, {"role": "Critic", "content": ""}]})");
  EXPECT_EQ(conversation.messages.dump(),
            R"([{"role":"user","content":""},{"role":"Critic","content":""}])");
}

TEST(Row, AnErrorNamesThePlaceAndTheRule) {
  const std::string chat = R"({"messages": [{"role": "user", "content": "a"}], )";
  const std::pair<std::string, const char*> cases[] = {
      {"[1]", "must be an object"},
      {"null", "must be an object"},
      {R"({"Text": "a", "text": null})", "or 'input_ids', and this one has 'Text'"},
      {R"({"text": "a", "input_ids": [1]})", "both 'text' and 'input_ids'"},
      {R"({"text": 5})", "'text' must be a string, not 5"},
      {R"({"prompt": ["a"]})", "'prompt' must be a string"},
      {R"({"prompt": "a", "completion": 1})", "'completion' must be a string"},
      {R"({"text": "a", "completion": "b"})", "'completion' goes with 'prompt'"},
      {R"({"text": "a", "Completion": "b"})", "'Completion' goes with 'prompt'"},
      {R"({"prompt": "a", "tools": []})", "'tools' goes with 'messages'"},
      {R"({"input_ids": "1,2"})", "must be a list of token ids"},
      {R"({"input_ids": [1, -100]})", "has -100 at index 1"},
      {R"({"input_ids": [4194304]})", "from 0 to 4194303"},
      {R"({"input_ids": [4294967297]})", "has 4294967297"},
      {R"({"input_ids": [1e30]})", "has 1e+30"},
      {R"({"input_ids": [1.5]})", "has 1.5"},
      {R"({"input_ids": [true]})", "has true"},
      {R"({"input_ids": [[1]]})", "has [1]"},
      {R"({"messages": []})", "at least one message"},
      {R"({"messages": ["a"]})", "'messages[0]' must be an object"},
      {R"({"messages": [{"speaker": "human"}]})", "'messages[0].role' is missing"},
      {R"({"messages": [{"role": "user", "words": "a"}]})", "'messages[0].content' is missing"},
      {R"({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]})",
       "'messages[0].content[0]' is a part of type 'image_url'"},
      {R"({"messages": [{"role": "user", "content": "a", "images": ["x"]}]})",
       "'messages[0].images' is not text"},
      {R"({"messages": [{"role": "user", "content": [{"type": "text", "audio": {}}]}]})",
       "'messages[0].content[0].audio' is not text"},
      {chat + R"("tools": ["f"]})", "'tools[0]' must be an object"},
      {chat + R"("chat_template_kwargs": []})", "'chat_template_kwargs' must be an object"},
      {chat + R"("chat_template_kwargs": {"messages": 1}})", "remove it"}};
  for (const auto& refused : cases) {
    EXPECT_THAT(error_of([&] { parse<Row::Text>(refused.first); }),
                AllOf(StartsWith("rows line 3"), HasSubstr(refused.second)));
  }
}

TEST(JsonLines, GivesTheRowsBeforeABadLineAndThenItsNumber) {
  const ScratchFolder folder;
  for (const char* bad : {"{\"text\": ", "{\"text\": a}", "[1, 2]", "{\"text\": \"caf\xe9\"}"}) {
    const auto path = folder.write("rows", std::string("\n{\"text\": \"a\"}\r\n \r\n") + bad);
    const auto rows = text::open_json_lines(path);
    EXPECT_EQ(rows->next().value().where, path.string() + " line 2");
    EXPECT_THAT(error_of([&] { rows->next(); }), StartsWith(path.string() + " line 4 is not"));
  }
}

TEST(JsonLines, GivesAPipesRowWithoutWaitingForTheNext) {
  const ScratchFolder folder;
  const fs::path path = folder.path() / "pipe";
  ASSERT_EQ(::mkfifo(path.c_str(), 0600), 0);
  auto writer = std::make_unique<File>(path, O_RDWR);
  const auto rows = text::open_json_lines(path);
  // Each write ends inside something: a line end, then a character.
  writer->write("{\"text\": \"a\"}\r");
  EXPECT_EQ(std::get<Row::Text>(rows->next().value().content).text, "a");
  writer->write("\n{\"text\": \"b\"}\n{\"text\": \"\xF0\x9F");
  EXPECT_EQ(rows->next().value().where, path.string() + " line 2");
  writer->write("\x98\x80\"}");
  writer.reset();
  EXPECT_EQ(std::get<Row::Text>(rows->next().value().content).text, "😀");
  EXPECT_FALSE(rows->next());
}

}  // namespace
}  // namespace shardfit::test
