#include "text/data/message_forms.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/strings.h"
#include "text/data/markup.h"
#include "text/data/messages.h"

namespace shardfit::text {
namespace {

struct CallForm {
  bool text_arguments = false;
  // DeepSeek's templates need a null content for a tool call without text.
  bool null_content = false;
};

Json arguments_in_form(const Json& arguments, bool as_text) {
  const auto* text = arguments.get_if<std::string>();
  if (text == nullptr) return as_text ? Json(arguments.dump()) : arguments;
  if (trim(*text).empty()) return as_text ? Json("{}") : Json(Json::Object());
  return as_text ? arguments : Json::parse(*text, "the arguments");
}

void set_call_form(Json& message, CallForm form) {
  Json::Array calls = tool_calls_of(message);
  if (calls.empty()) return;
  for (Json& call : calls) {
    if (const Json* arguments = function_of(call).find("arguments"))
      call = with_function_member(call, "arguments",
                                  arguments_in_form(*arguments, form.text_arguments));
  }
  message.set("tool_calls", std::move(calls));
  if (form.null_content && text_of(message).empty()) message.set("content", Json());
}

// The best form shows the arguments without Python's quotes or escaped ones, in the fewest bytes.
CallForm find_call_form(const ChatTemplate& chat_template, const Conversation& conversation,
                        Json::Array through_call) {
  const std::string key = probe_text(0);
  Json& message = through_call.back();
  message.set("content", "");
  message.set("tool_calls",
              Json::Array(1, with_function_member(tool_calls_of(message).front(), "arguments",
                                                  Json::Object{{key, "a"}})));
  for (const bool text_arguments : {false, true}) {
    std::optional<std::pair<size_t, CallForm>> best;
    for (const bool null_content : {false, true}) {
      const CallForm form{text_arguments, null_content};
      Json::Array messages = through_call;
      for (Json& each : messages) set_call_form(each, form);
      Conversation probe = with_messages(conversation, std::move(messages));
      probe.keeps_null_content = null_content;
      const std::string text = chat_template.try_render(probe, false).value_or("");
      if (!contains(text, key) || contains(text, key + "'") || contains(text, key + "\\")) continue;
      if (!best || text.size() < best->first) best = {text.size(), form};
    }
    if (best) return best->second;
  }
  return {};
}

// A template that expects a string raises an error on a list, drops it, or prints it as data.
bool reads_parts(const ChatTemplate& chat_template, const Conversation& joined, size_t index) {
  const auto part = [](size_t number) {
    return Json(Json::Object{{"type", "text"}, {"text", probe_text(number)}});
  };
  Json::Array messages = messages_of(joined);
  messages[index].set("content", Json::Array{part(0), part(1)});
  const std::string text = render_probe(chat_template, joined, std::move(messages), true);
  const size_t first = text.find(probe_text(0));
  const size_t second = text.find(probe_text(1), first);
  return second != std::string::npos && !contains(text.substr(first, second - first), "type");
}

// Templates differ by role: Gemma 4's reads the parts of all but a system message.
Conversation with_parts_where_read(const ChatTemplate& chat_template, const Conversation& joined,
                                   const Json::Array& given) {
  constexpr size_t kMaxRoles = 8;
  Json::Array messages = messages_of(joined);
  std::map<std::string, bool> by_role;
  for (size_t i = 0; i < given.size(); ++i) {
    const Json& content = *given[i].find("content");
    if (content.get_if<Json::Array>() == nullptr || text_of(given[i]).empty()) continue;
    const auto [role, is_new] = by_role.try_emplace(given[i].find("role")->dump());
    if (is_new && by_role.size() <= kMaxRoles) role->second = reads_parts(chat_template, joined, i);
    if (role->second) messages[i].set("content", content);
  }
  return with_messages(joined, std::move(messages));
}

bool has_parts(const Json& message) {
  return message.find("content")->get_if<Json::Array>() != nullptr;
}

}  // namespace

Conversation adapt_to_template(const ChatTemplate& chat_template,
                               const Conversation& conversation) {
  const Json::Array& given = messages_of(conversation);
  Json::Array messages = given;
  const bool knows_developer = chat_template.mentions("developer");
  for (Json& message : messages) {
    if (has_role(message, "developer") && !knows_developer) message.set("role", "system");
    if (has_parts(message)) message.set("content", text_of(message));
  }
  CallForm form;
  const auto call = std::ranges::find_if(
      messages, [](const Json& message) { return !tool_calls_of(message).empty(); });
  if (call != messages.end())
    form = find_call_form(chat_template, conversation, {messages.begin(), call + 1});
  for (Json& message : messages) set_call_form(message, form);
  Conversation joined = with_messages(conversation, std::move(messages));
  joined.keeps_null_content = form.null_content;
  if (std::ranges::none_of(given, has_parts)) return joined;
  return with_parts_where_read(chat_template, joined, given);
}

std::string find_dropped_context(const ChatTemplate& chat_template,
                                 const Conversation& conversation) {
  Json::Array messages = messages_of(conversation);
  while (!messages.empty() && has_role(messages.back(), "assistant")) messages.pop_back();
  for (size_t i = 0; i < messages.size(); ++i) {
    if (!has_role(messages[i], "assistant")) messages[i].set("content", probe_text(i));
  }
  Conversation probe = with_messages(conversation, messages);
  const auto* tools = conversation.tools.get_if<Json::Array>();
  const std::string tool_name = probe_text(messages.size());
  if (tools != nullptr)
    probe.tools = Json::Array(1, with_function_member(tools->front(), "name", tool_name));
  const std::optional<std::string> text = chat_template.try_render(probe, true);
  if (!text) return "";
  if (tools != nullptr && !contains(*text, tool_name)) return "'tools'";
  size_t at = 0;  // Most templates keep the order, so one pass finds every message.
  for (size_t i = 0; i < messages.size(); ++i) {
    if (has_role(messages[i], "assistant")) continue;
    at = text->find(probe_text(i), at);
    if (at == std::string::npos) at = text->find(probe_text(i));
    if (at == std::string::npos)
      return "a message with the role " +
             quote(std::get<std::string>(messages[i].find("role")->value()));
  }
  return "";
}

}  // namespace shardfit::text
