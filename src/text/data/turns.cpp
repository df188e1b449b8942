#include "text/data/turns.h"

#include <algorithm>

#include "base/strings.h"
#include "text/data/markup.h"
#include "text/data/messages.h"
#include "text/data/reasoning.h"

namespace shardfit::text {
namespace {

constexpr const char* kNoOpening =
    "the chat template does not show where it starts; give the row as 'input_ids' and 'labels'";

Json::Array with_last(Json::Array messages, Json message) {
  messages.back() = std::move(message);
  return messages;
}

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

// Returns the special token or stop token that starts `text`, including any whitespace before the
// token. Returns an empty string if there is no such token.
std::string leading_token(std::string_view text, const StopTokens& stops) {
  const std::string_view rest = without_leading_blanks(text);
  const std::string_view tag = leading_tag(rest);
  const std::optional<TokenId> id = tag.empty() ? std::nullopt : stops.tokenizer.find(tag);
  if (!id || (!stops.tokenizer.is_special(*id) && !stops.ends(tag))) return "";
  return std::string(text.substr(0, text.size() - rest.size() + tag.size()));
}

}  // namespace

bool StopTokens::ends(std::string_view text) const {
  return std::ranges::any_of(all, [&](const std::string& stop) { return text.ends_with(stop); });
}

TurnEnd find_turn_end(const ChatTemplate& chat_template, const Conversation& before,
                      const StopTokens& stops) {
  Json::Array messages = messages_of(before);
  const auto after_answer = [&](const char* role, size_t number) {
    messages.push_back(message_of(role, probe_text(number)));
    const std::string text = render_probe(chat_template, before, messages);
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

std::string TurnRenderer::render_messages(Json::Array messages, bool add_generation_prompt) const {
  return chat_template_.render(with_messages(conversation_, std::move(messages)),
                               add_generation_prompt);
}

Turn TurnRenderer::render(const Json::Array& before, Json::Array after) {
  const std::optional<Reasoning> reasoning = Reasoning::find(after.back(), chat_template_);
  const Json plain = reasoning ? reasoning->removed_from(after.back()) : after.back();
  bool drops_reasoning = false;
  if (reasoning) {
    // A template may drop the reasoning even from the last turn, as DeepSeek-R1's does.
    const Json probe = reasoning->replaced_in(after.back(), probe_text(0));
    drops_reasoning =
        !reasoning->is_shown(render_messages(with_last(after, probe), false), probe_text(0));
  }
  std::string error = find_dropped_part(with_last(after, plain));
  if (drops_reasoning) after.back() = plain;

  const std::string prompt = before.empty() ? "" : render_messages(before, true);
  Turn turn = render_from_prompt(prompt, before, after);
  if (drops_reasoning && reasoning->can_be_inserted()) {
    reasoning->insert(turn, prompt);
  } else if (drops_reasoning) {
    error =
        "the chat template has no place for its 'reasoning_content'; remove that, or put it in "
        "'content'";
  }
  end_turn(turn, after);
  if (!error.empty()) turn.training_error = std::move(error);
  return turn;
}

// Returns an error text if the template drops the content or tool calls of the last message.
std::string TurnRenderer::find_dropped_part(Json::Array messages) const {
  Json& message = messages.back();
  const bool has_text = !trim(text_of(message)).empty();
  if (has_text) message.set("content", probe_text(0));
  Json::Array calls = tool_calls_of(message);
  for (size_t i = 0; i < calls.size(); ++i) {
    // Kimi's template shows a call's id in place of its name.
    const Json* given = function_of(calls[i]).find("arguments");
    const Json arguments = Json::Object{{"a", probe_text(i + 1)}};
    const bool as_text = given != nullptr && given->get_if<std::string>() != nullptr;
    calls[i] = with_function_member(with_function_member(calls[i], "name", probe_text(i + 1)),
                                    "arguments", as_text ? Json(arguments.dump()) : arguments);
  }
  if (!calls.empty()) message.set("tool_calls", calls);
  const std::string shown = render_messages(std::move(messages), false);
  const bool shows_text = !has_text || contains(shown, probe_text(0));
  size_t shown_calls = 0;
  while (shown_calls < calls.size() && contains(shown, probe_text(shown_calls + 1))) ++shown_calls;
  if (shown_calls == calls.size() && shows_text) return "";
  if (calls.empty()) return "the chat template leaves out its 'content'";
  if (shown_calls > 0 && shown_calls < calls.size())
    return "the chat template shows only the first of its 'tool_calls'; give each call a message";
  if (has_text)
    return "the chat template cannot show both its 'content' and its 'tool_calls'; remove one";
  return "the chat template has no place for its 'tool_calls'";
}

Turn TurnRenderer::render_from_prompt(const std::string& prompt, const Json::Array& before,
                                      const Json::Array& after) const {
  std::string closed = render_messages(after, false);
  if (!before.empty() && closed.starts_with(prompt)) return {std::move(closed), prompt.size()};

  if (before.empty()) {
    const std::string other = render_messages({message_of("assistant", probe_text(0))}, false);
    const size_t begin = common_prefix_length(other.substr(0, other.find(probe_text(0))), closed);
    return {std::move(closed), begin};
  }

  // The prompt may end with more than the turn's opening, such as `<think>`. Its history may differ
  // too: Mistral's templates move the system message. So only the text after the previous message
  // is compared, and the history is the prompt's.
  const auto after_previous = [&](Json::Array messages, bool add_generation_prompt) {
    if (after.size() > before.size()) messages[before.size() - 1].set("content", probe_text(1));
    const std::string whole = render_messages(std::move(messages), add_generation_prompt);
    return std::string(text_after(whole, probe_text(1)).value_or(whole));
  };
  Json::Array reworded = after;  // The answer's first words may equal the prompt's last by chance.
  reworded.back().set("content", probe_text(0));
  const std::string opening = after_previous(before, true);
  const std::string turn = after_previous(after, false);
  const std::string other = after_previous(std::move(reworded), false);
  const auto [in_opening, in_turn] = common_prefix_ignoring_space(
      std::string_view(opening).substr(0, common_prefix_ignoring_space(opening, other).first),
      turn);
  const std::string_view unused = std::string_view(opening).substr(in_opening);
  const std::string_view answer = std::string_view(turn).substr(in_turn);
  if (!prompt.ends_with(unused) || !closed.ends_with(answer))
    return {.text = std::move(closed), .training_error = kNoOpening};
  // Command R's template puts an instruction before the last tag of the opening.
  if (const std::string_view tag = leading_tag(answer);
      !tag.empty() && unused.ends_with(tag) &&
      std::string_view(other).substr(in_turn).starts_with(tag)) {
    return {prompt + std::string(answer.substr(tag.size())), prompt.size()};
  }
  size_t begin = prompt.size() - unused.size();
  std::string joined = prompt.substr(0, begin).append(answer);
  // If the opening and the turn share no whole tag, they differ in how the previous message ends.
  if (opening.find_first_of(">]") >= in_opening && opening == after_previous(before, false) &&
      !without_leading_blanks(unused).empty()) {
    const std::string plain =
        after_previous(with_last(after, message_of("assistant", probe_text(0))), false);
    const size_t template_part =
        common_prefix_length(turn, plain.substr(0, plain.find(probe_text(0))));
    begin += std::max(template_part, in_turn) - in_turn;
  }
  return {std::move(joined), begin};
}

void TurnRenderer::end_turn(Turn& turn, const Json::Array& after) {
  if (!end_) {
    const Json::Array before(after.begin(), after.end() - 1);
    end_ = find_turn_end(chat_template_, with_messages(conversation_, before), stops_);
  }
  std::string_view answer = std::string_view(turn.text).substr(turn.begin);
  if (answer.ends_with(end_->trailer)) answer.remove_suffix(end_->trailer.size());
  if (!end_->is_implied) answer = without_trailing_blanks(answer);
  const bool has_end = !end_->is_implied || stops_.ends(answer);
  turn.trailer = turn.text.substr(turn.begin + answer.size());
  turn.text.resize(turn.begin + answer.size());
  if (has_end) {
    if (tool_calls_of(after.back()).empty() || stops_.ends(turn.text) ||
        turn.text.ends_with(end_->closing))
      return;
    const std::string_view written = std::string_view(turn.text).substr(turn.begin);
    turn.text += written.ends_with('>') ? end_of_several_calls(after, written) : end_->closing;
    return;
  }
  const std::string opener =
      tool_calls_of(after.back()).empty() ? "" : token_after_calls(after, turn.trailer.size());
  const std::string& closing = opener.empty() ? end_->closing : opener;
  turn.text += closing;
  if (!closing.empty()) turn.trailer.clear();
}

// DeepSeek-R1's first template ends a turn of tool calls only after a second call. Returns that
// ending, or an empty string for other templates, which have their own token for it.
std::string TurnRenderer::end_of_several_calls(Json::Array messages,
                                               std::string_view written) const {
  const std::string one = render_messages(messages, false);
  Json::Array calls = tool_calls_of(messages.back());
  calls.push_back(calls.back());
  messages.back().set("tool_calls", std::move(calls));
  const std::string more = render_probe(chat_template_, conversation_, std::move(messages));
  const size_t last_tag = written.rfind('<');
  if (last_tag == std::string_view::npos || !more.starts_with(without_trailing_blanks(one)))
    return "";
  return std::string(
      without_trailing_blanks(text_after(more, written.substr(last_tag)).value_or("")));
}

// Returns the token that opens a tool result, such as GLM's `<|observation|>`.
std::string TurnRenderer::token_after_calls(Json::Array messages, size_t trailer_size) const {
  const std::string closed = render_messages(messages, false);
  Json result = message_of("tool", probe_text(0));
  if (const Json* id = tool_calls_of(messages.back()).back().find("id"))
    result.set("tool_call_id", *id);
  messages.push_back(std::move(result));
  const std::string whole = render_probe(chat_template_, conversation_, std::move(messages));
  const std::string_view written = std::string_view(closed).substr(0, closed.size() - trailer_size);
  if (!whole.starts_with(written)) return "";
  return leading_token(std::string_view(whole).substr(written.size()), stops_);
}

}  // namespace shardfit::text
