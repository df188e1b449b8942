#include "text/data/text_file.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "text/utf8.h"

namespace shardfit::text {

TextFile::TextFile(const fs::path& path)
    : file_(path == "-" ? File::standard_input() : File::open_to_read(path)),
      name_(printable(file_.path().string())) {}

void TextFile::read_more() {
  constexpr size_t kChunk = 64 * kKiB;
  constexpr size_t kLongestCharacter = 4;
  const size_t held = unchecked_.size();
  unchecked_.resize(held + kChunk);
  const size_t count = file_.read_some(std::span(unchecked_).subspan(held));
  unchecked_.resize(held + count);

  // A NUL ends the text, because in a file it indicates UTF-16 or binary data.
  const std::string_view bytes = std::string_view(unchecked_).substr(0, unchecked_.find('\0'));
  const size_t length = valid_utf8_length(bytes);
  if (length > 0) append(bytes.substr(0, length));
  unchecked_.erase(0, length);
  exhausted_ = count == 0 || unchecked_.size() >= kLongestCharacter;
}

void TextFile::append(std::string_view text) {
  text_.erase(0, std::exchange(taken_, 0));
  const char previous = std::exchange(last_byte_, text.back());
  if (previous == '\0') text = without_byte_order_mark(text);
  if (previous == '\r' && text.starts_with('\n')) text.remove_prefix(1);
  text_ += with_line_feeds(text);
}

std::string_view TextFile::peek(size_t wanted) {
  while (text_.size() - taken_ < wanted && !exhausted_) read_more();
  if (taken_ == text_.size() && !unchecked_.empty()) {
    fail(
        "{} is not UTF-8 text: it has the bytes {}; save the file as UTF-8, not as UTF-16, in a "
        "Windows code page, or in a compressed or binary format",
        where(), quote(unchecked_.substr(0, 4)));
  }
  return std::string_view(text_).substr(taken_);
}

std::string_view TextFile::take(size_t bytes) {
  const std::string_view taken = std::string_view(text_).substr(taken_, bytes);
  taken_ += taken.size();
  line_ += std::ranges::count(taken, '\n');
  return taken;
}

std::string_view TextFile::take_line_part(size_t from) {
  const std::string_view ahead = peek();
  return take(std::min(ahead.find('\n', from), ahead.size()) + 1);
}

char TextFile::skip_space() {
  for (std::string_view ahead; !(ahead = peek()).empty();) {
    const size_t spaces = take(ahead.find_first_not_of(" \t\n")).size();
    if (spaces < ahead.size()) return ahead[spaces];
  }
  return '\0';
}

std::string TextFile::where() const {
  return fmt::format("{} line {}", name_, line_);
}

}  // namespace shardfit::text
