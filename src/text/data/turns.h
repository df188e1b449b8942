// Renders one assistant turn with a chat template, and finds where the answer starts and ends.
#pragma once

#include <optional>
#include <string>

#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace shardfit::text {

/// The text of the stop tokens that a model's files declare.
struct StopTokens {
  const Tokenizer& tokenizer;
  std::vector<std::string> all;
  std::string eos;  ///< Empty if the model has none.

  /// Whether the text ends with a stop token.
  bool ends(std::string_view text) const;
};

/// Describes how a template ends an assistant turn that is the last of its conversation.
struct TurnEnd {
  /// The text that the assistant writes after its content, through the end token.
  std::string closing;
  /// The text that the template adds after `closing`, such as a newline. The assistant does not
  /// write it.
  std::string trailer;
  /// True if the template writes no end token. `closing` is then the token that opens the next turn
  /// (as with GLM). If there is no such token, `closing` is the EOS.
  bool is_implied = false;
};

/// `before` holds the messages that precede the assistant's turn.
TurnEnd find_turn_end(const ChatTemplate& chat_template, const Conversation& before,
                      const StopTokens& stops);

/// One assistant turn: the prompt that `serve` would give the model, followed by the answer.
struct Turn {
  std::string text;     ///< The prompt and the answer, through the end token.
  size_t begin = 0;     ///< Byte offset of the answer in `text`.
  std::string trailer;  ///< The text that the template writes after the end token.
  /// The error to raise in training if the template cannot show part of this turn.
  std::string training_error;
};

/// Renders the assistant turns of one conversation. The arguments must outlive the renderer.
class TurnRenderer {
 public:
  TurnRenderer(const ChatTemplate& chat_template, const Conversation& conversation,
               const StopTokens& stops)
      : chat_template_(chat_template), conversation_(conversation), stops_(stops) {}

  /// Renders the turn in which the assistant extends the messages `before` to the messages `after`.
  Turn render(const Json::Array& before, Json::Array after);

 private:
  std::string render_messages(Json::Array messages, bool add_generation_prompt) const;
  std::string find_dropped_part(Json::Array messages) const;
  Turn render_from_prompt(const std::string& prompt, const Json::Array& before,
                          const Json::Array& after) const;
  void end_turn(Turn& turn, const Json::Array& after);
  std::string end_of_several_calls(Json::Array messages, std::string_view written) const;
  std::string token_after_calls(Json::Array messages, size_t trailer_size) const;

  const ChatTemplate& chat_template_;
  const Conversation& conversation_;
  const StopTokens& stops_;
  std::optional<TurnEnd> end_;
};

}  // namespace shardfit::text
