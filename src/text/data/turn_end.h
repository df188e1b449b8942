#pragma once

#include <string>
#include <vector>

#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace shardfit::text {

/// The tokens at which a model's files say that generation stops, as text.
struct StopTokens {
  const Tokenizer& tokenizer;
  std::vector<std::string> all;
  std::string eos;  ///< Empty if the model has none.

  /// Whether the text ends with one of them.
  bool ends(std::string_view text) const;
};

/// How a template ends the last turn of a conversation, if that is the assistant's.
struct TurnEnd {
  /// `before` has the messages up to an answer.
  static TurnEnd find(const ChatTemplate& chat, const Conversation& before,
                      const StopTokens& stops);

  /// What the assistant writes after its text, through the end token.
  std::string closing;
  /// What the template adds after that, such as a newline. The assistant does not write it.
  std::string trailer;
  /// Whether the template writes no end token there. `closing` is then the token that opens the
  /// next turn, as with GLM, or else the EOS.
  bool is_implied = false;
};

/// The special token or stop token with which `text` starts, with the white space before it. Empty
/// if there is none.
std::string leading_token(std::string_view text, const StopTokens& stops);

}  // namespace shardfit::text
