// The Unicode rules of `tokenizers`: invalid bytes, white space and the byte-level alphabet.
#pragma once

#include <optional>
#include <span>

#include "text/utf8.h"

namespace shardfit::text::bpe {

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

/// Returns the length of `bytes` without a trailing incomplete character. `bytes` may be invalid.
size_t complete_length(std::string_view bytes);
/// Converts any bytes to valid UTF-8. Each maximal invalid subsequence becomes one U+FFFD.
std::string replace_invalid(std::string_view bytes);

/// These functions strip the characters that have Unicode's White_Space property.
std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);

/// Appends each byte as its printable character in GPT-2's byte-level alphabet.
void append_byte_level_encoded(std::string& text, std::string_view bytes);
/// Maps a byte-level token back to bytes. A token with a character outside the alphabet is appended
/// unchanged.
void append_byte_level_decoded(std::string& bytes, std::string_view token);

struct RecentCharacters {
  char32_t first;
  char32_t last;
  std::string_view category;
};
/// Returns the sorted ranges of characters that Unicode 15 and 16 added. The regexes of
/// `tokenizers` know these characters, but the oldest supported PCRE2 does not.
std::span<const RecentCharacters> recent_characters();

/// Returns the byte that a byte-fallback token such as "<0x0A>" stands for.
std::optional<char> fallback_byte(std::string_view token);

}  // namespace shardfit::text::bpe
