// The cache folder, endpoint, timeouts and access token, from huggingface_hub's environment
// variables.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>

#include "shardfit/reporter.h"

namespace shardfit::hub {

struct Settings {
  std::filesystem::path cache;
  std::string endpoint;                   ///< Has no trailing slash.
  std::optional<std::string> offline;     ///< The variable that set offline mode, if any.
  std::chrono::seconds etag_timeout;      ///< Limits a whole HEAD request.
  std::chrono::seconds download_timeout;  ///< Limits the wait for a download's next byte.

  static Settings from_environment();
};

struct Token {
  std::string secret;
  std::string source;  ///< The variable or file it came from. Messages never show the secret.

  /// Throws an InputError if the token is not valid in an HTTP header.
  static std::optional<Token> from_environment(const Reporter& reporter = {});
};

}  // namespace shardfit::hub
