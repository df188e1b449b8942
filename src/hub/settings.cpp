#include "hub/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <boost/property_tree/ini_parser.hpp>
#include <sstream>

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

fs::path hf_home() {
  if (const auto home = path_variable("HF_HOME")) return *home;
  if (const auto caches = path_variable("XDG_CACHE_HOME")) return *caches / "huggingface";
  return user_home() / ".cache/huggingface";
}

fs::path cache_folder() {
  for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) {
    if (const auto folder = path_variable(name)) return *folder;
  }
  return hf_home() / "hub";
}

bool is_true(const char* name) {
  const std::string value = ascii_lower(environment(name).value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::chrono::seconds timeout(const char* name) {
  constexpr int64_t kDefault = 10;
  constexpr int64_t kMaxSeconds = 24 * 3600;
  const std::string value = environment(name).value_or("0");
  const int64_t seconds = parse_integer(trim(value)).value_or(-1);
  if (seconds < 0) fail("{} is {}; it must be a whole number of seconds", name, quote(value));
  return std::chrono::seconds(seconds == 0 ? kDefault : std::min(seconds, kMaxSeconds));
}

std::optional<Token> clean_token(std::string_view text, const std::string& source) {
  const std::string_view secret = trim(without_byte_order_mark(text));
  if (secret.empty()) return std::nullopt;
  if (!std::all_of(secret.begin(), secret.end(), [](char c) { return c > ' ' && c <= '~'; })) {
    fail("the token in {} is not one word of printable ASCII; copy it there again", source);
  }
  return Token{std::string(secret), source};
}

fs::path token_file() {
  const std::optional<fs::path> named = path_variable("HF_TOKEN_PATH");
  return named ? *named : hf_home() / "token";
}

// In a shared HF_HOME the file may be another user's, and public models need no token.
std::string read_if_allowed(const fs::path& file) {
  return ::access(file.c_str(), R_OK) == 0 ? read_file(file, kMiB) : "";
}

// A profile is one identity, so no other token stands in for it.
std::optional<Token> profile_token(const std::string& profile, const Reporter& reporter) {
  const fs::path file = token_file().parent_path() / "stored_tokens";
  const std::string shown = printable(file.string());
  std::istringstream text(read_if_allowed(file));
  boost::property_tree::ptree sections;
  try {
    boost::property_tree::read_ini(text, sections);
  } catch (const boost::property_tree::ini_parser_error& error) {
    reporter.warn(
        fmt::format("line {} of {} is not valid: {}", error.line(), shown, error.message()));
  }
  const auto section = sections.find("oauth-" + profile);
  std::optional<Token> token =
      clean_token(section == sections.not_found() ? "" : section->second.get("hf_token", ""),
                  fmt::format("the profile {} of {}", quote(profile), shown));
  if (!token) {
    reporter.warn(fmt::format("HF_PROFILE is {}, but {} has no such profile, so no token is sent",
                              quote(profile), shown));
  }
  return token;
}

}  // namespace

Settings Settings::from_environment() {
  Settings settings{.cache = fs::absolute(cache_folder()),
                    .endpoint = environment("HF_ENDPOINT").value_or("https://huggingface.co"),
                    .etag_timeout = timeout("HF_HUB_ETAG_TIMEOUT"),
                    .download_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT")};
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  const char* offline = environment("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE";
  if (is_true(offline)) settings.offline = offline;
  return settings;
}

std::optional<Token> Token::from_environment(const Reporter& reporter) {
  if (is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return std::nullopt;
  if (const auto profile = environment("HF_PROFILE")) return profile_token(*profile, reporter);
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (auto token = clean_token(environment(name).value_or(""), name)) return token;
  }
  const fs::path file = token_file();
  return clean_token(read_if_allowed(file), printable(file.string()));
}

}  // namespace shardfit::hub
