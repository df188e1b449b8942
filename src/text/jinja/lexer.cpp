#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/error.h"
#include "text/jinja/unicode.h"

namespace shardfit::text::jinja {
namespace {

bool is_ascii_digit(char c) {
  return c >= '0' && c <= '9';
}

// If `text` starts with the closing delimiter `mark`, returns the text after it.
std::optional<std::string_view> after_close(std::string_view text, std::string_view mark) {
  const bool block = mark != "}}";
  const bool strip = consume(text, "-");
  const bool keep = !strip && block && consume(text, "+");
  if (!consume(text, mark)) return std::nullopt;
  if (block && !keep) consume(text, "\n");
  return strip ? without_leading_space(text) : text;
}

// If `text` starts with a block tag whose first word is `word`, returns the text after the word.
std::optional<std::string_view> after_word(std::string_view text, std::string_view word) {
  if (!consume(text, "{%")) return std::nullopt;
  if (!consume(text, "-")) consume(text, "+");
  text = without_leading_space(text);
  return consume(text, word) ? std::optional(without_leading_space(text)) : std::nullopt;
}

class Lexer {
 public:
  Lexer(std::string_view source, std::string_view name) : source_(source), name_(name) {}

  std::vector<Token> run() {
    while (true) {
      size_t open = rest_.find('{');
      while (open != kNotFound && rest_.substr(open + 1, 1).find_first_of("{%#") != 0) {
        open = rest_.find('{', open + 1);
      }
      if (open == kNotFound) break;
      read_text(open);
      if (rest_[1] == '#') {
        skip_comment();
      } else if (!read_raw()) {
        read_tag();
      }
    }
    if (!rest_.empty()) emit(Token::text, rest_.size());
    emit(Token::eof, 0);
    return std::move(tokens_);
  }

 private:
  char at(size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }
  size_t opening_size() const { return at(2) == '-' || at(2) == '+' ? 3 : 2; }

  void skip_to(std::string_view rest) {
    line_ += static_cast<int>(std::count(rest_.begin(), rest_.end() - rest.size(), '\n'));
    rest_ = rest;
  }

  void emit(Token::Kind kind, size_t size) {
    tokens_.push_back({kind, line_, rest_.substr(0, size)});
    skip_to(rest_.substr(size));
  }

  // Emits the text before the tag at offset `open`, with whitespace control applied.
  void read_text(size_t open) {
    std::string_view text = rest_.substr(0, open);
    if (at(open + 2) == '-') {
      text = without_trailing_space(text);
    } else if (at(open + 2) != '+' && at(open + 1) != '{') {
      const size_t last_line = text.rfind('\n') + 1;
      const bool starts_line = last_line > 0 || rest_.size() == source_.size() ||
                               source_[source_.size() - rest_.size() - 1] == '\n';
      if (starts_line && without_leading_space(text.substr(last_line)).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) tokens_.push_back({Token::text, line_, text});
    skip_to(rest_.substr(open));
  }

  void skip_comment() {
    size_t close = rest_.find("#}", opening_size());
    if (close == kNotFound) fail_at(name_, line_, "a comment is not closed; add '#}'");
    if (close > opening_size() && (at(close - 1) == '-' || at(close - 1) == '+')) --close;
    skip_to(after_close(rest_.substr(close), "#}").value_or(""));
  }

  bool read_raw() {
    std::string_view inside = after_word(rest_, "raw").value_or("");
    if (consume(inside, "-%}")) {
      inside = without_leading_space(inside);
    } else if (!consume(inside, "%}")) {
      return false;
    }
    skip_to(inside);
    for (size_t open = 0; (open = rest_.find("{%", open)) != kNotFound; ++open) {
      if (const auto after =
              after_close(after_word(rest_.substr(open), "endraw").value_or(""), "%}")) {
        read_text(open);
        skip_to(*after);
        return true;
      }
    }
    fail_at(name_, line_, "'raw' is not closed; add 'endraw'");
  }

  void read_tag() {
    const std::string_view mark = rest_[1] == '{' ? "}}" : "%}";
    const int first_line = line_;
    emit(rest_[1] == '{' ? Token::variable_begin : Token::block_begin, opening_size());
    for (int open_dicts = 0;;) {
      skip_to(without_leading_space(rest_));
      if (rest_.empty()) fail_at(name_, first_line, "a tag is not closed with " + quote(mark));
      if (const auto after = open_dicts <= 0 ? after_close(rest_, mark) : std::nullopt) {
        tokens_.push_back({Token::tag_end, line_, mark});
        skip_to(*after);
        return;
      }
      if (at(0) == '{') ++open_dicts;
      if (at(0) == '}') --open_dicts;
      read_token();
    }
  }

  void read_token() {
    if (is_ascii_digit(at(0))) return read_number();
    if (at(0) == '"' || at(0) == '\'') return read_string();
    if (const size_t end = word_end(0); end != 0) return emit(Token::name, end);
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest_.starts_with(pair)) return emit(Token::symbol, 2);
    }
    emit(Token::symbol, first_character(rest_).size());
  }

  size_t word_end(size_t offset) const {
    while (offset < rest_.size()) {
      const std::string_view character = first_character(rest_.substr(offset));
      if (character != "_" && !is_letter(character) && !is_digit(character)) break;
      offset += character.size();
    }
    return offset;
  }

  size_t digits_end(size_t offset) const {
    while (is_ascii_digit(at(offset)) || (at(offset) == '_' && is_ascii_digit(at(offset + 1)))) {
      ++offset;
    }
    return offset;
  }

  void read_number() {
    if (rest_.starts_with("0x") || rest_.starts_with("0o") || rest_.starts_with("0b")) {
      return emit(Token::integer, word_end(0));
    }
    const size_t whole = digits_end(0);
    // In `pairs.0.1` both numbers are indices.
    if (tokens_.back().spelling == ".") return emit(Token::integer, whole);
    size_t end = at(whole) == '.' && is_ascii_digit(at(whole + 1)) ? digits_end(whole + 1) : whole;
    const size_t exponent = end + (at(end + 1) == '+' || at(end + 1) == '-' ? 2 : 1);
    if ((at(end) == 'e' || at(end) == 'E') && is_ascii_digit(at(exponent))) {
      end = digits_end(exponent);
    }
    emit(end == whole ? Token::integer : Token::real, end);
  }

  void read_string() {
    size_t end = 1;
    while (end < rest_.size() && at(end) != at(0)) end += at(end) == '\\' ? 2 : 1;
    if (end >= rest_.size()) fail_at(name_, line_, "a string is not closed; add its quote");
    tokens_.push_back({Token::string, line_, rest_.substr(1, end - 1)});
    skip_to(rest_.substr(end + 1));
  }

  std::string_view source_;
  std::string_view name_;
  std::string_view rest_ = source_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

// Consumes the escape sequence after a backslash. Returns nullopt if it is invalid or unsupported.
std::optional<std::string> take_escape(std::string_view& text) {
  if (consume(text, "\n")) return "";
  if (const size_t index = std::string_view("\\'\"abfnrtv").find(text[0]); index != kNotFound) {
    text.remove_prefix(1);
    return std::string(1, "\\'\"\a\b\f\n\r\t\v"[index]);
  }
  const bool octal = text[0] >= '0' && text[0] <= '7';
  const size_t size = octal                ? 3
                      : consume(text, "x") ? 2
                      : consume(text, "u") ? 4
                      : consume(text, "U") ? 8
                                           : 0;
  if (size == 0) return text[0] == 'N' ? std::nullopt : std::optional<std::string>("\\");
  const std::string_view digits = text.substr(0, size);
  uint32_t code = 0;
  const size_t read =
      std::from_chars(digits.begin(), digits.end(), code, octal ? 8 : 16).ptr - digits.begin();
  text.remove_prefix(read);
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  if ((!octal && read != size) || surrogate || code > 0x10FFFF) return std::nullopt;
  std::string character;
  append_character(character, code);
  return character;
}

}  // namespace

std::vector<Token> tokenize(std::string_view source, std::string_view template_name) {
  return Lexer(source, template_name).run();
}

void fail_at(std::string_view template_name, int line, std::string_view problem) {
  fail("{} line {}: {}", template_name, line, problem);
}

std::string unescape(const Token& token, std::string_view template_name) {
  std::string value;
  std::string_view rest = token.spelling;
  for (size_t slash = 0; (slash = rest.find('\\')) != kNotFound;) {
    const std::string_view shown = rest.substr(slash, prefix_bytes(rest.substr(slash), 10));
    value += rest.substr(0, slash);
    rest.remove_prefix(slash + 1);
    const std::optional<std::string> escaped = take_escape(rest);
    if (!escaped) {
      fail_at(template_name, token.line,
              fmt::format("the escape at {} is not supported; write the character itself",
                          quote(shown)));
    }
    value += *escaped;
  }
  return value += rest;
}

}  // namespace shardfit::text::jinja
