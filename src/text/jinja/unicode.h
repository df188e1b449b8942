// Python's string semantics on UTF-8. All text must be valid, and a character is one code point.
#pragma once

#include "text/utf8.h"

namespace shardfit::text::jinja {

constexpr size_t kNotFound = std::string_view::npos;

int64_t count_characters(std::string_view text);
/// Returns the length in bytes of the first `count` characters, or of all if there are fewer.
size_t prefix_bytes(std::string_view text, int64_t count);

bool is_space(std::string_view character);
bool is_printable(std::string_view character);
bool is_letter(std::string_view character);
bool is_digit(std::string_view character);
bool is_line_break(std::string_view character);
std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);

/// The enumerators are named after the methods of Python's `str`.
enum class Case { lower, upper, capitalize, title };
std::string change_case(std::string_view text, Case wanted);

}  // namespace shardfit::text::jinja
