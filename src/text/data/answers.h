#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/numeric.h"
#include "text/chat_template.h"
#include "text/data/turn_end.h"

namespace shardfit::text {

/// A rendered conversation, and the bytes of it that the assistant writes.
struct Transcript {
  std::string text;
  std::vector<Range> answers;  ///< Each ends with its end token.
  bool is_cut = false;         ///< Later turns were not rendered.
};

/// The texts that train each of the assistant's turns once. Most conversations need one. A template
/// may change a turn once others follow, say by dropping its reasoning, and then the next turn
/// starts another text. Each turn costs renderings of all before it, so it stops at the first
/// prompt that `is_too_long`.
std::vector<Transcript> find_answers(const ChatTemplate& chat, const Conversation& conversation,
                                     const StopTokens& stops,
                                     const std::function<bool(std::string_view)>& is_too_long);

/// The whole conversation, with a last answer as training has it.
std::string whole_text(const ChatTemplate& chat, const Conversation& conversation,
                       const StopTokens& stops);

}  // namespace shardfit::text
