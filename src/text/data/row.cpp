#include "text/row.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "shardfit/size.h"
#include "text/data/formats.h"

namespace shardfit::text {
namespace {

// For a key that goes with a content key. A misspelled content key is an error, but passing over
// a "Completion" would change the tokens in silence.
JsonField in_any_case(const JsonField& row, std::string_view key) {
  if (row[key].given()) return row[key];
  for (const auto& [name, value] : *row.json().get_if<Json::Object>()) {
    if (!value.is_null() && ascii_lower(name) == key) return row[name];
  }
  return row[key];
}

// A JsonField for each item would take many times the memory of a long row.
Row::Ids parse_ids(const JsonField& field) {
  const auto* items = field.json().get_if<Json::Array>();
  if (items == nullptr) field.reject("must be a list of token ids, such as [1, 2, 3]");
  Row::Ids ids;
  ids.reserve(items->size());
  for (const Json& item : *items) {
    double id = -1;
    if (const auto* whole = item.get_if<int64_t>()) id = static_cast<double>(*whole);
    if (const auto* real = item.get_if<double>()) id = *real;
    if (id < 0 || id >= limits::kVocabulary || std::trunc(id) != id) {
      field.reject(fmt::format("has {} at index {}; a token id is a whole number from 0 to {}",
                               excerpt(item.dump(), 60), ids.size(), limits::kVocabulary - 1));
    }
    ids.push_back(static_cast<TokenId>(id));
  }
  return ids;
}

Json without_padding(const JsonField& list, const JsonField& mask) {
  if (!list.given() || !mask.given()) return list.given() ? list.json() : Json();
  const Row::Ids marks = parse_ids(mask);
  const auto* items = list.json().get_if<Json::Array>();
  if (items == nullptr || items->size() != marks.size() ||
      std::ranges::any_of(marks, [](TokenId mark) { return mark > 1; })) {
    mask.reject("must have a 0 or a 1 for each of 'input_ids' and 'labels'");
  }
  Json::Array kept;
  for (size_t i = 0; i < marks.size(); ++i) {
    if (marks[i] == 1) kept.push_back((*items)[i]);
  }
  return kept;
}

Row parse_ids_row(const JsonField& row, const std::string& where) {
  const JsonField mask = in_any_case(row, "attention_mask");
  Row::Ids ids = parse_ids(row["input_ids"]);
  if (mask.given()) {
    const Json kept = without_padding(row["input_ids"], mask);
    ids = parse_ids(JsonField(kept, where));
  }
  return {std::move(ids), where, without_padding(in_any_case(row, "labels"), mask)};
}

// Clients also put these beside the text, where a template would pass over them.
void refuse_media(const JsonField& holder) {
  for (const char* key : {"audio", "audio_url", "audios", "image", "image_url", "images",
                          "input_audio", "video", "video_url", "videos"}) {
    if (holder[key].given() && holder[key].json() != Json(Json::Array())) {
      holder[key].reject("is not text, and only text is supported");
    }
  }
}

// Most templates of text models can only take a string.
std::string parse_content(const JsonField& content) {
  if (!content.is<Json::Array>()) return content.string();
  std::string text;
  for (const JsonField& part : content.items()) {
    if (const std::string& type = part["type"].string(); type != "text") {
      part.reject(
          fmt::format("is a part of type {}; only 'text' parts are supported", quote(type)));
    }
    refuse_media(part);
    text += part["text"].string();
  }
  return text;
}

// Templates and the search for answers compare these in lower case. Others are the template's own.
std::string parse_role(const JsonField& role) {
  for (const char* known : {"system", "developer", "user", "assistant", "tool"}) {
    if (ascii_lower(trim(role.string())) == known) return known;
  }
  return role.string();
}

Json parse_message(const JsonField& field) {
  refuse_media(field);
  Json::Object members;
  for (const auto& [key, value] : field.members()) {
    // As in transformers: a template would print "None".
    if (value.given()) members.emplace_back(key, value.json());
  }
  Json message = std::move(members);
  message.set("role", parse_role(field["role"]));
  if (field["content"].given() || !field["tool_calls"].given()) {
    message.set("content", parse_content(field["content"]));
  }
  return message;
}

Conversation parse_conversation(const JsonField& row) {
  Json::Array messages;
  for (const JsonField& item : row["messages"].items()) messages.push_back(parse_message(item));
  if (messages.empty()) row["messages"].reject("is empty; it needs at least one message");
  Conversation conversation{.messages = std::move(messages)};

  if (const JsonField tools = in_any_case(row, "tools"); tools.given()) {
    for (const JsonField& tool : tools.items()) {
      if (!tool.is<Json::Object>()) tool.reject("must be an object, the tool's JSON schema");
    }
    conversation.tools = tools.json();
  }
  if (const JsonField variables = in_any_case(row, "chat_template_kwargs"); variables.given()) {
    for (const auto& [name, value] : variables.members()) {
      if (name == "messages" || name == "tools" || name == "add_generation_prompt") {
        value.reject("is set by the row and the command; remove it");
      }
      conversation.variables.emplace_back(name, value.json());
    }
  }
  return conversation;
}

std::string keys_in_words(const Json::Object& members) {
  constexpr size_t kShown = 8;
  std::vector<std::string> keys;
  for (const auto& [key, value] : members) {
    if (!value.is_null() && keys.size() < kShown) keys.push_back(quote(key));
  }
  return keys.empty() ? "nothing" : join(keys, ", ");
}

std::string_view content_key(const Json& object, const std::string& where) {
  const JsonField row(object, where);
  std::string_view found;
  for (const std::string_view key : kContentKeys) {
    if (!row[key].given()) continue;
    if (!found.empty()) {
      fail("{} has both '{}' and '{}'; a row takes one of them, so remove the other", where, found,
           key);
    }
    found = key;
  }
  if (found.empty()) {
    fail("{}: a row needs {}, and this one has {}", where, kContentKeysInWords,
         keys_in_words(*object.get_if<Json::Object>()));
  }
  return found;
}

}  // namespace

void check_row_size(uint64_t bytes, std::string_view where) {
  if (bytes <= limits::kRowBytes) return;
  fail("{} is longer than the limit of {} for a row; split it, or close its quotes and brackets",
       where, format_size(limits::kRowBytes));
}

Row parse_row(const Json& object, std::string where) {
  const std::string_view key = content_key(object, where);
  const JsonField row(object, where);
  // Ignoring one of these would change the tokens in silence.
  for (const auto& [extra, owner] : {std::pair{"completion", "prompt"},
                                     {"tools", "messages"},
                                     {"chat_template_kwargs", "messages"}}) {
    if (const JsonField field = in_any_case(row, extra); key != owner && field.given()) {
      field.reject(fmt::format("goes with '{}', not with '{}'", owner, key));
    }
  }

  if (key == "text") return {Row::Text{row[key].string()}, std::move(where)};
  if (key == "messages") return {parse_conversation(row), std::move(where)};
  if (key == "input_ids") return parse_ids_row(row, where);
  Row::Prompt prompt{.prompt = row[key].string()};
  if (const JsonField completion = in_any_case(row, "completion"); completion.given())
    prompt.completion = completion.string();
  return {std::move(prompt), std::move(where)};
}

}  // namespace shardfit::text
