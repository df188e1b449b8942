// UTF-8 helpers and the byte-level alphabet. Unless a comment says otherwise, text must be valid
// UTF-8 and offsets must lie on character boundaries.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace shardfit::text::bpe {

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

inline bool is_continuation(char byte) {
  return (byte & 0xC0) == 0x80;
}

/// Returns the length in bytes of the character that starts with `lead`.
inline size_t character_size(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return byte < 0xC0 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

/// Returns the offset of the character that contains the byte at `offset`.
inline size_t character_start(std::string_view text, size_t offset) {
  while (offset > 0 && offset < text.size() && is_continuation(text[offset])) --offset;
  return offset;
}

inline std::string_view first_character(std::string_view text) {
  return text.empty() ? text : text.substr(0, character_size(text[0]));
}

inline std::string_view last_character(std::string_view text) {
  return text.empty() ? text : text.substr(character_start(text, text.size() - 1));
}

/// Decodes one whole character. Returns 0 for an empty string.
inline char32_t code_point(std::string_view character) {
  if (character.empty()) return 0;
  char32_t code = static_cast<unsigned char>(character[0]);
  if (character.size() > 1) code &= 0x7FU >> character.size();
  for (const char byte : character.substr(1)) code = code << 6 | (byte & 0x3F);
  return code;
}

void append_character(std::string& text, char32_t code);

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
