#include "text/jinja/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

namespace shardfit::text::jinja {
namespace {

const utf8proc_property_t& properties(std::string_view character) {
  return *utf8proc_get_property(static_cast<int32_t>(code_point(character)));
}

bool category_within(std::string_view character, int first, int last) {
  const int category = properties(character).category;
  return category >= first && category <= last;
}

bool is_cased(std::string_view character) {
  const auto code = static_cast<int32_t>(code_point(character));
  return category_within(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT) ||
         utf8proc_tolower(code) != code || utf8proc_toupper(code) != code;
}

bool is_case_ignorable(std::string_view character) {
  const int category = properties(character).category;
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
         category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
         category == UTF8PROC_CATEGORY_SK || contains("'.:·‘’", character);
}

bool ends_word(std::string_view before, std::string_view after) {
  while (!before.empty() && is_case_ignorable(last_character(before))) {
    before.remove_suffix(last_character(before).size());
  }
  while (!after.empty() && is_case_ignorable(first_character(after))) take_character(after);
  return !before.empty() && is_cased(last_character(before)) &&
         (after.empty() || !is_cased(first_character(after)));
}

// utf8proc only has one-to-one case mappings. Letters that expand, such as ß and the ligatures, are
// recognized by a case folding of several code points.
void append_capital(std::string& out, std::string_view character, bool title) {
  constexpr int32_t kIota = 0x3B9;
  constexpr int32_t kIotaBelow = 0x345;
  const auto code = static_cast<int32_t>(code_point(character));
  const int32_t simple = title ? utf8proc_totitle(code) : utf8proc_toupper(code);
  const int category = properties(character).category;
  std::array<int32_t, 4> folded{};
  const auto count =
      utf8proc_decompose_char(code, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  if (count < 2 || category == UTF8PROC_CATEGORY_LU ||
      (title && utf8proc_category(simple) == UTF8PROC_CATEGORY_LT)) {
    return append_character(out, simple);
  }
  bool raise = true;
  for (int i = 0; i < count; ++i) {
    const int32_t part = folded[i];
    append_character(out, raise ? utf8proc_toupper(part) : part == kIota ? kIotaBelow : part);
    if (title && utf8proc_toupper(part) != part) raise = false;
  }
}

}  // namespace

int64_t count_characters(std::string_view text) {
  return std::ssize(text) - std::ranges::count_if(text, is_continuation);
}

size_t prefix_bytes(std::string_view text, int64_t count) {
  size_t end = 0;
  while (end < text.size() && (is_continuation(text[end]) || count-- > 0)) ++end;
  return end;
}

bool is_space(std::string_view character) {
  const utf8proc_property_t& found = properties(character);
  return found.category == UTF8PROC_CATEGORY_ZS || found.bidi_class == UTF8PROC_BIDI_CLASS_WS ||
         found.bidi_class == UTF8PROC_BIDI_CLASS_B || found.bidi_class == UTF8PROC_BIDI_CLASS_S;
}

bool is_printable(std::string_view character) {
  return character == " " || category_within(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool is_letter(std::string_view character) {
  return category_within(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool is_digit(std::string_view character) {
  return properties(character).category == UTF8PROC_CATEGORY_ND;
}

bool is_line_break(std::string_view character) {
  return std::u32string_view(U"\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029").find(code_point(character)) !=
         std::u32string_view::npos;
}

std::string_view without_leading_space(std::string_view text) {
  while (!text.empty() && is_space(first_character(text))) take_character(text);
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  while (!text.empty() && is_space(last_character(text))) {
    text.remove_suffix(last_character(text).size());
  }
  return text;
}

std::string change_case(std::string_view text, Case wanted) {
  std::string out;
  bool capital = wanted != Case::lower;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view before = text.substr(0, text.size() - rest.size());
    const std::string_view character = take_character(rest);
    if (capital) {
      append_capital(out, character, wanted != Case::upper);
    } else if (character == "İ") {
      out += "i\u0307";
    } else if (character == "Σ" && ends_word(before, rest)) {
      out += "ς";
    } else {
      append_character(out, utf8proc_tolower(static_cast<int32_t>(code_point(character))));
    }
    capital = wanted == Case::upper || (wanted == Case::title && !is_cased(character));
  }
  return out;
}

}  // namespace shardfit::text::jinja
