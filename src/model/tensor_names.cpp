#include "model/tensor_names.h"

#include "base/error.h"

#include "checkpoint/tensor_roles.h"

namespace shardfit {
namespace {

constexpr std::string_view kWrapperBody = "model.";

}  // namespace

TensorNames::TensorNames(const Spec& spec, const Checkpoint& checkpoint)
    : spec_(spec), checkpoint_(checkpoint), body_(spec.names.body + "."), stored_body_(body_) {
  // A base model that was saved without its LM head lacks the first prefix. A model that was taken
  // out of its multimodal wrapper may keep the wrapper's prefix.
  std::vector<std::string> bodies = {body_, "", "model.language_model."};
  if (!spec.towers.empty()) {
    bodies = {body_, "language_model.model.", "language_model."};
    if (has_any("language_model.lm_head.")) before_head_ = "language_model.";
  }
  const auto found = std::ranges::find_if(
      bodies, [&](const std::string& body) { return has_any(body + spec.names.blocks + "."); });
  if (found != bodies.end()) stored_body_ = *found;
  renames_mlp_ =
      !spec.names.stored_mlp.empty() &&
      has_any(fmt::format("{}{}.0.{}.", stored_body_, spec.names.blocks, spec.names.stored_mlp));
}

bool TensorNames::has_any(const std::string& prefix) const {
  const auto next = checkpoint_.tensors().lower_bound(prefix);
  return next != checkpoint_.tensors().end() && next->first.starts_with(prefix);
}

std::string TensorNames::stored(const std::string& name) const {
  if (!name.starts_with(body_)) return before_head_ + name;
  std::string result = stored_body_;
  result.append(name, body_.size());
  constexpr std::string_view kMlp = ".mlp.";
  if (const size_t at = renames_mlp_ ? result.find(kMlp) : std::string::npos;
      at != std::string::npos) {
    result.replace(at + 1, kMlp.size() - 2, spec_.names.stored_mlp);
  }
  return result;
}

std::vector<std::string> TensorNames::spellings(const std::string& module) const {
  std::vector<std::string> names = {stored(module)};
  if (names.front() != module) names.push_back(module);
  if (spec_.quantization.in_text_config && !spec_.towers.empty() && module.starts_with(body_)) {
    names.push_back("model." + module.substr(body_.size()));
  }
  return names;
}

std::optional<IdleModule> TensorNames::idle_module_of(std::string_view tensor) const {
  const size_t body = tensor.starts_with(stored_body_) ? stored_body_.size() : 0;
  for (std::string_view name = tensor.substr(body); !name.empty(); name = parent_of(name)) {
    if (spec_.skipped.contains(name))
      return IdleModule{std::string(tensor.substr(0, body + name.size())), 0, true};
  }
  if (tensor.starts_with(kWrapperBody)) tensor.remove_prefix(kWrapperBody.size());
  const std::string_view child = tensor.substr(0, tensor.find('.'));
  if (std::ranges::count(spec_.towers, child) == 0) return std::nullopt;
  return IdleModule{std::string(kWrapperBody).append(child)};
}

bool TensorNames::is_buffer(std::string_view tensor) const {
  return std::ranges::any_of(spec_.names.buffers,
                             [&](const std::string& ending) { return tensor.ends_with(ending); });
}

}  // namespace shardfit
