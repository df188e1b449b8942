#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/file.h"

namespace shardfit::text {

/// UTF-8 text from a file or a pipe ("-" is standard input), read as far as it is asked for. A
/// byte-order mark is dropped and every line end becomes "\n".
class TextFile {
 public:
  explicit TextFile(const fs::path& path);

  /// The text ahead, in whole characters: `wanted` bytes or more if there are that many, and empty
  /// at the end. It lasts until the next `peek`. Bytes that are not text are an InputError, but
  /// only once all before them is taken.
  std::string_view peek(size_t wanted = 1);
  /// Moves past the first `bytes` of what `peek` gave, and returns them.
  std::string_view take(size_t bytes);
  /// Takes text up to and with the first line end at or after `from`, or else all that is ahead.
  std::string_view take_line_part(size_t from = 0);
  /// Takes white space, and gives the character after it, or NUL at the end.
  char skip_space();

  const std::string& name() const { return name_; }
  /// "NAME line N", of the text ahead.
  std::string where() const;

 private:
  void read_more();
  void append(std::string_view text);

  File file_;
  std::string name_;
  std::string unchecked_;  // The start of a character, or what is not text.
  std::string text_;
  size_t taken_ = 0;
  int64_t line_ = 1;
  char last_byte_ = '\0';  // NUL only at the start.
  bool exhausted_ = false;
};

}  // namespace shardfit::text
