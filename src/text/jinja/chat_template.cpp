// Loads a model's chat template and renders conversations, like `apply_chat_template`.

#include "text/chat_template.h"

#include "base/error.h"
#include "base/file.h"
#include "base/limits.h"
#include "base/strings.h"
#include "text/jinja/template.h"
#include "text/jinja/value.h"
#include "text/utf8.h"

namespace shardfit::text {
namespace {

constexpr const char* kTemplateFile = "chat_template.jinja";
constexpr const char* kToolTemplateFile = "additional_chat_templates/tool_use.jinja";
constexpr const char* kProcessorFile = "chat_template.json";

void check_objects(const JsonField& list) {
  for (const JsonField& item : list.items()) {
    if (!item.is<Json::Object>()) item.reject("must be an object");
  }
}

// As transformers does, drops the members that are null, and copies reasoning to the names that
// templates look for.
jinja::Value prepare_message(jinja::Sandbox& sandbox, const Json& message,
                             bool keeps_null_content) {
  const jinja::Dict& given = jinja::from_json(sandbox, message).dict();
  const jinja::Value* reasoning = nullptr;
  for (const char* name : kReasoningKeys) {
    const jinja::Value* found = given.find(name);
    if (found != nullptr && !found->is<jinja::None>()) reasoning = found;
  }
  auto* prepared = sandbox.make<jinja::Dict>(sandbox);
  if (reasoning != nullptr) prepared->set("thinking", *reasoning);
  for (int64_t i = 0; i < given.size(); ++i) {
    if (!given.values()[i].is<jinja::None>()) prepared->set(given.keys()[i], given.values()[i]);
  }
  if (const jinja::Value* content = given.find("content"); keeps_null_content && content != nullptr)
    prepared->set("content", *content);
  if (reasoning != nullptr) prepared->set("reasoning_content", *reasoning);
  return prepared;
}

jinja::Value prepare_messages(jinja::Sandbox& sandbox, const Json& messages,
                              bool keeps_null_content) {
  check_objects(JsonField(messages, "messages"));
  jinja::Values prepared(&sandbox);
  for (const Json& message : *messages.get_if<Json::Array>()) {
    prepared.push_back(prepare_message(sandbox, message, keeps_null_content));
  }
  if (prepared.empty()) fail("a conversation needs at least one message");
  return store_sequence(sandbox, jinja::Sequence::list, std::move(prepared));
}

Json with_text_as_parts(const Json& messages) {
  Json::Array changed;
  for (const JsonField& message : JsonField(messages, "messages").items()) {
    changed.push_back(message.json());
    if (!message.is<Json::Object>() || !message["content"].is<std::string>()) continue;
    const Json part = Json::Object{{"type", "text"}, {"text", message["content"].string()}};
    changed.back().set("content", Json::Array(1, part));
  }
  return changed;
}

// LLaVA's templates read the text from a list of content parts, and ignore a plain string.
bool requires_content_parts(const ChatTemplate& chat) {
  constexpr const char* kProbe = "7300418256";
  const auto shows = [&](const Json& messages) {
    return contains(chat.try_render({.messages = messages}, true).value_or(""), kProbe);
  };
  const Json messages = Json::Array(1, Json::Object{{"role", "user"}, {"content", kProbe}});
  return !shows(messages) && shows(with_text_as_parts(messages));
}

}  // namespace

std::vector<std::string> ChatTemplate::file_names() {
  return {kTemplateFile, kToolTemplateFile, kProcessorFile};
}

void ChatTemplate::read_config(const Json& config, const char* file) {
  const JsonField field = JsonField(config, file)["chat_template"];
  const auto add = [&](const std::string& name, const JsonField& text) {
    if (name == "default") default_ = {text.string(), fmt::format("{}'s chat template", file)};
    if (name == "tool_use")
      tool_use_ = {text.string(), fmt::format("{}'s tool_use template", file)};
  };
  if (field.is<Json::Array>()) {
    for (const JsonField& entry : field.items()) add(entry["name"].string(), entry["template"]);
  } else if (field.is<Json::Object>()) {
    for (const auto& [name, text] : field.members()) add(name, text);
  } else if (field.given()) {
    add("default", field);
  }
  if (field.given() && !default_ && !tool_use_)
    field.reject("has no template named 'default'; add one");
}

std::optional<ChatTemplate> ChatTemplate::load(const FileFinder& find_file,
                                               const TokenizerConfig& config,
                                               const TokenizerConfig& tokens) {
  const auto read = [&](const char* name) -> std::optional<Source> {
    const auto path = find_file(name, limits::kTemplateSourceBytes);
    if (!path) return std::nullopt;
    const std::string text = read_file(*path, limits::kTemplateSourceBytes);
    return Source{std::string(without_byte_order_mark(text)), name};
  };
  ChatTemplate chat;
  const auto is_found = [&] { return chat.default_ || chat.tool_use_; };
  chat.default_ = read(kTemplateFile);
  if (is_found()) chat.tool_use_ = read(kToolTemplateFile);
  if (!is_found())
    chat.read_config(Json::Object{{"chat_template", config.chat_template}}, TokenizerConfig::kFile);
  if (!is_found()) chat.read_config(read_config_file(find_file, kProcessorFile), kProcessorFile);
  if (!is_found()) return std::nullopt;

  if (chat.default_) chat.default_program_ = jinja::parse(chat.default_->text, chat.default_->name);
  chat.tokens_ = tokens.named_tokens;
  chat.needs_content_parts_ = chat.mentions("text") && requires_content_parts(chat);
  return chat;
}

bool ChatTemplate::mentions(std::string_view word) const {
  return (default_ && contains(default_->text, word)) ||
         (tool_use_ && contains(tool_use_->text, word));
}

std::optional<std::string> ChatTemplate::try_render(const Conversation& conversation,
                                                    bool add_generation_prompt) const {
  try {
    return render(conversation, add_generation_prompt);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::string ChatTemplate::render(const Conversation& conversation,
                                 bool add_generation_prompt) const {
  if (!conversation.tools.is_null()) check_objects(JsonField(conversation.tools, "tools"));
  const bool uses_tools = !conversation.tools.is_null() && tool_use_;
  const std::optional<Source>& source = uses_tools ? tool_use_ : default_;
  if (!source)
    fail("the model has only a 'tool_use' chat template; give tools, or add a 'default'");
  const auto program = uses_tools ? jinja::parse(source->text, source->name) : default_program_;
  if (trim(source->text).empty()) fail("{} is empty; restore it, or remove it", source->name);

  const Json as_parts = needs_content_parts_ ? with_text_as_parts(conversation.messages) : Json();
  const Json& messages = needs_content_parts_ ? as_parts : conversation.messages;
  jinja::Sandbox sandbox;
  jinja::Dict variables(sandbox);
  variables.set("documents", jinja::None());
  for (const auto& [name, token] : tokens_) {
    variables.set(std::string_view(name), std::string_view(token));
  }
  for (const auto& [name, value] : conversation.variables) {
    variables.set(std::string_view(name), jinja::from_json(sandbox, value));
  }
  variables.set("messages", prepare_messages(sandbox, messages, conversation.keeps_null_content));
  variables.set("tools", jinja::from_json(sandbox, conversation.tools));
  variables.set("add_generation_prompt", add_generation_prompt);
  return jinja::render(*program, sandbox, variables);
}

}  // namespace shardfit::text
