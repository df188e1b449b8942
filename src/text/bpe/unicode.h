#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

// Unless a comment says otherwise, text here is valid UTF-8 and offsets lie between characters.
namespace shardfit::text::bpe {

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

inline bool is_continuation(char byte) {
  return (byte & 0xC0) == 0x80;
}

/// The bytes of the character that starts with `lead`.
inline size_t character_size(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return byte < 0xC0 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

/// The start of the character that holds the byte at `offset`.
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

/// Of one whole character; 0 for none.
inline char32_t code_point(std::string_view character) {
  if (character.empty()) return 0;
  char32_t code = static_cast<unsigned char>(character[0]);
  if (character.size() > 1) code &= 0x7FU >> character.size();
  for (const char byte : character.substr(1)) code = code << 6 | (byte & 0x3F);
  return code;
}

void append_character(std::string& text, char32_t code);

/// The length of any bytes without a last character that more bytes could complete.
size_t complete_length(std::string_view bytes);
/// Any bytes as text: the longest start of a character that goes wrong becomes one U+FFFD.
std::string replace_invalid(std::string_view bytes);

/// By Unicode's White_Space property.
std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);

/// Byte-level vocabularies spell each byte as one printable character.
void append_spelled(std::string& text, std::string_view bytes);
/// The reverse. A token that is not spelled that way stands for itself.
void append_unspelled(std::string& bytes, std::string_view token);

struct RecentCharacters {
  char32_t first;
  char32_t last;
  std::string_view category;
};
/// What Unicode 15 and 16 added, in order. The patterns of `tokenizers` know these characters, and
/// the oldest PCRE2 that we support does not.
std::span<const RecentCharacters> recent_characters();

/// The byte that a token such as "<0x0A>" stands for.
std::optional<char> fallback_byte(std::string_view token);

}  // namespace shardfit::text::bpe
