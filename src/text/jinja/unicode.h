// Python's string semantics on UTF-8. All text must be valid, and a character is one code point.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardfit::text::jinja {

constexpr size_t kNotFound = std::string_view::npos;

int64_t count_characters(std::string_view text);
/// Returns the length in bytes of the first `count` characters, or of all if there are fewer.
size_t prefix_bytes(std::string_view text, int64_t count);
std::string_view first_character(std::string_view text);
std::string_view last_character(std::string_view text);
/// Removes the first character and returns it.
std::string_view take_character(std::string_view& text);

char32_t code_point(std::string_view character);
std::string to_utf8(char32_t code);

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
