// Splits the source of a Jinja2 template into tokens.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardfit::text::jinja {

struct Token {
  enum Kind {
    text,
    variable_begin,
    block_begin,
    tag_end,
    name,
    string,
    integer,
    real,
    symbol,
    eof
  };

  Kind kind;
  int line;
  /// The token's text in the source. A string literal excludes its quotes.
  std::string_view spelling;
};

/// Applies `trim_blocks`, `lstrip_blocks` and `-`/`+` whitespace control. The last token is `eof`.
std::vector<Token> tokenize(std::string_view source, std::string_view template_name);

/// Throws "NAME line N: `problem`".
[[noreturn]] void fail_at(std::string_view template_name, int line, std::string_view problem);

/// Returns the value of a string token, with Python's escape sequences decoded.
std::string unescape(const Token& token, std::string_view template_name);

}  // namespace shardfit::text::jinja
