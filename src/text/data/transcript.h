// Renders a conversation for training, and finds the spans of text that the assistant writes.
#pragma once

#include "text/data/turns.h"
#include "text/prompt_encoder.h"

namespace shardfit::text {

/// Returns training samples in which each assistant turn counts toward the loss exactly once. Most
/// conversations need one sample. Some templates rewrite earlier turns, for example by dropping
/// their reasoning. The turn after a rewritten one then starts a new sample. Rendering stops once a
/// prompt reaches `max_length` tokens, because each turn renders all earlier messages again. The
/// caller truncates the samples.
std::vector<Sample> training_samples(const ChatTemplate& chat_template,
                                     const Conversation& conversation, const StopTokens& stops,
                                     size_t max_length);

/// Renders the whole conversation. A final assistant turn is rendered as it is for training.
std::string render_for_scoring(const ChatTemplate& chat_template, const Conversation& conversation,
                               const StopTokens& stops);

}  // namespace shardfit::text
