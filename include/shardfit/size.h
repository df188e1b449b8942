// Parses and formats byte sizes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardfit {

/// Parses a size such as "1000", "1.5GiB", "8 gb" or "2G". Units such as GB are powers of 1000.
/// Units such as GiB or G are powers of 1024. Units are case-insensitive, so "b" never means bits.
uint64_t parse_size(std::string_view text);

/// Formats a size in binary units, such as "256.6 MiB".
std::string format_size(uint64_t bytes);

}  // namespace shardfit
