// Converts messages to the form that a particular chat template expects.
#pragma once

#include <string>

#include "text/chat_template.h"

namespace shardfit::text {

/// Adapts parsed messages to the template. Templates differ in three ways:
/// - The system role may be named "system" or "developer".
/// - Content may be a string or a list of parts.
/// - Tool call arguments may be an object or JSON text.
Conversation adapt_to_template(const ChatTemplate& chat_template, const Conversation& conversation);

/// Checks whether the template leaves part of the conversation out of the prompt. Returns a
/// description of one such part, such as "'tools'", or an empty string if nothing is left out.
std::string find_dropped_context(const ChatTemplate& chat_template,
                                 const Conversation& conversation);

}  // namespace shardfit::text
