// Strips training wrappers from module names, and matches module names against patterns.
#pragma once

#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace shardfit {

/// Removes the segments that FSDP, activation checkpointing, torch.compile and Lightning add
/// anywhere in a name. The name may also be a `re:` pattern that spells out those segments.
std::string without_wrappers(std::string_view name);
/// A quick test. If it returns false, `without_wrappers` would change nothing.
bool may_have_wrappers(std::string_view name);

/// Removes the leading `module.` that DistributedDataParallel adds. A real name can start that way
/// too, so `Checkpoint` strips the prefix only if every tensor has it.
std::string without_ddp_prefix(std::string_view name);

/// An entry of a `targets` or `ignore` list, with the meaning it has in compressed-tensors. The
/// entry is an exact module name, a class name, or `re:` and a regular expression that is anchored
/// only at the start.
class ModulePattern {
 public:
  /// Strips wrapper segments from `text`. `where` names the entry in error messages.
  ModulePattern(std::string_view text, std::string where);

  const std::string& text() const { return text_; }
  bool is_regex() const { return regex_ != nullptr; }
  bool matches_name(std::string_view module) const;

 private:
  std::string text_;
  std::string where_;
  std::shared_ptr<const pcre2_real_code_8> regex_;
};

}  // namespace shardfit
