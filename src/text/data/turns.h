#pragma once

#include <optional>
#include <string>

#include "text/chat_template.h"
#include "text/data/turn_end.h"

namespace shardfit::text {

/// One answer as the model meets it: the prompt that `serve` would give it, then what it writes.
struct Turn {
  std::string text;     ///< Through the end token.
  size_t begin = 0;     ///< Where the answer starts.
  std::string trailer;  ///< What the template writes after the end token.
  /// The error for training on this turn, if the template has no place for a part of it.
  std::string fault;
};

/// Renders the answers of one conversation. Its arguments must outlive it.
class TurnRenderer {
 public:
  TurnRenderer(const ChatTemplate& chat, const Conversation& conversation, const StopTokens& stops)
      : chat_(chat), conversation_(conversation), stops_(stops) {}

  /// The turn in which the assistant goes from the messages `before` to the messages `after`.
  Turn render(const Json::Array& before, Json::Array after);

 private:
  std::string text(Json::Array messages, bool add_generation_prompt) const;
  std::string left_out(Json::Array messages) const;
  Turn opened(const std::string& prompt, const Json::Array& before, const Json::Array& after) const;
  void close(Turn& turn, const Json::Array& after);
  std::string end_of_several_calls(Json::Array messages, std::string_view written) const;
  std::string token_after_calls(Json::Array messages, size_t trailer_size) const;

  const ChatTemplate& chat_;
  const Conversation& conversation_;
  const StopTokens& stops_;
  std::optional<TurnEnd> end_;
};

}  // namespace shardfit::text
