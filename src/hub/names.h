// Validation of repository ids, hashes and file names before they become paths or URLs.
#pragma once

#include <string_view>

namespace shardfit::hub {

/// Whether `text` is NAME or OWNER/NAME by the hub's naming rules.
bool is_repo_id(std::string_view text);

/// Whether `text` is a SHA-1 or SHA-256 in lower-case hexadecimal, as commits and blobs are named.
bool is_hash(std::string_view text);

/// Whether `text` is a relative path that cannot escape the folder that it is appended to.
bool is_safe_relative_path(std::string_view text);

}  // namespace shardfit::hub
