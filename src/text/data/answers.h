#pragma once

#include <functional>
#include <string>

#include "base/numeric.h"
#include "text/chat_template.h"

namespace shardfit::text {

/// Gives `take` the bytes of `rendered`, which is the whole conversation, that the assistant
/// writes: for each of its turns, from the end of the template's opening to the end of the turn.
/// Each turn costs renderings of all before it, so it stops once `take` returns false.
void find_answers(const ChatTemplate& chat, const Conversation& conversation,
                  const std::string& rendered, const std::function<bool(Range)>& take);

}  // namespace shardfit::text
