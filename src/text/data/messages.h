// Parses and accesses chat messages, independently of any chat template.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "text/chat_template.h"

namespace shardfit::text {

/// Validates a list of messages, normalizes role names and drops null members. Each returned
/// message has a `role` and a `content`, which is a string or a list of text parts.
Json::Array parse_messages(const JsonField& list);

/// Returns an error text if the messages cannot be used for training. There are two causes:
/// - An assistant message has neither content nor tool calls. That is valid in a chat request, but
///   would train the model to give an empty answer.
/// - A content part has a loss weight or a loss mask.
std::optional<std::string> find_untrainable_message(const JsonField& list);

/// Whether a key holds images, audio or video.
bool is_media(std::string_view key);

Json message_of(std::string role, std::string content);
const Json::Array& messages_of(const Conversation& conversation);
Conversation with_messages(const Conversation& conversation, Json::Array messages);

bool has_role(const Json& message, std::string_view role);
/// Returns the content, with its parts joined by newlines.
std::string text_of(const Json& message);
/// Returns an empty string if the message has no reasoning key.
std::string reasoning_of(const Json& message);
/// Returns an empty list if the message calls no tool.
const Json::Array& tool_calls_of(const Json& message);

/// Returns `call["function"]` if that is an object, and otherwise `call`. `call` is a tool or a
/// tool call.
const Json& function_of(const Json& call);
Json with_function_member(Json call, std::string_view key, Json value);
Json without_member(const Json& object, std::string_view key);
/// Whether `key` turns a message's loss on or off, as "weight" does. `key` must be lower-case.
bool is_weight_key(std::string_view key);
/// Whether `key` is an unsupported loss mask, such as "loss_mask". `key` must be lower-case.
bool is_mask_key(std::string_view key);

}  // namespace shardfit::text
