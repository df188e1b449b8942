#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardfit {

/// Without leading and trailing ASCII white space.
std::string_view trim(std::string_view text);
std::string ascii_lower(std::string_view text);
std::vector<std::string_view> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

/// The whole text as a decimal integer, or nothing.
std::optional<int64_t> parse_integer(std::string_view text);

bool is_utf8(std::string_view text);
std::string_view without_byte_order_mark(std::string_view text);
/// CRLF and CR become LF.
std::string with_line_feeds(std::string_view text);

/// Control characters, and the high bytes of text that is not UTF-8, become `\xNN`.
std::string printable(std::string_view text);
/// Printable, and cut between characters with "..." if it has more than `bytes`.
std::string excerpt(std::string_view text, size_t bytes);

/// An environment variable, where it is set and not empty.
std::optional<std::string> environment(const char* name);

}  // namespace shardfit
