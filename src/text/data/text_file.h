// A buffered reader of UTF-8 text that tracks line numbers for error messages.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/file.h"

namespace shardfit::text {

/// Reads UTF-8 text on demand from a file or a pipe ("-" is standard input). A byte-order mark is
/// dropped, and every line ending becomes "\n".
class TextFile {
 public:
  explicit TextFile(const fs::path& path);

  /// Returns the unread text in whole characters: at least `wanted` bytes if that many remain, and
  /// an empty view at the end. The view is valid until the next `peek`. Invalid bytes throw
  /// InputError, but only after all text before them has been taken.
  std::string_view peek(size_t wanted = 1);
  /// Consumes and returns the first `bytes` of the text that `peek` returned.
  std::string_view take(size_t bytes);
  /// Consumes text through the first newline at or after `from`, or else all buffered text.
  std::string_view take_line_part(size_t from = 0);
  /// Consumes whitespace and returns the next character, or NUL at the end.
  char skip_space();

  const std::string& name() const { return name_; }
  /// Returns "NAME line N" for the current position.
  std::string where() const;

 private:
  void read_more();
  void append(std::string_view text);

  File file_;
  std::string name_;
  std::string unchecked_;  // An incomplete character, or invalid bytes.
  std::string text_;
  size_t taken_ = 0;
  int64_t line_ = 1;
  char last_byte_ = '\0';  // The last byte appended, or NUL before the first.
  bool exhausted_ = false;
};

}  // namespace shardfit::text
