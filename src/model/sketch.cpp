#include "model/sketch.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "model/sketch_outline.h"
#include "model/sketch_weights.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

constexpr int64_t kWidestValue = int64_t{1} << 20;

std::vector<TensorInfo> under_loaded_names(const std::vector<NamedTensor>& tensors) {
  std::vector<TensorInfo> renamed;
  renamed.reserve(tensors.size());
  for (const NamedTensor& tensor : tensors) renamed.emplace_back(*tensor.stored).name = tensor.name;
  return renamed;
}

/// Whether a tensor with two or more axes has one of `words` in its name, relative to the block.
bool has_part(const Module& block, Words words) {
  return std::ranges::any_of(block.tensors, [&](const NamedTensor& tensor) {
    return tensor.stored->shape.size() > 1 &&
           contains_any(std::string_view(tensor.name).substr(block.name.size()), words);
  });
}

/// What remained unknown or approximate about the blocks.
struct Findings {
  int64_t cached_layers = 0;
  int64_t unknown_caches = 0;
  int64_t whole_experts = 0;
  bool has_recurrence = false;
};

class Sketcher {
 public:
  Sketcher(const JsonField& config, const Checkpoint& checkpoint)
      : config_(config), checkpoint_(checkpoint), outline_(find_outline(config_, checkpoint)) {}

  Sketch build() {
    fill_spec();
    std::vector<NamedTensor> first = outline_.embedding.tensors;
    // A tied embedding and LM head share their parameters, so the LM head's small tensors are
    // counted with the embedding.
    if (outline_.tied) std::ranges::copy(outline_.head.tensors, std::back_inserter(first));
    const std::vector<ParameterId> ends = add_parameters(first, true);

    ValueId x = embedding(ends);
    for (const Module& module : outline_.before) x = further(module, x);
    for (const Module& module : outline_.blocks) x = block(module, x);
    for (const Module& module : outline_.after) x = further(module, x);
    model_.units.push_back({outline_.final_norm.name});
    x = add_step(step::Select{}, {x}, {}, hidden(), RowKind::outputs);
    x = chain(add_parameters(outline_.final_norm.tensors), x, RowKind::outputs);
    model_.units.push_back({outline_.head.name});
    chain(outline_.tied ? ends : add_parameters(outline_.head.tensors, true), x, RowKind::logits);
    return {std::move(model_), estimated(), unknown()};
  }

 private:
  void fill_spec() {
    Spec& spec = model_.spec;
    const TensorInfo* table = outline_.table;
    spec.family = config_.type();
    spec.tied = outline_.tied;
    spec.hidden = config_.hidden() > 0 ? config_.hidden() : usual_width();
    spec.vocabulary = std::clamp<int64_t>(table != nullptr ? table->shape[0] : config_.vocabulary(),
                                          1, limits::kVocabulary);
    spec.context_limit = config_.context_limit() > 0 ? config_.context_limit() : limits::kContext;
  }

  int64_t usual_width() const {
    for (const NamedTensor& tensor : outline_.blocks.front().tensors) {
      const std::vector<int64_t>& shape = tensor.stored->shape;
      if (shape.size() == 2) return std::clamp<int64_t>(std::ranges::min(shape), 1, kWidestValue);
    }
    return 1;
  }

  ValueId embedding(const std::vector<ParameterId>& parameters) {
    Unit& unit = model_.units.emplace_back(Unit{outline_.embedding.name});
    if (!outline_.aliases.empty()) {
      unit.children = outline_.aliases;
      unit.children.insert(unit.children.begin(), unit.module);
    }
    ValueId x = add_step(step::Embed{}, {}, {parameters.front()}, hidden());
    for (size_t i = 1; i < parameters.size(); ++i) {
      x = add_step(step::Norm{}, {x}, {parameters[i]}, hidden());
    }
    return x;
  }

  ValueId further(const Module& module, ValueId x) {
    model_.units.push_back({module.name});
    const std::vector<ParameterId> parameters = add_parameters(module.tensors);
    const bool is_table = parameters.size() == 1 && module.tensors.size() == 1 &&
                          contains_any(leaf_of(module.name), {"embed", "wpe"}) &&
                          module.tensors.front().stored->shape.size() == 2;
    const ValueId added =
        is_table ? add_step(step::Embed{}, {}, parameters, hidden()) : chain(parameters, x);
    return add_step(step::Add{}, {x, added}, {}, hidden());
  }

  ValueId block(const Module& module, ValueId x) {
    model_.units.push_back({module.name});
    std::optional<RoutedExperts> experts = find_experts(module);
    std::optional<StandIns> each;
    if (experts) each.emplace(experts->each, config_.type(), hidden());
    const int64_t chosen = config_.chosen_experts();
    if (experts && (chosen == 0 || chosen > experts->count || each->matrices.size() < 2 ||
                    each->matrices.size() > 3)) {
      experts.reset();
    }
    if (!experts && has_part(module, {".experts."})) ++findings_.whole_experts;

    const Module dense = experts ? Module{module.name, experts->rest} : module;
    const ValueId added = chain(add_parameters(dense.tensors), attention(dense, x));
    x = add_step(step::Add{}, {x, added}, {}, hidden());
    return experts ? mixture(*experts, std::move(*each), chosen, x) : x;
  }

  ValueId attention(const Module& block, ValueId x) {
    const int64_t layer = parse_integer(leaf_of(block.name)).value_or(INT32_MAX) % INT32_MAX;
    const bool is_linear = has_part(block, {"linear_attn"});
    const bool attends =
        config_.shares_attention(layer) ||
        (!is_linear && has_part(block, {"attn", "attention", "Attention", "k_proj", "qkv"}));
    findings_.has_recurrence |=
        is_linear || has_part(block, {"conv"}) || config_.is_recurrent(layer);
    if (!attends || !decodes() || !config_.may_cache(layer)) return x;
    const std::optional<LayerState> state = config_.cache_of(layer);
    ++(state ? findings_.cached_layers : findings_.unknown_caches);
    if (!state) return x;
    const step::Attention kind{static_cast<int>(model_.states.size())};
    model_.states.push_back(*state);
    return add_step(kind, {x, x, x}, {}, hidden());
  }

  // An encoder sees its whole input at once, and so has no KV cache.
  bool decodes() const {
    if (config_.architecture().ends_with("MaskedLM")) return false;
    if (outline_.table == nullptr && !config_.generates()) return false;
    return !contains_any(outline_.blocks.front().name, {"encoder."}) ||
           config_.root()["is_decoder"].boolean_or(false) ||
           (!outline_.head.name.empty() && !outline_.tied && config_.root()["auto_map"].given());
  }

  ValueId mixture(const RoutedExperts& experts, StandIns each, int64_t chosen, ValueId x) {
    check_key(checkpoint_, experts.module);
    for (const std::string& sibling : experts.siblings) check_key(checkpoint_, sibling);
    model_.units.back().children = experts.siblings;
    const ValueId choices = add_step(step::Route{{chosen}}, {x}, {}, 2 * chosen);

    model_.units.push_back({experts.module});
    std::stable_partition(each.matrices.begin(), each.matrices.end(), [&](const auto& weight) {
      return !contains_any(std::string_view(weight.name).substr(experts.module.size()),
                           {"down", "w2"});
    });
    step::Experts kind;
    std::vector<ParameterId> parameters;
    for (const StandIns::Weight& weight : each.matrices) {
      parameters.push_back(add_parameter(weight.name, weight.matrix, true, experts.count));
      kind.projections.push_back({parameters.back()});
    }
    if (each.rest.columns > 0) {
      parameters.push_back(
          add_parameter(experts.each.front().name, each.rest, false, experts.count));
      kind.projections.back().bias = parameters.back();
    }
    const ValueId answers = add_step(kind, {x, choices}, parameters, chosen * hidden());
    return add_step(step::Add{}, {x, add_step(step::Mix{}, {answers, choices}, {}, hidden())}, {},
                    hidden());
  }

  /// Each node reads the previous node's output, so about as much memory is live as in a gated MLP.
  ValueId chain(const std::vector<ParameterId>& parameters, ValueId x,
                RowKind rows = RowKind::tokens) {
    for (const ParameterId id : parameters) {
      const Parameter& parameter = model_.parameters[id];
      const Matrix& matrix = parameter.matrix;
      // The rows of an embedding or a convolution are not output features.
      const bool widens = !parameter.stays_exact || is_quantized(matrix.encoding);
      const int64_t width = widens ? std::min(matrix.rows, kWidestValue) : hidden();
      x = add_step(matrix.rows > 1 ? step::Kind(step::Linear{}) : step::Norm{}, {x}, {id}, width,
                   rows);
    }
    return x;
  }

  /// Returns at least one parameter. For the embedding or the LM head, the main matrix comes first.
  std::vector<ParameterId> add_parameters(const std::vector<NamedTensor>& tensors,
                                          bool is_end = false) {
    StandIns weights(under_loaded_names(tensors), config_.type(), hidden());
    if (is_end) {
      std::ranges::stable_sort(weights.matrices, std::greater(),
                               [](const StandIns::Weight& weight) { return weight.matrix.rows; });
    }
    std::vector<ParameterId> ids;
    for (const StandIns::Weight& weight : weights.matrices) {
      const bool is_layer = weight.role == TensorRole::linear || weight.role == TensorRole::conv1d;
      ids.push_back(add_parameter(weight.name, weight.matrix, is_end ? ids.empty() : is_layer));
    }
    if (weights.rest.columns > 0 || ids.empty()) {
      ids.push_back(
          add_parameter(tensors.empty() ? "" : tensors.front().name, weights.rest, false));
    }
    return ids;
  }

  ParameterId add_parameter(const std::string& name, const Matrix& matrix, bool may_quantize,
                            int64_t count = 1) {
    // Nothing is read, so a source needs no tensors.
    model_.parameters.push_back(
        {.name = name,
         .dimensions = {{Axis::ffn, matrix.rows}, {Axis::hidden, matrix.columns}},
         .matrix = matrix,
         .sources =
             std::make_shared<std::vector<StoredWeight>>(count, StoredWeight{.matrix = matrix}),
         .stays_exact = !may_quantize});
    return static_cast<ParameterId>(model_.parameters.size()) - 1;
  }

  ValueId add_step(const step::Kind& kind, const std::vector<ValueId>& inputs,
                   const std::vector<ParameterId>& parameters, int64_t width,
                   RowKind rows = RowKind::tokens) {
    const auto id = static_cast<ValueId>(model_.values.size());
    model_.values.push_back({model_.units.back().module, rows, width});
    model_.units.back().steps.push_back({kind, inputs, parameters, id});
    return id;
  }

  int64_t hidden() const { return model_.spec.hidden; }

  std::vector<std::string> estimated() const {
    std::vector<std::string> left_out;
    for (const Module& module : outline_.unloaded) {
      left_out.push_back(
          fmt::format("{} ({})", printable(module.name), format_size(module.bytes())));
    }
    std::vector<std::string> sentences = {
        "Weights count as they are stored; a loader that converts them needs more or less.",
        "Scratch, host overhead and speed are estimated from the shapes of the weights.",
        "Modules are named after their tensors; a loader may call them otherwise."};
    if (!left_out.empty()) {
      sentences.push_back(fmt::format("What transformers does not load is not placed: {}.",
                                      excerpt(join(left_out, ", "), 400)));
    }
    if (findings_.cached_layers > 0) {
      sentences.push_back(fmt::format(
          "The KV cache of {} layers is estimated from config.json{}.", findings_.cached_layers,
          config_.has_latent_cache()
              ? ", as one latent vector for each token; transformers itself may cache far more"
              : ""));
    }
    if (findings_.whole_experts > 0) {
      sentences.push_back(
          fmt::format("In {} of the blocks, experts are irregular, or config.json does not say how "
                      "many a token takes. Those stay with their block, and all count as used.",
                      findings_.whole_experts));
    }
    return sentences;
  }

  std::vector<std::string> unknown() const {
    std::vector<std::string> sentences;
    if (findings_.unknown_caches > 0 ||
        (findings_.cached_layers == 0 && !findings_.has_recurrence && decodes())) {
      sentences.emplace_back(
          "The KV cache cannot be told from config.json and the tensors' names, and counts as 0.");
    }
    if (findings_.has_recurrence && decodes()) {
      sentences.emplace_back("The state of recurrent layers is unknown, and counts as 0.");
    }
    if (config_.is_encoder_decoder()) {
      sentences.emplace_back("The cache of attention to the encoder is unknown, and counts as 0.");
    }
    const auto is_tower = [](const Module& module) { return !tower_of(module.name).empty(); };
    if (std::ranges::any_of(outline_.after, is_tower)) {
      sentences.emplace_back(
          "What images or sound need beside the weights is unknown, and counts as 0.");
    }
    return sentences;
  }

  AnyConfig config_;
  const Checkpoint& checkpoint_;
  Outline outline_;
  Description model_;
  Findings findings_;
};

}  // namespace

Sketch sketch(const JsonField& config, const Checkpoint& checkpoint) {
  Sketch made = Sketcher(config, checkpoint).build();
  made.model.is_sketch = true;
  return made;
}

}  // namespace shardfit
