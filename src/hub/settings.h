#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>

#include "shardfit/reporter.h"

namespace shardfit::hub {

/// What huggingface_hub's environment variables say.
struct Settings {
  std::filesystem::path cache;
  std::string endpoint;                 ///< Without a final slash.
  std::optional<std::string> offline;   ///< The variable that forbids requests, if one does.
  std::chrono::seconds lookup_timeout;  ///< For the whole of a HEAD request.
  std::chrono::seconds stall_timeout;   ///< For the next byte of a download.

  static Settings from_environment();
};

struct Token {
  std::string secret;
  std::string source;  ///< The variable or file that gave it, which messages name in its place.

  /// The secret is fit for a header, or this is an InputError.
  static std::optional<Token> from_environment(const Reporter& reporter = {});
};

}  // namespace shardfit::hub
