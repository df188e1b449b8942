#include "checkpoint/module_names.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <new>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/tensor_roles.h"

namespace shardfit {
namespace {

constexpr std::string_view kRegexPrefix = "re:";

const Words kWrappers = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod",
                         "_forward_module"};

bool drop_suffix(std::string_view& text, char last) {
  const bool found = text.ends_with(last);
  if (found) text.remove_suffix(1);
  return found;
}

/// Returns the leading "re:" or "re:^" of a pattern, or an empty string.
std::string_view regex_prefix_of(std::string_view name) {
  if (!name.starts_with(kRegexPrefix)) return {};
  return name.substr(0, kRegexPrefix.size() + (name.starts_with("re:^") ? 1 : 0));
}

PCRE2_SPTR pcre2_text(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data());
}

std::string pcre2_message(int error) {
  std::array<PCRE2_UCHAR, 160> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

bool may_have_wrappers(std::string_view name) {
  return contains_any(name, kWrappers);
}

std::string without_wrappers(std::string_view name) {
  const std::string_view start = regex_prefix_of(name);
  const std::vector<std::string_view> segments = split(name.substr(start.size()), '.');
  std::vector<std::string> kept;
  for (size_t i = 0; i < segments.size(); ++i) {
    // A regular expression may escape its dots, end in an anchor, and have ".*" before a wrapper.
    std::string_view bare = segments[i];
    const bool anchored = !drop_suffix(bare, '\\') && drop_suffix(bare, '$');
    if (!start.empty() && bare.starts_with('*') && is_one_of(bare.substr(1), kWrappers)) {
      kept.push_back("*" + std::string(i + 1 < segments.size() ? segments[++i] : ""));
    } else if (!is_one_of(bare, kWrappers)) {
      kept.emplace_back(segments[i]);
    } else if (i + 1 == segments.size() && !kept.empty()) {
      if (kept.back().ends_with('\\')) kept.back().pop_back();
      if (anchored) kept.back() += '$';
    }
  }
  return std::string(start) + join(kept, ".");
}

std::string without_ddp_prefix(std::string_view name) {
  const std::string_view start = regex_prefix_of(name);
  const std::string_view rest = name.substr(start.size());
  for (const std::string_view wrapper : {"module.", "module\\."}) {
    if (rest.starts_with(wrapper)) return std::string(start).append(rest.substr(wrapper.size()));
  }
  return std::string(name);
}

ModulePattern::ModulePattern(std::string_view text, std::string where)
    : text_(without_ddp_prefix(without_wrappers(text))), where_(std::move(where)) {
  if (!text_.starts_with(kRegexPrefix)) return;
  const std::string_view source = std::string_view(text_).substr(kRegexPrefix.size());
  int error = 0;
  size_t offset = 0;
  pcre2_code* code =
      pcre2_compile(pcre2_text(source), source.size(), PCRE2_ANCHORED, &error, &offset, nullptr);
  if (code == nullptr) {
    fail("{} is {}, which is no regular expression: {}", where_, quote(text), pcre2_message(error));
  }
  regex_.reset(code, pcre2_code_free);
}

bool ModulePattern::matches_name(std::string_view module) const {
  const std::string name = without_ddp_prefix(module);
  if (!regex_) return text_ == name;
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (!match || !context) throw std::bad_alloc();
  // Module names are short, and the pattern runs on every one of them.
  constexpr uint32_t kMatchLimit = 100'000;
  pcre2_set_match_limit(context.get(), kMatchLimit);
  const int result =
      pcre2_match(regex_.get(), pcre2_text(name), name.size(), 0, 0, match.get(), context.get());
  if (result >= 0 || result == PCRE2_ERROR_NOMATCH) return result >= 0;
  fail("{} is {}, which gives up on {} ({}); simplify it", where_, quote(text_), quote(module),
       pcre2_message(result));
}

}  // namespace shardfit
