#include "text/data/answers.h"

#include <algorithm>

#include "base/error.h"

namespace shardfit::text {
namespace {

constexpr std::string_view kStandIn = "\uE000answer\uE001";

int64_t shared_start(std::string_view a, std::string_view b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

class AnswerFinder {
 public:
  AnswerFinder(const ChatTemplate& chat, const Conversation& conversation,
               std::string_view rendered)
      : chat_(chat),
        conversation_(conversation),
        messages_(*conversation.messages.get_if<Json::Array>()),
        rendered_(rendered) {}

  // Most templates render the start of a conversation as the start of the whole.
  Range answer(size_t turn) const {
    const std::string opening = turn == 0 ? "" : render(turn, std::nullopt, true);
    const std::string closed = render(turn + 1, std::nullopt, false);
    const bool opens = turn > 0 && rendered_.starts_with(opening);
    const bool closes = rendered_.starts_with(closed);
    const Range found = opens && closes ? Range() : by_stand_in(turn);
    return {opens ? std::ssize(opening) : found.begin, closes ? std::ssize(closed) : found.end};
  }

 private:
  std::string render(size_t turns, std::optional<size_t> replaced, bool opens) const {
    Json::Array some(messages_.begin(), messages_.begin() + static_cast<ptrdiff_t>(turns));
    if (replaced) some[*replaced].set("content", std::string(kStandIn));
    return chat_.render({std::move(some), conversation_.tools, conversation_.variables}, opens);
  }

  // Others change a turn once more follow, say by dropping its reasoning. With a stand-in for its
  // text, the turn ends as it would at the end, and what comes after that is the same in both.
  Range by_stand_in(size_t turn) const {
    const std::string whole = render(messages_.size(), turn, false);
    const std::string closed = render(turn + 1, turn, false);
    const size_t at = whole.find(kStandIn);
    if (at != std::string::npos && closed.find(kStandIn) != std::string::npos) {
      std::string_view later = std::string_view(whole).substr(at);
      later.remove_prefix(
          shared_start(later, std::string_view(closed).substr(closed.find(kStandIn))));
      if (rendered_.ends_with(later)) {
        return {shared_start(rendered_, std::string_view(whole).substr(0, at)),
                std::ssize(rendered_) - std::ssize(later)};
      }
    }
    fail(
        "the chat template does not show where message {} lies; give the row as 'input_ids' and "
        "'labels'",
        turn + 1);
  }

  const ChatTemplate& chat_;
  const Conversation& conversation_;
  const Json::Array& messages_;
  std::string_view rendered_;
};

}  // namespace

void find_answers(const ChatTemplate& chat, const Conversation& conversation,
                  const std::string& rendered, const std::function<bool(Range)>& take) {
  const AnswerFinder finder(chat, conversation, rendered);
  const Json::Array& messages = *conversation.messages.get_if<Json::Array>();
  for (size_t turn = 0; turn < messages.size(); ++turn) {
    if (*messages[turn].find("role") == "assistant" && !take(finder.answer(turn))) return;
  }
}

}  // namespace shardfit::text
