// Loads a model's chat template and renders conversations, like `apply_chat_template`.

#include "text/chat_template.h"

#include <map>

#include "base/error.h"
#include "base/file.h"
#include "base/limits.h"
#include "base/strings.h"
#include "text/jinja/template.h"
#include "text/jinja/value.h"

namespace shardfit::text {
namespace {

constexpr const char* kTemplateFile = "chat_template.jinja";
constexpr const char* kToolTemplateFile = "additional_chat_templates/tool_use.jinja";
constexpr const char* kProcessorFile = "chat_template.json";

struct Source {
  std::string text;
  std::string name;
};

struct Sources {
  std::optional<Source> default_template;
  std::optional<Source> tool_use;

  bool found() const { return default_template || tool_use; }
  bool mention(std::string_view word) const {
    return (default_template && default_template->text.find(word) != std::string::npos) ||
           (tool_use && tool_use->text.find(word) != std::string::npos);
  }
};

std::optional<Source> read_template(const FileFinder& find_file, const char* name) {
  const auto path = find_file(name, limits::kTemplateSourceBytes);
  if (!path) return std::nullopt;
  const std::string text = read_file(*path, limits::kTemplateSourceBytes);
  return Source{std::string(without_byte_order_mark(text)), name};
}

Sources templates_in(const Json& config, const char* file) {
  const JsonField field = JsonField(config, file)["chat_template"];
  Sources sources;
  const auto add = [&](const std::string& name, const JsonField& text) {
    if (name != "default" && name != "tool_use") return;
    const bool is_default = name == "default";
    std::optional<Source>& source = is_default ? sources.default_template : sources.tool_use;
    source = {text.string(),
              fmt::format("{}'s {} template", file, is_default ? "chat" : "tool_use")};
  };
  if (field.is<Json::Array>()) {
    for (const JsonField& entry : field.items()) add(entry["name"].string(), entry["template"]);
  } else if (field.is<Json::Object>()) {
    for (const auto& [name, text] : field.members()) add(name, text);
  } else if (field.given()) {
    add("default", field);
  }
  if (field.given() && !sources.found()) field.reject("has no template named 'default'; add one");
  return sources;
}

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
  for (const char* name : {"reasoning", "thinking", "reasoning_content"}) {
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
  const JsonField field(messages, "messages");
  check_objects(field);
  jinja::Values prepared(&sandbox);
  for (const Json& message : *messages.get_if<Json::Array>()) {
    prepared.push_back(prepare_message(sandbox, message, keeps_null_content));
  }
  if (prepared.empty()) fail("a conversation needs at least one message");
  return make_sequence(sandbox, jinja::Sequence::list, store_items(sandbox, std::move(prepared)));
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
    try {
      return chat.render({.messages = messages}, true).find(kProbe) != std::string::npos;
    } catch (const InputError&) {
      return false;  // Rendering a real conversation reports the error.
    }
  };
  const Json messages = Json::Array(1, Json::Object{{"role", "user"}, {"content", kProbe}});
  return !shows(messages) && shows(with_text_as_parts(messages));
}

}  // namespace

struct ChatTemplate::Parts {
  std::shared_ptr<const jinja::Program> default_template;
  /// The tool template is parsed on use, so an error in it does not break chats without tools.
  Sources sources;
  std::map<std::string, std::string> tokens;
  bool needs_content_parts = false;  ///< The template ignores `content` that is a string.
};

std::vector<std::string> ChatTemplate::file_names() {
  return {kTemplateFile, kToolTemplateFile, kProcessorFile};
}

std::optional<ChatTemplate> ChatTemplate::load(const FileFinder& find_file,
                                               const TokenizerConfig& config,
                                               const TokenizerConfig& tokens) {
  Sources sources{read_template(find_file, kTemplateFile)};
  if (sources.found()) sources.tool_use = read_template(find_file, kToolTemplateFile);
  if (!sources.found())
    sources =
        templates_in(Json::Object{{"chat_template", config.chat_template}}, TokenizerConfig::kFile);
  if (!sources.found())
    sources = templates_in(read_config_file(find_file, kProcessorFile), kProcessorFile);
  if (!sources.found()) return std::nullopt;

  auto parts = std::make_shared<Parts>();
  if (sources.default_template)
    parts->default_template =
        jinja::parse(sources.default_template->text, sources.default_template->name);
  parts->sources = sources;
  parts->tokens = tokens.named_tokens;
  ChatTemplate loaded;
  loaded.parts_ = parts;
  parts->needs_content_parts = sources.mention("text") && requires_content_parts(loaded);
  return loaded;
}

bool ChatTemplate::mentions(std::string_view word) const {
  return parts_->sources.mention(word);
}

std::string ChatTemplate::render(const Conversation& conversation,
                                 bool add_generation_prompt) const {
  std::shared_ptr<const jinja::Program> program = parts_->default_template;
  if (!conversation.tools.is_null()) {
    check_objects(JsonField(conversation.tools, "tools"));
    if (const auto& source = parts_->sources.tool_use)
      program = jinja::parse(source->text, source->name);
  }
  if (!program)
    fail("the model has only a 'tool_use' chat template; give tools, or add a 'default'");
  const Sources& sources = parts_->sources;
  if (const Source& used =
          program == parts_->default_template ? *sources.default_template : *sources.tool_use;
      trim(used.text).empty()) {
    fail("{} is empty; restore it, or remove it", used.name);
  }

  const Json messages_as_parts =
      parts_->needs_content_parts ? with_text_as_parts(conversation.messages) : Json();
  jinja::Sandbox sandbox;
  jinja::Dict variables(sandbox);
  variables.set("documents", jinja::None());
  for (const auto& [name, token] : parts_->tokens) {
    variables.set(std::string_view(name), std::string_view(token));
  }
  for (const auto& [name, value] : conversation.variables) {
    variables.set(std::string_view(name), jinja::from_json(sandbox, value));
  }
  variables.set("messages", prepare_messages(sandbox,
                                             parts_->needs_content_parts ? messages_as_parts
                                                                         : conversation.messages,
                                             conversation.keeps_null_content));
  variables.set("tools", jinja::from_json(sandbox, conversation.tools));
  variables.set("add_generation_prompt", add_generation_prompt);
  return jinja::render(*program, sandbox, variables);
}

}  // namespace shardfit::text
