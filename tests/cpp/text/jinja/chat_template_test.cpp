#include "text/chat_template.h"

#include "support/scratch.h"
#include "text/prompt_encoder.h"

namespace shardfit::text {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class ChatTemplateTest : public testing::Test {
 protected:
  std::optional<ChatTemplate> load() {
    asked.clear();
    const FileFinder find_file = [&](const std::string& name, uint64_t /*limit*/) {
      EXPECT_THAT(PromptEncoder::file_names(), testing::Contains(name));
      asked.push_back(name);
      const auto path = folder.path() / name;
      return exists(path) ? std::optional(path) : std::nullopt;
    };
    const TokenizerConfig config = TokenizerConfig::read(find_file);
    return ChatTemplate::load(find_file, config, config);
  }

  std::string render(const Json& messages = Json::Array{Json(Json::Object())},
                     const Json& tools = {}) {
    const std::optional<ChatTemplate> chat = load();
    return chat ? chat->render({messages, tools}, true) : "no template";
  }

  template <typename... Args>
  std::string render_error(const Args&... args) {
    return test::error_of([&] { render(args...); });
  }

  test::ScratchFolder folder;
  std::vector<std::string> asked;
};

TEST_F(ChatTemplateTest, AsksOnlyForFilesThatCouldMatter) {
  EXPECT_EQ(render(), "no template");
  EXPECT_THAT(asked, ElementsAre("tokenizer_config.json", "special_tokens_map.json",
                                 "added_tokens.json", "chat_template.jinja", "chat_template.json"));
  folder.write(
      "tokenizer_config.json",
      R"({"chat_template": "{{ eos_token }}", "eos_token": "e", "added_tokens_decoder": {}})");
  EXPECT_EQ(render(), "e");
  EXPECT_THAT(asked, ElementsAre("tokenizer_config.json", "chat_template.jinja"));
}

TEST_F(ChatTemplateTest, FallsBackToTheProcessorsFile) {
  folder.write("chat_template.json", R"({"chat_template": "{{ bos_token }}processor"})");
  folder.write("tokenizer_config.json", R"({"chat_template": null, "bos_token": "<s>"})");
  EXPECT_EQ(render(), "<s>processor");
}

TEST_F(ChatTemplateTest, IgnoresAByteOrderMarkAndCarriageReturns) {
  folder.write("chat_template.jinja", "\xEF\xBB\xBF{% if true %}\r\na\r\n{% endif %}b\r\n");
  EXPECT_EQ(render(), "a\nb");
}

TEST_F(ChatTemplateTest, ABrokenToolTemplateStopsOnlyConversationsWithTools) {
  folder.write("chat_template.jinja", "plain");
  folder.write("additional_chat_templates/tool_use.jinja", "\n{% import 'x' as y %}");
  EXPECT_EQ(render(), "plain");
  EXPECT_THAT(render_error(Json::parse("[{}]", ""), Json::Array()),
              HasSubstr("tool_use.jinja line 2"));
}

TEST_F(ChatTemplateTest, NamesTheFaultInAModelsFiles) {
  const std::pair<const char*, const char*> cases[] = {
      {"[]", "tokenizer_config.json: the top level must be an object"},
      {R"({"chat_template": 1})", "'chat_template' must be a string"},
      {R"({"chat_template": [{"name": "default"}]})", "'chat_template[0].template' is missing"},
      {R"({"chat_template": {"rag": ""}})", "has no template named 'default'"},
      {R"({"chat_template": {"tool_use": ""}})", "only a 'tool_use' chat template"},
      {R"({"chat_template": "", "bos_token": {}})", "'bos_token.content' is missing"},
      {R"({"chat_template": "{{"})", "tokenizer_config.json's chat template line 1"},
  };
  for (const auto& [config, message] : cases) {
    folder.write("tokenizer_config.json", config);
    EXPECT_THAT(render_error(), HasSubstr(message));
  }
  folder.write("chat_template.jinja", std::string((1 << 20) + 1, 'a'));
  EXPECT_THAT(render_error(), HasSubstr("limit"));
  folder.write("chat_template.jinja", "\xEF\xBB\xBF\r\n");
  EXPECT_THAT(render_error(Json::parse("[{}]", "")), HasSubstr("chat_template.jinja is empty"));
}

TEST_F(ChatTemplateTest, NamesTheFaultInAConversation) {
  folder.write("chat_template.jinja", "a");
  EXPECT_THAT(render_error("text"), HasSubstr("must be a list"));
  EXPECT_THAT(render_error(Json::Array()), HasSubstr("at least one message"));
  EXPECT_THAT(render_error(Json::parse("[{}, 1]", "")),
              HasSubstr("messages: '[1]' must be an object"));
  EXPECT_THAT(render_error(Json::parse("[{}]", ""), Json::parse("[1]", "")),
              HasSubstr("tools: '[0]'"));
  EXPECT_THAT(render_error(Json::Array{Json(Json::Object{{"content", "\xff"}})}),
              HasSubstr("not UTF-8"));
}

}  // namespace
}  // namespace shardfit::text
