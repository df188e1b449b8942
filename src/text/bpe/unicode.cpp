#include "text/bpe/unicode.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace shardfit::text::bpe {
namespace {

// Returns how many leading bytes are a valid prefix of one character, or 0 if the first byte cannot
// start a character.
size_t valid_prefix_length(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  // These bounds on the second byte rule out overlong forms, surrogates and what is past U+10FFFF.
  const int lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const int highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  const int second = bytes.size() > 1 ? static_cast<unsigned char>(bytes[1]) : 0;
  if (second < lowest || second > highest) return 1;
  const size_t most = std::min(bytes.size(), character_size(bytes[0]));
  size_t count = 2;
  while (count < most && is_continuation(bytes[count])) ++count;
  return count;
}

bool is_space(std::string_view character) {
  const char32_t c = code_point(character);
  return (c >= '\t' && c <= '\r') || c == ' ' || c == 0x85 || c == 0xA0 || c == 0x1680 ||
         (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 || c == 0x202F || c == 0x205F ||
         c == 0x3000;
}

// A printable Latin-1 byte maps to itself. The other 68 bytes map to code points from U+0100 up.
struct ByteLevelAlphabet {
  std::array<char16_t, 256> code_of{};
  std::array<int16_t, 256 + 68> byte_of{};
};
constexpr ByteLevelAlphabet kByteLevelAlphabet = [] {
  ByteLevelAlphabet alphabet;
  alphabet.byte_of.fill(-1);
  char16_t spare = 0x100;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    alphabet.code_of[byte] = printable ? byte : spare++;
    alphabet.byte_of[alphabet.code_of[byte]] = byte;
  }
  return alphabet;
}();

}  // namespace

size_t complete_length(std::string_view bytes) {
  for (size_t tail = 1; tail <= std::min<size_t>(3, bytes.size()); ++tail) {
    const std::string_view last = bytes.substr(bytes.size() - tail);
    if (valid_prefix_length(last) == tail && tail < character_size(last[0]))
      return bytes.size() - tail;
  }
  return bytes.size();
}

std::string replace_invalid(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const size_t valid = valid_prefix_length(bytes);
    text += valid == character_size(bytes[0]) ? bytes.substr(0, valid) : kReplacementCharacter;
    bytes.remove_prefix(std::max<size_t>(valid, 1));
  }
  return text;
}

std::string_view without_leading_space(std::string_view text) {
  while (is_space(first_character(text))) text.remove_prefix(first_character(text).size());
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  while (is_space(last_character(text))) text.remove_suffix(last_character(text).size());
  return text;
}

void append_byte_level_encoded(std::string& text, std::string_view bytes) {
  for (const char byte : bytes) {
    const char16_t code = kByteLevelAlphabet.code_of[static_cast<unsigned char>(byte)];
    if (code >= 0x80) text += static_cast<char>(0xC0 | code >> 6);
    text += static_cast<char>(code < 0x80 ? code : 0x80 | (code & 0x3F));
  }
}

void append_byte_level_decoded(std::string& bytes, std::string_view token) {
  const size_t start = bytes.size();
  for (size_t at = 0; at < token.size(); at += character_size(token[at])) {
    const char32_t code = code_point(first_character(token.substr(at)));
    if (code >= kByteLevelAlphabet.byte_of.size() || kByteLevelAlphabet.byte_of[code] < 0) {
      bytes.resize(start);
      bytes += token;
      return;
    }
    bytes += static_cast<char>(kByteLevelAlphabet.byte_of[code]);
  }
}

std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  unsigned char byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace shardfit::text::bpe
