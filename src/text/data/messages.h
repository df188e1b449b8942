#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "text/chat_template.h"

// The messages of a conversation, apart from any template.
namespace shardfit::text {

/// The keys under which a message may have its reasoning. The last that it has counts.
constexpr std::array<const char*, 3> kReasoningKeys = {"reasoning", "thinking",
                                                       "reasoning_content"};

/// Checks a list of messages, gives roles their usual names and drops null members. Each result has
/// a `role` and a `content`, which is a string or a list of text parts.
Json::Array parse_messages(const JsonField& list);

/// Names an assistant's message in the list that has neither content nor calls. A client may send
/// one, but training on it would teach an empty answer. It also names a weight or mask on a content
/// part.
std::optional<std::string> find_untrainable_message(const JsonField& list);

/// Whether a key holds images, audio or video.
bool is_media(std::string_view key);

Json message_of(std::string role, std::string content);
const Json::Array& messages_of(const Conversation& conversation);
/// The conversation's tools and variables with other messages.
Conversation with_messages(const Conversation& conversation, Json::Array messages);

bool has_role(const Json& message, std::string_view role);
/// The content, with its parts joined by newlines.
std::string text_of(const Json& message);
/// Empty if the message has no key for reasoning.
std::string reasoning_of(const Json& message);
/// Empty if the message calls no tool.
const Json::Array& calls_of(const Json& message);

/// A call or a tool has its name and arguments in `function`, or else in itself.
const Json& function_of(const Json& call);
Json with_function_member(Json call, std::string_view key, Json value);
Json without_member(const Json& object, std::string_view key);
/// Whether a message's key, in lower case, says if the message is trained on.
bool is_weight_key(std::string_view key);
/// Whether it is one with which other trainers mask the loss in ways that are not supported.
bool is_mask_key(std::string_view key);

}  // namespace shardfit::text
