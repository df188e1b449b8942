// Converts messages to the form that a particular chat template expects.
#pragma once

#include <string>

#include "text/chat_template.h"

namespace shardfit::text {

/// Adapts parsed messages to the template. This chooses the name of the system role, content as a
/// list of parts or a string, and tool call arguments as an object or JSON text.
Conversation adapt_to_template(const ChatTemplate& chat_template, const Conversation& conversation);

/// Describes one part of the context that the template never shows to the model, such as "'tools'".
/// Returns an empty string if the template shows everything.
std::string find_dropped_context(const ChatTemplate& chat_template,
                                 const Conversation& conversation);

}  // namespace shardfit::text
