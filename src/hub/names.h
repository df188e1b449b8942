#pragma once

#include <string_view>

namespace shardfit::hub {

/// NAME or OWNER/NAME, by the hub's rules.
bool is_repo_id(std::string_view text);

/// A SHA-1 or SHA-256 in lower-case hexadecimal: a commit, or the name of a file's contents.
bool is_hash(std::string_view text);

/// A relative path that stays below the folder that it is appended to.
bool is_inner_path(std::string_view text);

}  // namespace shardfit::hub
