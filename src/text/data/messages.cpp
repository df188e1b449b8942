#include "text/data/messages.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit::text {
namespace {

// Clients also put media keys beside the text, where a template would ignore them.
void refuse_media(const JsonField& holder) {
  for (const auto& [key, value] : holder.members()) {
    if (is_media(key) && value.given() && value.json() != Json::Array())
      value.reject("is not text, and only text is supported");
  }
}

Json parse_message_content(const JsonField& content) {
  if (!content.is<Json::Array>()) return content.string();
  Json::Array parts;
  for (const JsonField& part : content.items()) {
    if (const std::string& type = part["type"].string(); type != "text") {
      part.reject(
          fmt::format("is a part of type {}; only 'text' parts are supported", quote(type)));
    }
    refuse_media(part);
    parts.emplace_back(Json::Object{{"type", "text"}, {"text", part["text"].string()}});
  }
  return parts.empty() ? Json("") : Json(std::move(parts));
}

// Standard roles are converted to lower case, as templates and training expect. Other roles are
// specific to a template, and stay unchanged.
std::string parse_role(const JsonField& role) {
  std::string name = ascii_lower(trim(role.string()));
  if (name == "human") return "user";
  for (const char* alias : {"gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"}) {
    if (name == alias) return "assistant";
  }
  for (const char* known : {"system", "developer", "user", "assistant", "tool"}) {
    if (name == known) return name;
  }
  return role.string();
}

void check_tool_calls(const JsonField& calls) {
  for (const JsonField& call : calls.items()) {
    if (!call.is<Json::Object>()) call.reject("must be an object");
    const JsonField arguments = (call["function"].given() ? call["function"] : call)["arguments"];
    if (arguments.is<std::string>() && !trim(arguments.string()).empty())
      Json::parse(arguments.string(), arguments.where());
  }
}

Json parse_message(const JsonField& field) {
  refuse_media(field);
  // ShareGPT's names for the two keys.
  const char* role_key = !field["role"].given() && field["from"].given() ? "from" : "role";
  const char* content_key =
      !field["content"].given() && field["value"].given() ? "value" : "content";
  Json::Object members;
  for (const auto& [key, value] : *field.json().get_if<Json::Object>()) {
    // Nulls are dropped as in transformers, because a template would print "None".
    if (value.is_null() || (key == "tool_calls" && value == Json::Array())) continue;
    if (key == role_key) {
      members.emplace_back("role", Json());
    } else if (key == content_key) {
      members.emplace_back("content", Json());
    } else {
      members.emplace_back(key, value);
    }
  }
  Json message = std::move(members);
  message.set("role", parse_role(field[role_key]));
  if (field["tool_calls"].given()) check_tool_calls(field["tool_calls"]);
  const bool may_be_empty = has_role(message, "assistant") || field["tool_calls"].given();
  const JsonField content = field[content_key];
  message.set("content", may_be_empty && !content.given() ? "" : parse_message_content(content));
  return message;
}

}  // namespace

Json::Array parse_messages(const JsonField& list) {
  Json::Array messages;
  for (const JsonField& item : list.items()) messages.push_back(parse_message(item));
  if (messages.empty()) list.reject("is empty; it needs at least one message");
  return messages;
}

std::optional<std::string> find_untrainable_message(const JsonField& list) {
  size_t number = 0;
  for (const JsonField& item : list.items()) {
    ++number;
    const JsonField calls = item["tool_calls"];
    if (!item["content"].given() && !item["value"].given() &&
        (!calls.given() || calls.json() == Json::Array()))
      return fmt::format("message {} has neither 'content' nor 'tool_calls'", number);
    if (!item["content"].is<Json::Array>()) continue;
    for (const JsonField& part : item["content"].items()) {
      for (const auto& [key, value] : part.members()) {
        if (value.given() && (is_weight_key(ascii_lower(key)) || is_mask_key(ascii_lower(key)))) {
          return fmt::format("training does not support the {} of a part of message {}", quote(key),
                             number);
        }
      }
    }
  }
  return std::nullopt;
}

bool is_weight_key(std::string_view key) {
  return key == "weight" || key == "train" || key == "training" || key == "loss";
}

bool is_mask_key(std::string_view key) {
  return key == "mask" || key == "masked" || key == "loss_mask" || key == "loss_scale" ||
         key == "train_detail";
}

bool is_media(std::string_view key) {
  constexpr std::array<std::string_view, 10> kKeys = {
      "audio",  "audio_url",   "audios", "image",     "image_url",
      "images", "input_audio", "video",  "video_url", "videos"};
  return std::ranges::count(kKeys, key) > 0;
}

Json message_of(std::string role, std::string content) {
  return Json::Object{{"role", std::move(role)}, {"content", std::move(content)}};
}

const Json::Array& messages_of(const Conversation& conversation) {
  return std::get<Json::Array>(conversation.messages.value());
}

Conversation with_messages(const Conversation& conversation, Json::Array messages) {
  return {std::move(messages), conversation.tools, conversation.variables,
          conversation.keeps_null_content};
}

bool has_role(const Json& message, std::string_view role) {
  return std::get<std::string>(message.find("role")->value()) == role;
}

std::string text_of(const Json& message) {
  const Json& content = *message.find("content");
  if (const auto* text = content.get_if<std::string>()) return *text;
  std::vector<std::string> texts;
  if (const auto* parts = content.get_if<Json::Array>()) {
    for (const Json& part : *parts)
      texts.push_back(std::get<std::string>(part.find("text")->value()));
  }
  return join(texts, "\n");
}

std::string reasoning_of(const Json& message) {
  std::string reasoning;
  for (const char* key : kReasoningKeys) {
    const Json* found = message.find(key);
    if (const auto* text = found != nullptr ? found->get_if<std::string>() : nullptr)
      reasoning = *text;
  }
  return reasoning;
}

const Json::Array& tool_calls_of(const Json& message) {
  static const Json::Array none;
  const Json* calls = message.find("tool_calls");
  return calls != nullptr ? std::get<Json::Array>(calls->value()) : none;
}

const Json& function_of(const Json& call) {
  const Json* function = call.find("function");
  return function != nullptr && function->get_if<Json::Object>() != nullptr ? *function : call;
}

Json with_function_member(Json call, std::string_view key, Json value) {
  if (&function_of(call) == &call) {
    call.set(key, std::move(value));
    return call;
  }
  Json function = function_of(call);
  function.set(key, std::move(value));
  call.set("function", std::move(function));
  return call;
}

Json without_member(const Json& object, std::string_view key) {
  Json::Object members = std::get<Json::Object>(object.value());
  std::erase_if(members, [&](const auto& member) { return member.first == key; });
  return members;
}

}  // namespace shardfit::text
