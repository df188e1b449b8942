#include "text/data/transcript.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "text/data/markup.h"
#include "text/data/messages.h"

namespace shardfit::text {
namespace {

/// A rendered conversation, with the byte ranges that the assistant writes.
struct Transcript {
  std::string text;
  std::vector<Range> assistant_spans;  ///< Each span includes its end token.
  bool is_truncated = false;           ///< Later turns were not rendered.
};

// OpenAI, Axolotl and ms-swift each have a key that takes a turn out of the loss.
bool is_trained(const Json& message, size_t index) {
  const bool is_answer = has_role(message, "assistant");
  bool trained = is_answer;
  if (has_role(message, "function_call") || has_role(message, "tool_call")) {
    fail(
        "training does not support the role of message {}; give the call in the assistant's "
        "'tool_calls'",
        index + 1);
  }
  for (const auto& [name, value] : *message.get_if<Json::Object>()) {
    const std::string key = ascii_lower(name);
    if (key == "function_call" || is_mask_key(key)) {
      fail(
          "training does not support the '{}' of message {}; use 'tool_calls' for calls, and a "
          "'weight' of 0 to leave out a turn",
          key, index + 1);
    }
    if (!is_weight_key(key)) continue;
    if (value == 0 || value == 0.0 || value == false) {
      trained = false;
    } else if (!is_answer || (value != 1 && value != 1.0 && value != true)) {
      fail("message {} has a '{}' of {}, but it must be 0, or 1 for the assistant", index + 1, key,
           quote(value.dump()));
    }
  }
  return trained;
}

/// One assistant message, with the messages around it.
struct MessageContext {
  MessageContext(const Json::Array& messages, size_t index)
      : before(messages.begin(), messages.begin() + static_cast<ptrdiff_t>(index)),
        message(messages[index]) {
    size_t next = index + 1;
    for (; next < messages.size() && has_role(messages[next], "tool"); ++next)
      results.push_back(messages[next]);
    is_continued = next < messages.size() && has_role(messages[next], "assistant");
  }

  /// Returns the earlier messages, followed by `last`.
  Json::Array ending_with(Json last) const {
    Json::Array messages = before;
    messages.push_back(std::move(last));
    return messages;
  }

  Json::Array with_results(Json last) const {
    Json::Array messages = ending_with(std::move(last));
    messages.insert(messages.end(), results.begin(), results.end());
    return messages;
  }

  Json::Array before;
  Json message;
  Json::Array results;        ///< The tool messages that follow `message`.
  bool is_continued = false;  ///< Whether an assistant message follows the tool results.
};

// Gemma 4's template shows the text of a message after the results of its calls, as their answer.
bool answers_its_results(const ChatTemplate& chat_template, const Conversation& conversation,
                         MessageContext context) {
  if (context.results.empty() || context.is_continued || tool_calls_of(context.message).empty() ||
      text_of(context.message).empty()) {
    return false;
  }
  context.message.set("content", probe_text(0));
  context.results.back().set("content", probe_text(1));
  const std::string text =
      render_probe(chat_template, conversation, context.with_results(context.message));
  return contains(text_after(text, probe_text(1)).value_or(""), probe_text(0));
}

// A message may hold calls and the answer to their results. The assistant writes it in two turns,
// and a tool writes between them.
std::vector<Turn> turns_of(TurnRenderer& renderer, const ChatTemplate& chat_template,
                           const Conversation& conversation, size_t index) {
  const MessageContext context(messages_of(conversation), index);
  const Json& message = context.message;
  Json unanswered = message;
  unanswered.set("content", "");
  if (answers_its_results(chat_template, conversation, context)) {
    const Json::Array prompt = context.with_results(unanswered);
    Json::Array answered = prompt;
    answered.push_back(message_of("assistant", text_of(message)));
    return {renderer.render(context.before, context.ending_with(unanswered)),
            renderer.render(prompt, std::move(answered))};
  }

  const Json* results = message.find("tool_responses");
  if (results == nullptr || *results == Json::Array())
    return {renderer.render(context.before, context.ending_with(message))};
  if (!chat_template.mentions("tool_responses"))
    return {{.training_error =
                 "the chat template has no place for its 'tool_responses'; give each as a "
                 "'tool' message"}};
  std::vector<Turn> turns;
  if (!tool_calls_of(message).empty())
    turns.push_back(renderer.render(
        context.before, context.ending_with(without_member(unanswered, "tool_responses"))));
  if (!text_of(message).empty())
    turns.push_back(renderer.render(context.ending_with(unanswered), context.ending_with(message)));
  return turns;
}

bool starts_blank(std::string_view text) {
  return without_leading_blanks(text).size() < text.size();
}

// Finds the assistant spans of `earlier` in the text of a later turn. The later text may differ in
// whitespace, and may lack tags, such as the empty reasoning block that Qwen3's template adds only
// to the last turn.
std::optional<std::vector<Range>> find_spans_in_later_text(const Transcript& earlier,
                                                           std::string_view later) {
  std::vector<Range> spans = earlier.assistant_spans;
  std::string_view rest = std::string_view(earlier.text).substr(0, spans.back().end);
  for (int64_t at = 0;;) {
    const size_t shared = common_prefix_length(rest, later.substr(at));
    if (shared == rest.size()) return spans;
    rest.remove_prefix(shared);
    at += static_cast<int64_t>(shared);
    const bool is_blank = starts_blank(rest);
    if (!is_blank && starts_blank(later.substr(at))) {
      for (Range& answer : spans) {
        answer.begin += answer.begin >= at ? 1 : 0;
        answer.end += answer.end > at ? 1 : 0;
      }
      ++at;
      continue;
    }
    const int64_t skipped = is_blank ? 1 : std::ssize(leading_tag(rest));
    const auto ends_answer = [&](Range answer) {
      return answer.end > at && answer.end <= at + skipped;
    };
    if (skipped == 0 || std::ranges::any_of(spans, ends_answer)) return std::nullopt;
    rest.remove_prefix(skipped);
    for (Range& answer : spans) {
      answer.begin -= std::clamp<int64_t>(answer.begin - at, 0, skipped);
      answer.end -= std::clamp<int64_t>(answer.end - at, 0, skipped);
    }
  }
}

void add_turn(std::vector<Transcript>& transcripts, const Turn& turn) {
  Transcript next{turn.text + turn.trailer};
  if (!transcripts.empty()) {
    const std::string_view prompt = std::string_view(turn.text).substr(0, turn.begin);
    if (auto earlier = find_spans_in_later_text(transcripts.back(), prompt)) {
      next.assistant_spans = std::move(*earlier);
      transcripts.pop_back();
    }
  }
  next.assistant_spans.push_back({static_cast<int64_t>(turn.begin), std::ssize(turn.text)});
  transcripts.push_back(std::move(next));
}

std::vector<Transcript> render_transcripts(const ChatTemplate& chat_template,
                                           const Conversation& conversation,
                                           const StopTokens& stops, size_t max_length) {
  size_t safe_bytes = max_length;  // A shorter prompt fits, since a token has at least a byte.
  const auto is_too_long = [&](std::string_view prompt) {
    if (prompt.size() < safe_bytes) return false;
    const size_t tokens = stops.tokenizer.encode(prompt, SpecialTokens::without).size();
    safe_bytes = prompt.size() + max_length - std::min(tokens, max_length);
    return tokens >= max_length;
  };
  const Json::Array& messages = messages_of(conversation);
  TurnRenderer renderer(chat_template, conversation, stops);
  std::vector<Transcript> transcripts;
  for (size_t index = 0; index < messages.size(); ++index) {
    if (!is_trained(messages[index], index)) continue;
    for (const Turn& turn : turns_of(renderer, chat_template, conversation, index)) {
      if (!turn.training_error.empty())
        fail("message {} cannot be trained: {}", index + 1, turn.training_error);
      if (is_too_long(std::string_view(turn.text).substr(0, turn.begin))) {
        transcripts.push_back({.is_truncated = true});
        return transcripts;
      }
      add_turn(transcripts, turn);
    }
  }
  return transcripts;
}

// The template writes the special tokens itself; adding them again would double the BOS.
Sample transcript_sample(const Tokenizer& tokenizer, const Transcript& transcript) {
  const std::string_view text = transcript.text;
  Sample sample{.ids = tokenizer.encode(text, SpecialTokens::without),
                .is_truncated = transcript.is_truncated};
  sample.loss_mask.resize(sample.ids.size());
  // The token at a span's edge is found by encoding the text up to that edge. Encoding starts at
  // the last special token that ended an answer, since no merge crosses a special token.
  int64_t start_byte = 0;
  int64_t start_token = 0;
  const auto tokens_up_to = [&](int64_t edge) {
    const std::vector<TokenId> ids =
        tokenizer.encode(text.substr(start_byte, edge - start_byte), SpecialTokens::without);
    const int64_t whole =
        std::ranges::mismatch(ids, std::span(sample.ids).subspan(start_token)).in1 - ids.begin();
    return Range{
        start_token + whole,
        std::min(start_token + whole + (whole < std::ssize(ids) ? 1 : 0), std::ssize(sample.ids))};
  };
  for (const Range answer : transcript.assistant_spans) {
    // A token that straddles an edge of the answer is part of it.
    const int64_t first = tokens_up_to(answer.begin).begin;
    const int64_t end = tokens_up_to(answer.end).end;
    if (first >= end) continue;
    std::fill(sample.loss_mask.begin() + first, sample.loss_mask.begin() + end, true);
    const TokenId last = sample.ids[end - 1];
    if (!tokenizer.is_special(last)) continue;
    sample.end_tokens.push_back(last);
    const std::string token_text = tokenizer.decode({&last, 1}, SpecialTokens::with);
    if (!text.substr(0, answer.end).ends_with(token_text) ||
        tokenizer.encode(token_text, SpecialTokens::without) != std::vector{last})
      continue;
    start_byte = answer.end - std::ssize(token_text);
    start_token = end - 1;
  }
  return sample;
}

}  // namespace

std::vector<Sample> training_samples(const ChatTemplate& chat_template,
                                     const Conversation& conversation, const StopTokens& stops,
                                     size_t max_length) {
  std::vector<Sample> samples;
  for (const Transcript& each : render_transcripts(chat_template, conversation, stops, max_length))
    samples.push_back(transcript_sample(stops.tokenizer, each));
  if (samples.empty()) samples.emplace_back();
  return samples;
}

std::string render_for_scoring(const ChatTemplate& chat_template, const Conversation& conversation,
                               const StopTokens& stops) {
  const Json::Array& messages = messages_of(conversation);
  if (has_role(messages.back(), "assistant")) {
    TurnRenderer renderer(chat_template, conversation, stops);
    const std::vector<Turn> turns =
        turns_of(renderer, chat_template, conversation, messages.size() - 1);
    if (!turns.empty() && turns.back().training_error.empty())
      return turns.back().text + turns.back().trailer;
  }
  return chat_template.render(conversation, false);
}

}  // namespace shardfit::text
