// Implements the public `Input`, which holds a text, a prompt, chat messages or token ids.

#include "shardfit/input.h"

#include "text/row.h"

namespace shardfit {
namespace {

constexpr const char* kWhere = "the prompt";

}  // namespace

Input::Input(text::Row row) : row_(std::make_shared<const text::Row>(std::move(row))) {}

Input Input::text(std::string text) {
  return Input({text::Row::Text{std::move(text)}, kWhere});
}

Input Input::prompt(std::string prompt) {
  return Input({text::Row::Prompt{std::move(prompt)}, kWhere});
}

Input Input::messages(const std::vector<Message>& messages) {
  Json::Array list;
  for (const Message& message : messages) {
    list.emplace_back(Json::Object{{"role", message.role}, {"content", message.content}});
  }
  return Input(text::parse_row(Json::Object{{"messages", std::move(list)}}, "the conversation"));
}

Input Input::token_ids(std::vector<int32_t> ids) {
  return Input({std::move(ids), kWhere});
}

Input Input::from_json(std::string_view row) {
  return Input(text::parse_row(Json::parse(row, "the row"), "the row"));
}

void Input::read_rows(const std::filesystem::path& path, const std::function<void(Input)>& take) {
  const std::unique_ptr<text::RowReader> reader = text::open_json_lines(path);
  while (std::optional<text::Row> row = reader->next()) take(Input(std::move(*row)));
}

}  // namespace shardfit
