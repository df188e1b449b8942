#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardfit {

/// Reads "1000", "1.5GiB", "8 gb" or "2G". KB..TB are decimal; KiB..TiB and K..T are binary.
/// Letter case is free and never means bits.
uint64_t parse_size(std::string_view text);

/// "256.6 MiB".
std::string format_size(uint64_t bytes);

}  // namespace shardfit
