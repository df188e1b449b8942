// Implements `parse_row` of text/row.h, and finds the keys that training would wrongly ignore.

#include "text/row.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "shardfit/size.h"
#include "text/data/formats.h"
#include "text/data/messages.h"
#include "text/utf8.h"

namespace shardfit::text {
namespace {

struct DependentKey {
  std::string_view key;
  std::string_view required_key;
};
// Ignoring one of these keys beside another content key would silently change the tokens.
constexpr std::array<DependentKey, 3> kDependentKeys = {
    {{"completion", "prompt"}, {"tools", "messages"}, {"chat_template_kwargs", "messages"}}};

// Other trainers use these keys. Training here uses them only where `parse_row` reads them.
struct TrainingKey {
  std::string_view key;
  std::string_view remedy;
};
constexpr std::string_view kNeedsTurns = "give the row as 'messages', with it in its turn";
constexpr std::string_view kNeedsVariables = "put it in 'chat_template_kwargs'";
constexpr std::string_view kNeedsOneAnswer = "give the answer to learn as 'completion'";
constexpr std::string_view kNeedsEqualRows = "rows count equally, so remove it or the row";
constexpr std::array<TrainingKey, 21> kTrainingKeys = {
    {{"system", kNeedsTurns},
     {"system_prompt", kNeedsTurns},
     {"response", kNeedsTurns},
     {"instruction", kNeedsTurns},
     {"input", kNeedsTurns},
     {"output", kNeedsTurns},
     {"history", kNeedsTurns},
     {"reasoning", kNeedsTurns},
     {"reasoning_content", kNeedsTurns},
     {"thinking", kNeedsTurns},
     {"conversations", "keep one content key"},
     {"functions", "give them as 'tools'"},
     {"documents", kNeedsVariables},
     {"enable_thinking", kNeedsVariables},
     {"chosen", kNeedsOneAnswer},
     {"rejected", kNeedsOneAnswer},
     {"label", "remove the rows whose answer is not to be learned"},
     {"weight", kNeedsEqualRows},
     {"sample_weight", kNeedsEqualRows},
     {"loss_weight", kNeedsEqualRows},
     {"shift_labels", "give 'labels', which are not shifted"}}};

JsonField first_given(const JsonField& row, std::string_view key, std::string_view other_name) {
  const JsonField field = find_ignoring_case(row, key);
  return field.given() ? field : find_ignoring_case(row, other_name);
}

std::optional<std::string> system_of(const JsonField& row) {
  std::string system = first_given(row, "system", "system_prompt").string_or("");
  return system.empty() ? std::nullopt : std::optional(std::move(system));
}

// Data sets often hold the tools as JSON text, because their schemas differ from row to row.
Json parse_tools(const JsonField& given) {
  if (!given.given() || given.json() == "") return {};
  const bool is_text = given.is<std::string>();
  const Json parsed = is_text ? Json::parse(given.string(), given.where()) : Json();
  const JsonField tools = is_text ? JsonField(parsed, given.where()) : given;
  for (const JsonField& tool : tools.items()) {
    if (!tool.is<Json::Object>()) tool.reject("must be an object, the tool's JSON schema");
  }
  // Llama's templates would write their tool instructions even for an empty list.
  return tools.json() == Json::Array() ? Json() : tools.json();
}

Conversation parse_conversation(const JsonField& row, std::string_view key) {
  Json::Array messages = parse_messages(row[key]);
  if (const auto system = system_of(row); system && !has_role(messages.front(), "system"))
    messages.insert(messages.begin(), message_of("system", *system));
  Conversation conversation{.messages = std::move(messages),
                            .tools = parse_tools(find_ignoring_case(row, "tools"))};
  if (const JsonField variables = find_ignoring_case(row, "chat_template_kwargs");
      variables.given()) {
    for (const auto& [name, value] : variables.members()) {
      if (name == "messages" || name == "tools" || name == "add_generation_prompt") {
        value.reject("is set by the row and the command; remove it");
      }
      conversation.variables.emplace_back(name, value.json());
    }
  }
  return conversation;
}

Row::Prompt parse_prompt(const JsonField& row) {
  Row::Prompt prompt{.prompt = row["prompt"].string(), .system = system_of(row)};
  if (const JsonField completion = first_given(row, "completion", "response"); completion.given())
    prompt.completion = completion.string();
  return prompt;
}

// Data sets often keep the source columns from which their content was built.
bool holds_text(const Row& row, std::string_view text) {
  const auto has = [&](std::string_view whole) { return contains(whole, trim(text)); };
  if (const auto* plain = std::get_if<Row::Text>(&row.content)) return has(plain->text);
  if (const auto* pair = std::get_if<Row::Prompt>(&row.content))
    return has(pair->prompt) || has(pair->completion.value_or("")) ||
           has(pair->system.value_or(""));
  return std::ranges::any_of(
      messages_of(std::get<Conversation>(row.content)),
      [&](const Json& message) { return has(text_of(message)) || has(reasoning_of(message)); });
}

bool changes_nothing(const Row& row, std::string_view key, const Json& value) {
  const auto* text = value.get_if<std::string>();
  const std::string value_text = text != nullptr ? ascii_lower(trim(*text)) : value.dump();
  if (value_text.empty() || value_text == "[]") return true;
  // A false label marks a bad answer in TRL's unpaired preferences. Other labels are class labels.
  if (key == "label")
    return value_text != "false" || std::holds_alternative<Row::Text>(row.content);
  if (key.ends_with("weight")) return value_text == "1" || value_text == "1.0";
  // The ids were built from the other columns.
  if (std::holds_alternative<Row::Ids>(row.content)) return key != "shift_labels" && !is_media(key);
  return text != nullptr && !is_media(key) && holds_text(row, *text);
}

std::string find_training_error(const Row& row, const Json& object, std::string_view content) {
  for (const auto& [name, value] : *object.get_if<Json::Object>()) {
    const std::string key = ascii_lower(name);
    if (value.is_null() || name == content) continue;
    std::string_view remedy;
    if (const auto* known = std::ranges::find(kTrainingKeys, key, &TrainingKey::key);
        known != kTrainingKeys.end()) {
      remedy = known->remedy;
    } else if (is_media(key)) {
      remedy = "only text is supported";
    } else if (content != "input_ids" && key != "labels" && is_token_column(key)) {
      remedy = "it needs the 'input_ids' that it describes";
    }
    if (!remedy.empty() && !changes_nothing(row, key, value))
      return fmt::format("training does not support {} beside '{}'; {}", quote(name), content,
                         remedy);
  }
  return "";
}

Row parse_content(const JsonField& row, std::string_view key, std::string where) {
  if (key == "text") return {Row::Text{row[key].string()}, std::move(where)};
  if (key == "prompt") return {parse_prompt(row), std::move(where)};
  if (key == "input_ids") return parse_token_row(row, std::move(where));
  return {parse_conversation(row, key), std::move(where)};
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
  if (found.empty() && row["conversations"].given()) return "conversations";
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

JsonField find_ignoring_case(const JsonField& row, std::string_view key) {
  if (row[key].given()) return row[key];
  for (const auto& [name, value] : *row.json().get_if<Json::Object>()) {
    if (!value.is_null() && ascii_lower(name) == key) return row[name];
  }
  return row[key];
}

bool is_row_key(std::string_view key) {
  return std::ranges::count(kContentKeys, key) > 0 || key == "attention_mask" ||
         is_token_column(key) || is_media(key) ||
         std::ranges::count(kDependentKeys, key, &DependentKey::key) > 0 ||
         std::ranges::count(kTrainingKeys, key, &TrainingKey::key) > 0;
}

Row parse_row(const Json& object, std::string where) {
  const std::string_view key = content_key(object, where);
  const JsonField fields(object, where);
  for (const auto& [extra, required_key] : kDependentKeys) {
    const JsonField field = find_ignoring_case(fields, extra);
    if (field.given() && required_key != (key == "conversations" ? "messages" : key))
      field.reject(fmt::format("goes with '{}', not with '{}'", required_key, key));
  }
  Row row = parse_content(fields, key, std::move(where));
  row.training_error = find_training_error(row, object, key);
  if (row.training_error.empty() && std::holds_alternative<Conversation>(row.content))
    row.training_error = find_untrainable_message(fields[key]).value_or("");
  return row;
}

}  // namespace shardfit::text
