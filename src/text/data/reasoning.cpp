#include "text/data/reasoning.h"

#include <array>

#include "base/strings.h"
#include "text/data/markup.h"
#include "text/data/messages.h"

namespace shardfit::text {
namespace {

constexpr std::array<Reasoning::Tags, 7> kReasoningTags = {
    {{"<think>", "</think>", "\n\n"},
     {"<|channel>thought", "<channel|>", ""},
     {"[THINK]", "[/THINK]", ""},
     {"<|START_THINKING|>", "<|END_THINKING|>", ""},
     {"<|inner_prefix|>", "<|inner_suffix|>", ""},
     {"<mm:think>", "</mm:think>", ""},
     {"<seed:think>", "</seed:think>", ""}}};

// Templates mark a turn without reasoning by an empty block, or by only one of its two tags.
size_t length_before_empty_block(std::string_view text, const Reasoning::Tags& tags) {
  for (const std::string_view tag : {tags.close, tags.open}) {
    const std::string_view bare = without_trailing_blanks(text);
    if (bare.ends_with(tag)) text = bare.substr(0, bare.size() - tag.size());
  }
  return text.size();
}

std::string_view after_empty_block(std::string_view text, const Reasoning::Tags& tags) {
  for (const std::string_view tag : {tags.open, tags.close}) {
    text = without_leading_blanks(text);
    consume(text, tag);
  }
  return without_leading_blanks(text);
}

}  // namespace

std::optional<Reasoning> Reasoning::find(const Json& message, const ChatTemplate& chat_template) {
  Reasoning found;
  found.answer_ = text_of(message);
  if (const std::string given = reasoning_of(message); !trim(given).empty()) {
    for (const Tags& tags : kReasoningTags) {
      if (chat_template.mentions(tags.close) || chat_template.mentions(tags.open))
        found.tags_ = &tags;
    }
    found.text_ = "\n" + std::string(trim(given)) + "\n";
    if (found.tags_ != nullptr) found.gap_ = found.tags_->gap;
    return found;
  }
  const std::string_view content = found.answer_;
  for (const Tags& tags : kReasoningTags) {
    const size_t end = content.find(tags.close);
    if (end == std::string_view::npos) continue;
    // The opening tag is missing where the generation prompt had it.
    std::string_view text = without_leading_blanks(content.substr(0, end));
    consume(text, tags.open);
    if (trim(text).empty()) return std::nullopt;
    const std::string_view rest = content.substr(end + tags.close.size());
    const std::string_view answer = without_leading_blanks(rest);
    found.tags_ = &tags;
    found.is_in_content_ = true;
    found.text_ = text;
    found.gap_ = rest.substr(0, rest.size() - answer.size());
    found.answer_ = std::string(answer);
    return found;
  }
  return std::nullopt;
}

Json Reasoning::replaced_in(Json message, const std::string& text) const {
  if (is_in_content_) {
    message.set("content", std::string(tags_->open) + text + std::string(tags_->close) + answer_);
    return message;
  }
  for (const char* key : kReasoningKeys) {
    if (message.find(key) != nullptr) message.set(key, text);
  }
  return message;
}

Json Reasoning::removed_from(Json message) const {
  for (const char* key : kReasoningKeys) message = without_member(message, key);
  if (is_in_content_) message.set("content", answer_);
  return message;
}

bool Reasoning::is_shown(std::string_view rendered, std::string_view text) const {
  const size_t at = rendered.rfind(text);
  if (at == std::string_view::npos || !is_in_content_) return at != std::string_view::npos;
  // A template that reads only a key writes an empty block, and the content's own block after it.
  std::string_view before = rendered.substr(0, at);
  if (before.ends_with(tags_->open)) before.remove_suffix(tags_->open.size());
  return !without_trailing_blanks(before).ends_with(tags_->close);
}

void Reasoning::insert(Turn& turn, std::string_view prompt) const {
  const std::string_view rendered = turn.text;
  const size_t start = length_before_empty_block(rendered.substr(0, turn.begin), *tags_);
  const bool prompt_opens = without_trailing_blanks(prompt).ends_with(tags_->open);
  std::string text =
      prompt_opens ? std::string(prompt) + std::string(without_leading_blanks(text_))
                   : std::string(rendered.substr(0, start)) + std::string(tags_->open) + text_;
  text.append(tags_->close)
      .append(gap_)
      .append(after_empty_block(rendered.substr(turn.begin), *tags_));
  turn.text = std::move(text);
  turn.begin = prompt_opens ? prompt.size() : start;
}

}  // namespace shardfit::text
