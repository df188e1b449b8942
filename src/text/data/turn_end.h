// Finds the tokens with which a chat template ends an assistant turn.
#pragma once

#include <string>
#include <vector>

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
  /// `before` holds the messages that precede the assistant's turn.
  static TurnEnd find(const ChatTemplate& chat_template, const Conversation& before,
                      const StopTokens& stops);

  /// The text that the assistant writes after its content, through the end token.
  std::string closing;
  /// The text that the template adds after `closing`, such as a newline. The assistant does not
  /// write it.
  std::string trailer;
  /// True if the template writes no end token. `closing` is then the token that opens the next
  /// turn, as with GLM, or else the EOS.
  bool is_implied = false;
};

/// Returns the special token or stop token that starts `text`, including any whitespace before the
/// token. Returns an empty string if there is no such token.
std::string leading_token(std::string_view text, const StopTokens& stops);

}  // namespace shardfit::text
