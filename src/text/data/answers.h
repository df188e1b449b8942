#pragma once

#include <string>
#include <vector>

#include "base/numeric.h"
#include "text/chat_template.h"

namespace shardfit::text {

/// The bytes of `rendered`, which is the whole conversation, that the assistant writes: for each of
/// its turns, from the end of the template's opening to the end of the turn.
std::vector<Range> find_answers(const ChatTemplate& chat, const Conversation& conversation,
                                const std::string& rendered);

}  // namespace shardfit::text
