#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace shardfit {

/// Without the segments that FSDP, activation checkpointing, torch.compile and Lightning add,
/// wherever they stand. It also cleans a regular expression that spells them out.
std::string without_wrappers(std::string_view name);
/// A quick test: where it is false, `without_wrappers` changes nothing.
bool may_have_wrappers(std::string_view name);

/// Without DistributedDataParallel's leading `module`. That can be a true name too, so a checkpoint
/// loses it only if every tensor has it.
std::string without_parallel_wrapper(std::string_view name);

/// An entry of a list of targets or of ignored modules, as compressed-tensors reads it: a module's
/// exact name, its class, or `re:` and a regular expression that is anchored at the start only.
class ModulePattern {
 public:
  /// Wrappers are dropped from `text`. `where` names the entry in errors.
  ModulePattern(std::string_view text, std::string where);

  const std::string& text() const { return text_; }
  bool is_regex() const { return regex_ != nullptr; }
  bool matches_name(std::string_view module) const;
  bool matches(std::string_view module, std::string_view module_class) const {
    return text_ == module_class || matches_name(module);
  }

 private:
  struct Regex;
  std::string text_;
  std::string where_;
  std::shared_ptr<const Regex> regex_;
};

}  // namespace shardfit
