#include "text/data/turn_end.h"

#include <algorithm>

#include "text/data/markup.h"
#include "text/data/messages.h"

namespace shardfit::text {
namespace {

// Returns an empty string if the text has no stop token.
std::string_view through_first_stop(std::string_view text, const StopTokens& stops) {
  size_t end = std::string_view::npos;
  for (const std::string& stop : stops.all) {
    if (const size_t at = text.find(stop); at != std::string_view::npos)
      end = std::min(end, at + stop.size());
  }
  return end == std::string_view::npos ? "" : text.substr(0, end);
}

// `last` follows the answer at the end of a conversation, and `between` follows it in the middle.
std::string_view written_closing(std::string_view last, std::string_view between,
                                 const StopTokens& stops) {
  // Text that only the last turn has may end the whole conversation, as Phi-3's EOS does.
  const std::string_view always =
      without_trailing_blanks(last.substr(0, common_prefix_length(last, between)));
  for (const std::string_view text : {always, without_trailing_blanks(last)}) {
    if (const std::string_view stopped = through_first_stop(text, stops); !stopped.empty())
      return stopped;
    if (text.ends_with('>')) return text;
  }
  return "";
}

}  // namespace

bool StopTokens::ends(std::string_view text) const {
  return std::ranges::any_of(all, [&](const std::string& stop) { return text.ends_with(stop); });
}

std::string leading_token(std::string_view text, const StopTokens& stops) {
  const std::string_view rest = without_leading_blanks(text);
  const std::string_view tag = leading_tag(rest);
  const std::optional<TokenId> id = tag.empty() ? std::nullopt : stops.tokenizer.find(tag);
  if (!id || (!stops.tokenizer.is_special(*id) && !stops.ends(tag))) return "";
  return std::string(text.substr(0, text.size() - rest.size() + tag.size()));
}

TurnEnd TurnEnd::find(const ChatTemplate& chat_template, const Conversation& before,
                      const StopTokens& stops) {
  Json::Array messages = messages_of(before);
  const auto after_answer = [&](const char* role, size_t number) {
    messages.push_back(message_of(role, probe_text(number)));
    const std::string text =
        try_render(chat_template, with_messages(before, messages), false).value_or("");
    return std::string(text_after(text, probe_text(0)).value_or(""));
  };
  const std::string last = after_answer("assistant", 0);
  const std::string between = after_answer("user", 1);
  if (const std::string_view closing = written_closing(last, between, stops); !closing.empty())
    return {std::string(closing), last.substr(closing.size())};
  const size_t written = without_trailing_blanks(last).size();
  const std::string opener =
      leading_token(std::string_view(between).substr(std::min(written, between.size())), stops);
  return {opener.empty() ? stops.eos : opener, last.substr(written), true};
}

}  // namespace shardfit::text
