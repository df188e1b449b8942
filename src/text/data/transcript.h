// Renders a conversation for training, and finds the spans of text that the assistant writes.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/numeric.h"
#include "text/chat_template.h"
#include "text/data/turn_end.h"

namespace shardfit::text {

/// A rendered conversation, with the byte ranges that the assistant writes.
struct Transcript {
  std::string text;
  std::vector<Range> assistant_spans;  ///< Each span includes its end token.
  bool is_truncated = false;           ///< Later turns were not rendered.
};

/// Returns transcripts that together train each assistant turn once. Most conversations need one
/// transcript. If the template rewrites a turn once others follow, for example by dropping its
/// reasoning, the next turn starts a new transcript. Each turn renders all earlier messages again,
/// so the work stops at the first prompt for which `is_too_long` is true.
std::vector<Transcript> render_transcripts(
    const ChatTemplate& chat_template, const Conversation& conversation, const StopTokens& stops,
    const std::function<bool(std::string_view)>& is_too_long);

/// Renders the whole conversation. A final assistant turn is rendered as it is for training.
std::string render_for_scoring(const ChatTemplate& chat_template, const Conversation& conversation,
                               const StopTokens& stops);

}  // namespace shardfit::text
