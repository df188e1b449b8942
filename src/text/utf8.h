// Helpers for UTF-8 strings. Unless a comment says otherwise, text must be valid UTF-8 and offsets
// must lie on character boundaries.
#pragma once

#include <utf8proc.h>

#include <array>
#include <string>
#include <string_view>

#include "base/strings.h"

namespace shardfit::text {

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// Removes `prefix` from the start of `text`, and returns whether it was there.
inline bool consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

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

inline std::string_view take_character(std::string_view& text) {
  const std::string_view character = first_character(text);
  text.remove_prefix(character.size());
  return character;
}

/// Decodes one whole character. Returns 0 for an empty string.
inline char32_t code_point(std::string_view character) {
  if (character.empty()) return 0;
  char32_t code = static_cast<unsigned char>(character[0]);
  if (character.size() > 1) code &= 0x7FU >> character.size();
  for (const char byte : character.substr(1)) code = code << 6 | (byte & 0x3F);
  return code;
}

inline void append_character(std::string& text, char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
}

/// Returns the length of the longest prefix of `bytes` that is valid UTF-8.
inline size_t valid_utf8_length(std::string_view bytes) {
  if (is_utf8(bytes)) return bytes.size();
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
  int32_t character = 0;
  ptrdiff_t length = 0;
  for (ptrdiff_t step = 0;
       (step = utf8proc_iterate(data + length, std::ssize(bytes) - length, &character)) > 0;) {
    length += step;
  }
  return length;
}

}  // namespace shardfit::text
