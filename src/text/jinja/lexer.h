#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardfit::text::jinja {

struct Token {
  enum Kind { text, print_begin, tag_begin, close, name, string, integer, real, symbol, end };

  Kind kind;
  int line;
  /// Its part of the source; a string's is without the quotes.
  std::string_view spelling;
};

/// The source as jinja2 reads it: each line break is `\n`, and a last one is dropped.
std::string normalize_line_breaks(std::string_view source);

/// Applies `trim_blocks`, `lstrip_blocks` and the signs in tags. The last token is `end`.
std::vector<Token> tokenize(std::string_view source, std::string_view template_name);

/// Throws "NAME line N: `problem`".
[[noreturn]] void fail_at(std::string_view template_name, int line, std::string_view problem);

/// The value of a string token, with Python's escapes.
std::string unescape(const Token& token, std::string_view template_name);

}  // namespace shardfit::text::jinja
