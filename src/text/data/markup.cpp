#include "text/data/markup.h"

#include <algorithm>

#include "base/error.h"

namespace shardfit::text {
namespace {

constexpr std::string_view kBlanks = " \t\r\n";

}  // namespace

std::string probe_text(size_t number) {
  return fmt::format("q7300418256n{}q", number);
}

std::string render_probe(const ChatTemplate& chat_template, const Conversation& conversation,
                         Json::Array messages, bool add_generation_prompt) {
  const Conversation probe = with_messages(conversation, std::move(messages));
  return chat_template.try_render(probe, add_generation_prompt).value_or("");
}

std::optional<std::string_view> text_after(std::string_view text, std::string_view part) {
  const size_t at = text.rfind(part);
  if (at == std::string_view::npos) return std::nullopt;
  return text.substr(at + part.size());
}

std::string_view without_leading_blanks(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kBlanks), text.size()));
}

std::string_view without_trailing_blanks(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::string_view leading_tag(std::string_view text) {
  if (!text.starts_with('<')) return {};
  const size_t end = text.find_first_of("<> \n", 1);
  return end != std::string_view::npos && text[end] == '>' ? text.substr(0, end + 1) : "";
}

size_t common_prefix_length(std::string_view a, std::string_view b) {
  size_t length = std::ranges::mismatch(a, b).in1 - a.begin();
  if (length == a.size() || length == b.size()) return length;
  const size_t open = a.substr(0, length).rfind('<');
  if (open != std::string_view::npos && open + leading_tag(a.substr(open)).size() > length)
    return open;
  return character_start(a, length);
}

std::pair<size_t, size_t> common_prefix_ignoring_space(std::string_view a, std::string_view b) {
  size_t in_a = common_prefix_length(a, b);
  size_t in_b = in_a;
  for (;;) {
    const std::string_view rest_of_a = without_leading_blanks(a.substr(in_a));
    const std::string_view rest_of_b = without_leading_blanks(b.substr(in_b));
    const size_t more = common_prefix_length(rest_of_a, rest_of_b);
    if (more == 0) return {in_a, in_b};
    in_a = a.size() - rest_of_a.size() + more;
    in_b = b.size() - rest_of_b.size() + more;
  }
}

}  // namespace shardfit::text
