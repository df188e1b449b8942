#pragma once

#include <string>

#include "text/chat_template.h"

namespace shardfit::text {

/// Gives parsed messages the forms that the template reads: its name for the system role, content
/// as parts or as a string, and a call's arguments as an object or as JSON text.
Conversation in_template_forms(const ChatTemplate& chat, const Conversation& conversation);

/// Names some context that the template never shows to the model, such as "'tools'". Empty if it
/// shows all.
std::string context_left_out(const ChatTemplate& chat, const Conversation& conversation);

}  // namespace shardfit::text
