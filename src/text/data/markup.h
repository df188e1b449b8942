// Helpers for probing a chat template. A template is opaque, so its layout is found by rendering
// marker texts and comparing the results.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "text/data/messages.h"
#include "text/utf8.h"

namespace shardfit::text {

/// Returns a marker text that no conversation contains and that templates leave unchanged. Each
/// number gives a different marker.
std::string probe_text(size_t number);

/// Renders the conversation with other messages. Returns an empty string if the template raises an
/// error.
std::string render_probe(const ChatTemplate& chat_template, const Conversation& conversation,
                         Json::Array messages, bool add_generation_prompt = false);

/// Returns the text after the last occurrence of `part`, or nullopt if there is none.
std::optional<std::string_view> text_after(std::string_view text, std::string_view part);
std::string_view without_leading_blanks(std::string_view text);
std::string_view without_trailing_blanks(std::string_view text);

/// Returns the tag, such as `<|user|>`, that starts the text, or an empty string.
std::string_view leading_tag(std::string_view text);
/// Returns the length of the common prefix of two texts. If they differ inside a tag or a
/// character, the prefix ends before that tag or character.
size_t common_prefix_length(std::string_view a, std::string_view b);
/// Like `common_prefix_length`, but whitespace may differ. Returns the lengths in `a` and `b`.
std::pair<size_t, size_t> common_prefix_ignoring_space(std::string_view a, std::string_view b);

}  // namespace shardfit::text
