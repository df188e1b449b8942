#include "model/generic/outline.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>
#include <span>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"

namespace shardfit {
namespace {

constexpr auto kNowhere = std::string_view::npos;

/// Whether `name` lies below `module`.
bool is_below(std::string_view name, std::string_view module) {
  return name.size() > module.size() && name[module.size()] == '.' && name.starts_with(module);
}

/// Returns the shortest prefix of `name` that is neither in `opened` nor an ancestor of an entry.
std::string_view outermost(std::string_view name,
                           const std::set<std::string, std::less<>>& opened) {
  for (size_t end = name.find('.'); end != kNowhere; end = name.find('.', end + 1)) {
    if (!opened.contains(name.substr(0, end))) return name.substr(0, end);
  }
  return name;
}

void open_down_to(std::string_view module, std::set<std::string, std::less<>>& opened) {
  for (; !module.empty(); module = parent_of(module)) opened.emplace(module);
}

/// Returns the multi-token prediction (MTP) module that contains a name, or an empty string.
std::string_view mtp_module_of(std::string_view name) {
  for (const std::string_view start : {"mtp", "model.mtp", "model.mtp_layers"}) {
    if (is_below(name, start)) return start;
  }
  return {};
}

bool is_final_norm(const Module& module, std::string_view stack) {
  return parent_of(module.name) == parent_of(stack) &&
         is_one_of(leaf_of(module.name), {"norm", "ln_f", "norm_f", "ln_out", "final_norm",
                                          "final_layernorm", "final_layer_norm", "layer_norm"});
}

bool is_lm_head(const Module& module) {
  return is_one_of(leaf_of(module.name),
                   {"lm_head", "head", "embed_out", "output", "output_layer", "output_projection",
                    "proj_out", "cls", "predictions", "decoder", "vocab_projector",
                    "generator_lm_head", "lm_loss", "pred_layer"});
}

class OutlineFinder {
 public:
  OutlineFinder(const HfConfig& config, const Checkpoint& checkpoint)
      : config_(config), checkpoint_(checkpoint) {}

  Outline find() {
    std::vector<NamedTensor> tensors = loaded_names(config_, checkpoint_);
    if (tensors.empty()) fail("{} holds no tensors", checkpoint_.folder());
    find_stacks(tensors);
    gather(std::move(tensors));
    take_embedding();
    take_aliases();
    take_lm_head();
    outline_.final_norm = take([&](const Module& module) { return is_final_norm(module, stack_); });
    for (Module& module : others_) {
      const bool is_early = tower_of(module.name).empty() &&
                            contains_any(module.name, {"embed", "encoder", "wpe", "project_in"});
      (is_early ? outline_.before : outline_.after).push_back(std::move(module));
    }
    return std::move(outline_);
  }

 private:
  // A vision or audio tower stays whole, since transformers renames much of what is inside.
  void find_stacks(const std::vector<NamedTensor>& tensors) {
    std::map<std::string_view, uint64_t> stacks;
    uint64_t total = 0;
    for (const NamedTensor& tensor : tensors) {
      constexpr uint64_t kMaxTensorBytes = 1024 * kGiB;
      total += tensor.stored->bytes;
      if (tensor.stored->bytes > kMaxTensorBytes || total > limits::kMemoryBytes) {
        fail("{}: tensor {} is above the limit of 1 TiB, or takes the model above 8192 TiB",
             checkpoint_.file_of(*tensor.stored), quote(tensor.stored->name));
      }
      const std::string_view block = block_of(tensor.name);
      if (!block.empty() && mtp_module_of(block).empty())
        stacks[parent_of(block)] += tensor.stored->bytes;
    }
    if (stacks.empty()) {
      fail("{} has no repeated blocks to place: no tensor has a name like 'layers.0.mlp.weight'",
           checkpoint_.folder());
    }
    stack_ = std::ranges::max_element(stacks, {}, [&](const auto& entry) {
               const bool decodes =
                   config_.is_encoder_decoder() && contains_any(entry.first, {"decoder"});
               return std::tuple(tower_of(entry.first).empty(), decodes, entry.second);
             })->first;
    for (const auto& entry : stacks) {
      if (entry.first == stack_ || tower_of(entry.first).empty())
        open_down_to(entry.first, opened_);
    }
  }

  void gather(std::vector<NamedTensor> tensors) {
    std::map<std::string, Module, std::less<>> modules;
    for (NamedTensor& tensor : tensors) {
      const std::string_view mtp_module = mtp_module_of(tensor.name);
      const std::string_view name =
          mtp_module.empty() ? outermost(tensor.name, opened_) : mtp_module;
      auto found = modules.find(name);
      if (found == modules.end()) {
        check_device_map_key(checkpoint_, name);
        if (opened_.contains(name)) {
          fail("{}: tensor {} has the name of a module that holds others",
               checkpoint_.file_of(*tensor.stored), quote(tensor.stored->name));
        }
        if (modules.size() == limits::kLayers) {
          fail("{} has more than the limit of {} modules", checkpoint_.folder(), limits::kLayers);
        }
        found = modules.emplace(name, Module{std::string(name)}).first;
      }
      found->second.tensors.push_back(std::move(tensor));
    }

    std::vector<Module> ordered;
    ordered.reserve(modules.size());
    for (auto& entry : modules) ordered.push_back(std::move(entry.second));
    std::ranges::stable_sort(ordered, in_layer_order, &Module::name);
    // An encoder and its decoder may differ in depth, and the config's count is the encoder's.
    const int64_t layers =
        config_.is_encoder_decoder() || !tower_of(stack_).empty() ? 0 : config_.layers();
    for (Module& module : ordered) {
      const std::string_view leaf = leaf_of(module.name);
      const bool is_block = parent_of(module.name) == stack_ && is_index(leaf);
      const bool is_extra =
          is_block && layers > 0 && parse_integer(leaf).value_or(layers) >= layers;
      const bool is_mtp = !mtp_module_of(module.tensors.front().name).empty();
      (is_extra || is_mtp ? outline_.unloaded
       : is_block         ? outline_.blocks
                          : others_)
          .push_back(std::move(module));
    }
    if (outline_.blocks.empty()) {
      fail("{} has no block below {} among the {} layers that config.json names",
           checkpoint_.folder(), quote(stack_), layers);
    }
  }

  /// Removes and returns the first remaining module that matches, or returns an empty module.
  template <typename Predicate>
  Module take(const Predicate& suits) {
    const auto found = std::ranges::find_if(others_, suits);
    if (found == others_.end()) return {};
    Module module = std::move(*found);
    others_.erase(found);
    return module;
  }

  // Names are the best evidence. Otherwise the embedding is the matrix with a row for each token.
  void take_embedding() {
    int best = 0;
    std::string holder;
    for (const Module& module : others_) {
      if (is_lm_head(module) || !tower_of(module.name).empty()) continue;
      for (const NamedTensor& named : module.tensors) {
        const TensorInfo& tensor = *named.stored;
        if (tensor.shape.size() != 2 || tensor.bytes == 0) continue;
        const int score = (leaf_of(module.name) == "shared" ? 4 : 0) +
                          (is_token_embedding(tensor) ? 2 : 0) +
                          (tensor.shape[0] == config_.vocabulary() ? 1 : 0);
        if (score <= best) continue;
        best = score;
        holder = module.name;
        outline_.embedding_weight = &tensor;
      }
    }
    outline_.embedding = take([&](const Module& module) { return module.name == holder; });
  }

  /// Moves a stored copy of the embedding out of a module, since transformers ties the two.
  void drop_copy(Module& module) {
    const auto copy = std::ranges::find_if(module.tensors, [&](const NamedTensor& tensor) {
      return checkpoint_.tensors_equal(*tensor.stored, *outline_.embedding_weight);
    });
    if (copy == module.tensors.end()) return;
    outline_.unloaded.push_back({copy->name, {*copy}});
    module.tensors.erase(copy);
  }

  void take_aliases() {
    const std::string& shared = outline_.embedding.name;
    if (leaf_of(shared) != "shared") return;
    for (const char* side : {"encoder", "decoder"}) {
      const std::string parent = shared.substr(0, shared.rfind('.') + 1) + side;
      if (!opened_.contains(parent)) continue;
      // Marian's position embedding is computed on load, but still needs a key in the device map.
      const std::string positions = parent + ".embed_positions";
      if (config_.type() == "marian" &&
          std::ranges::count(others_, positions, &Module::name) == 0) {
        outline_.aliases.push_back(positions);
      }
      const std::string alias = parent + ".embed_tokens";
      const auto stored = std::ranges::find(others_, alias, &Module::name);
      if (stored != others_.end()) {
        drop_copy(*stored);
        if (!stored->tensors.empty()) continue;
        others_.erase(stored);
      }
      outline_.aliases.push_back(alias);
    }
  }

  void take_lm_head() {
    Module& head = outline_.lm_head = take(is_lm_head);
    if (outline_.embedding_weight == nullptr) return;
    if (head.name.empty()) {
      outline_.tied = config_.generates() && (config_.may_tie() || !config_.architecture().empty());
      if (outline_.tied) head.name = tied_lm_head_name(config_, outline_.embedding.name);
    } else if (config_.may_tie()) {
      drop_copy(head);
      // The checkpoint may store only a bias, or the small layers before the final matmul.
      outline_.tied = std::ranges::none_of(head.tensors, [&](const NamedTensor& tensor) {
        const std::vector<int64_t>& shape = tensor.stored->shape;
        return shape.size() > 1 &&
               std::ranges::count(shape, outline_.embedding_weight->shape[0]) > 0;
      });
    }
  }

  const HfConfig& config_;
  const Checkpoint& checkpoint_;
  std::string stack_;                          // The module list that holds the blocks.
  std::set<std::string, std::less<>> opened_;  // Modules whose children are placed one by one.
  std::vector<Module> others_;
  Outline outline_;
};

/// Returns the part of a tensor's name after the expert's number.
std::string_view within_expert(const NamedTensor& tensor, std::string_view module) {
  const std::string_view name = tensor.name;
  return name.substr(std::min(name.find('.', module.size() + 1), name.size()));
}

std::string_view expert_of(const NamedTensor& tensor, std::string_view module) {
  const std::string_view below = std::string_view(tensor.name).substr(module.size() + 1);
  return below.substr(0, below.find('.'));
}

// Each expert's tensors must be adjacent, and in the same order.
bool take_listed(std::span<const NamedTensor* const> tensors, MoeTensors& experts) {
  const auto number = [&](size_t i) { return expert_of(*tensors[i], experts.module); };
  size_t per_expert = 1;
  while (per_expert < tensors.size() && number(per_expert) == number(0)) ++per_expert;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const NamedTensor& tensor = *tensors[i];
    const NamedTensor& first = *tensors[i % per_expert];
    if (!is_index(number(i)) || number(i) != number(i - i % per_expert) ||
        within_expert(tensor, experts.module) != within_expert(first, experts.module) ||
        tensor.stored->dtype != first.stored->dtype ||
        tensor.stored->shape != first.stored->shape) {
      return false;
    }
  }
  for (const NamedTensor* tensor : tensors.first(per_expert)) {
    experts.per_expert.emplace_back(*tensor->stored).name = tensor->name;
  }
  experts.count = static_cast<int64_t>(tensors.size() / per_expert);
  return tensors.size() % per_expert == 0;
}

bool take_fused(std::span<const NamedTensor* const> tensors, MoeTensors& experts) {
  for (const NamedTensor* tensor : tensors) {
    TensorInfo& slice = experts.per_expert.emplace_back(*tensor->stored);
    if (slice.shape.empty() || slice.bytes == 0) return false;
    if (experts.count == 0) experts.count = slice.shape.front();
    if (slice.shape.front() != experts.count || slice.bytes % experts.count != 0) return false;
    slice.name = tensor->name;
    slice.shape.erase(slice.shape.begin());
    slice.bytes /= experts.count;
  }
  return true;
}

}  // namespace

Outline find_outline(const HfConfig& config, const Checkpoint& checkpoint) {
  return OutlineFinder(config, checkpoint).find();
}

std::optional<MoeTensors> find_experts(const Module& block) {
  constexpr std::string_view kSegment = ".experts.";
  MoeTensors experts;
  std::vector<const NamedTensor*> inside;
  for (const NamedTensor& tensor : block.tensors) {
    const size_t at = tensor.name.find(kSegment, block.name.size());
    if (experts.module.empty() && at != kNowhere) {
      experts.module = tensor.name.substr(0, at + kSegment.size() - 1);
    }
    if (is_below(tensor.name, experts.module)) {
      inside.push_back(&tensor);
    } else {
      experts.rest.push_back(tensor);
    }
  }
  if (inside.empty() || experts.rest.empty()) return std::nullopt;
  const bool is_listed = is_index(expert_of(*inside.front(), experts.module));
  if (!(is_listed ? take_listed : take_fused)(inside, experts) ||
      experts.count > limits::kExperts) {
    return std::nullopt;
  }

  std::set<std::string, std::less<>> opened;
  open_down_to(parent_of(experts.module), opened);
  std::set<std::string> siblings;
  for (const NamedTensor& tensor : experts.rest) {
    const std::string_view sibling = outermost(tensor.name, opened);
    // accelerate cannot offload a parameter apart from its module.
    if (sibling == tensor.name && role_of(*tensor.stored, "") != TensorRole::buffer)
      return std::nullopt;
    siblings.emplace(sibling);
  }
  experts.siblings.assign(siblings.begin(), siblings.end());
  return experts;
}

void check_device_map_key(const Checkpoint& checkpoint, std::string_view key) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-';
  };
  for (const std::string_view segment : split(key, '.')) {
    if (!segment.empty() && std::ranges::all_of(segment, is_plain)) continue;
    fail(
        "{} has a module {}, but a device map needs names of letters, digits, '_' and '-' between "
        "dots",
        checkpoint.folder(), quote(key));
  }
}

}  // namespace shardfit
