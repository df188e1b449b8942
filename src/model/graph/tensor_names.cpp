#include "model/graph/tensor_names.h"

#include "base/error.h"
#include "checkpoint/tensor_roles.h"

namespace shardfit {
namespace {

constexpr std::string_view kWrapperPrefix = "model.";

}  // namespace

TensorNames::TensorNames(const ModelConfig& config, const Checkpoint& checkpoint)
    : config_(config),
      checkpoint_(checkpoint),
      base_prefix_(config.names.base_model + "."),
      stored_base_prefix_(base_prefix_) {
  // A base model that was saved without its LM head lacks the first prefix. A model that was taken
  // out of its multimodal wrapper may keep the wrapper's prefix.
  std::vector<std::string> candidate_prefixes = {base_prefix_, "", "model.language_model."};
  if (!config.towers.empty()) {
    candidate_prefixes = {base_prefix_, "language_model.model.", "language_model."};
    if (has_any("language_model.lm_head.")) stored_lm_head_ = "language_model.lm_head";
  }
  if (const std::string& other = config.names.stored_lm_head;
      !other.empty() && has_any(other + "."))
    stored_lm_head_ = other;
  const auto found = std::ranges::find_if(candidate_prefixes, [&](const std::string& base) {
    return has_any(base + config.names.blocks + ".");
  });
  if (found != candidate_prefixes.end()) stored_base_prefix_ = *found;
  renames_mlp_ = !config.names.stored_mlp.empty() &&
                 has_any(fmt::format("{}{}.0.{}.", stored_base_prefix_, config.names.blocks,
                                     config.names.stored_mlp));
}

bool TensorNames::has_any(const std::string& prefix) const {
  const auto next = checkpoint_.tensors().lower_bound(prefix);
  return next != checkpoint_.tensors().end() && next->first.starts_with(prefix);
}

std::string TensorNames::stored(const std::string& name) const {
  if (const std::string_view lm_head = ModuleNames::kLmHead; name.starts_with(lm_head))
    return stored_lm_head_ + name.substr(lm_head.size());
  if (!name.starts_with(base_prefix_)) return name;
  std::string result = stored_base_prefix_;
  result.append(name, base_prefix_.size());
  constexpr std::string_view kMlp = ".mlp.";
  if (const size_t at = renames_mlp_ ? result.find(kMlp) : std::string::npos;
      at != std::string::npos) {
    result.replace(at + 1, kMlp.size() - 2, config_.names.stored_mlp);
  }
  return result;
}

std::vector<std::string> TensorNames::spellings(const std::string& module) const {
  std::vector<std::string> names = {stored(module)};
  if (names.front() != module) names.push_back(module);
  if (config_.quantization.in_text_config && !config_.towers.empty() &&
      module.starts_with(base_prefix_)) {
    names.push_back("model." + module.substr(base_prefix_.size()));
  }
  return names;
}

std::optional<UnusedModule> TensorNames::unused_module_of(std::string_view tensor) const {
  const size_t base = tensor.starts_with(stored_base_prefix_) ? stored_base_prefix_.size() : 0;
  for (std::string_view name = tensor.substr(base); !name.empty(); name = parent_of(name)) {
    if (config_.skipped.contains(name))
      return UnusedModule{std::string(tensor.substr(0, base + name.size())), 0, true};
  }
  if (tensor.starts_with(kWrapperPrefix)) tensor.remove_prefix(kWrapperPrefix.size());
  const std::string_view child = tensor.substr(0, tensor.find('.'));
  if (std::ranges::count(config_.towers, child) == 0) return std::nullopt;
  return UnusedModule{std::string(kWrapperPrefix).append(child)};
}

bool TensorNames::is_buffer(std::string_view tensor) const {
  return std::ranges::any_of(config_.names.buffers,
                             [&](const std::string& ending) { return tensor.ends_with(ending); });
}

}  // namespace shardfit
