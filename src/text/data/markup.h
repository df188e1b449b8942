#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "text/chat_template.h"

// A template is opaque, so its layout is found by rendering probes and comparing the texts.
namespace shardfit::text {

/// A text that no conversation has, and that templates leave as it is. Each number gives another.
std::string probe_text(size_t number);

/// Nothing if the template raises an error.
std::optional<std::string> try_render(const ChatTemplate& chat, const Conversation& conversation,
                                      bool add_generation_prompt);

bool contains(std::string_view text, std::string_view part);
/// What follows the last occurrence of `part`, if there is one.
std::optional<std::string_view> text_after(std::string_view text, std::string_view part);
std::string_view without_leading_blanks(std::string_view text);
std::string_view without_trailing_blanks(std::string_view text);

/// The tag, such as `<|user|>`, with which the text starts. Empty if there is none.
std::string_view leading_tag(std::string_view text);
/// The length of the common start of two texts. Where they differ within a tag or a character, the
/// common start ends before it.
size_t shared_start(std::string_view a, std::string_view b);
/// The same where white space may differ. It gives the lengths in `a` and in `b`.
std::pair<size_t, size_t> shared_words(std::string_view a, std::string_view b);

}  // namespace shardfit::text
