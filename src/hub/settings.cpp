#include "hub/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/limits.h"
#include "base/strings.h"

namespace shardfit::hub {
namespace {

fs::path user_home() {
  if (const auto home = environment("HOME")) return *home;
  if (const passwd* user = ::getpwuid(::getuid())) return user->pw_dir;
  fail("there is no home folder for the model cache; set HF_HOME to a folder for it");
}

/// Container and service files set these variables with no shell to expand them.
std::optional<fs::path> path_variable(const char* name) {
  const std::optional<std::string> value = environment(name);
  if (!value) return std::nullopt;
  std::vector<std::string> parts;
  for (const std::string_view part : split(*value, '/')) {
    std::optional<std::string> expanded;
    if (part == "~" && parts.empty()) {
      expanded = user_home();
    } else if (part.starts_with("${") && part.ends_with('}')) {
      expanded = environment(std::string(part.substr(2, part.size() - 3)).c_str());
    } else if (part.starts_with('$')) {
      expanded = environment(std::string(part.substr(1)).c_str());
    }
    parts.push_back(expanded.value_or(std::string(part)));
  }
  return join(parts, "/");
}

fs::path hub_home() {
  if (const auto home = path_variable("HF_HOME")) return *home;
  if (const auto caches = path_variable("XDG_CACHE_HOME")) return *caches / "huggingface";
  return user_home() / ".cache/huggingface";
}

fs::path cache_folder() {
  for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) {
    if (const auto folder = path_variable(name)) return *folder;
  }
  return hub_home() / "hub";
}

bool is_true(const char* name) {
  const std::string value = ascii_lower(environment(name).value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::chrono::seconds timeout(const char* name) {
  constexpr int64_t kDefault = 10;
  constexpr int64_t kLongest = 24 * 3600;
  const std::string value = environment(name).value_or("0");
  const int64_t seconds = parse_integer(trim(value)).value_or(-1);
  if (seconds < 0) fail("{} is {}; it must be a whole number of seconds", name, quote(value));
  return std::chrono::seconds(seconds == 0 ? kDefault : std::min(seconds, kLongest));
}

std::optional<Token> clean_token(std::string_view text, const std::string& source) {
  const std::string_view secret = trim(without_byte_order_mark(text));
  if (secret.empty()) return std::nullopt;
  if (!std::all_of(secret.begin(), secret.end(), [](char c) { return c > ' ' && c <= '~'; })) {
    fail("the token in {} is not one word of printable ASCII; copy it there again", source);
  }
  return Token{std::string(secret), source};
}

}  // namespace

Settings Settings::from_environment() {
  Settings settings{.cache = fs::absolute(cache_folder()),
                    .endpoint = environment("HF_ENDPOINT").value_or("https://huggingface.co"),
                    .lookup_timeout = timeout("HF_HUB_ETAG_TIMEOUT"),
                    .stall_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT")};
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  const char* offline = environment("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE";
  if (is_true(offline)) settings.offline = offline;
  return settings;
}

std::optional<Token> Token::from_environment() {
  if (is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return std::nullopt;
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (auto token = clean_token(environment(name).value_or(""), name)) return token;
  }
  const std::optional<fs::path> named = path_variable("HF_TOKEN_PATH");
  const fs::path file = named ? *named : hub_home() / "token";
  // In a shared HF_HOME the file may be another user's, and public models need no token.
  if (::access(file.c_str(), R_OK) != 0) return std::nullopt;
  return clean_token(read_file(file, 64 * kKiB), printable(file.string()));
}

}  // namespace shardfit::hub
