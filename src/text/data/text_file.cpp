#include "text/data/text_file.h"

#include <utf8proc.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"

namespace shardfit::text {

TextFile::TextFile(const fs::path& path)
    : file_(path == "-" ? File::standard_input() : File::open_to_read(path)),
      name_(printable(file_.path().string())) {}

void TextFile::read_more() {
  constexpr size_t kChunk = 64 * kKiB;
  constexpr size_t kLongestCharacter = 4;
  constexpr int32_t kByteOrderMark = 0xFEFF;

  const size_t held = unchecked_.size();
  unchecked_.resize(held + kChunk);
  const size_t count = file_.read_some(std::span(unchecked_).subspan(held));
  text_.erase(0, std::exchange(taken_, 0));

  std::string_view rest(unchecked_.data(), held + count);
  // A NUL is valid UTF-8, but in a file it means UTF-16 or binary data.
  while (!rest.empty() && rest.front() != '\0') {
    int32_t character = 0;
    const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(rest.data()),
                                         std::ssize(rest), &character);
    if (length < 0) break;
    const int32_t previous = std::exchange(last_character_, character);
    const bool dropped =
        (character == '\n' && previous == '\r') || (character == kByteOrderMark && previous < 0);
    if (!dropped) {
      for (const char byte : rest.substr(0, length)) text_ += byte == '\r' ? '\n' : byte;
    }
    rest.remove_prefix(length);
  }
  unchecked_.assign(rest);
  exhausted_ = count == 0 || unchecked_.size() >= kLongestCharacter;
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

std::string_view TextFile::take_line_part() {
  const std::string_view ahead = peek();
  return take(std::min(ahead.find('\n'), ahead.size()) + 1);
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
