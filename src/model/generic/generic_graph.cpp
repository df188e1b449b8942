#include "model/generic/generic_graph.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "model/generic/outline.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

// No size in bytes overflows while both dimensions are within this limit.
constexpr int64_t kMaxDimension = int64_t{1} << 28;

bool is_scaling(std::string_view leaf) {
  return contains_any(leaf, {"scale", "zero", "absmax", "bias", "mask"});
}

/// I8 and FP8 tensors keep their shape. U8 and I32 tensors are assumed to pack 4-bit codes.
std::optional<Matrix> matrix_of(const TensorInfo& tensor, int64_t hidden) {
  if (tensor.shape.size() < 2 || tensor.bytes == 0 || is_scaling(leaf_of(tensor.name))) {
    return std::nullopt;
  }
  const auto bytes = static_cast<int64_t>(tensor.bytes);
  Matrix matrix{.columns = tensor.shape.back()};
  if (const std::optional<Encoding> plain = encoding_of_dtype(tensor.dtype)) {
    matrix.encoding = *plain;
  } else if (tensor.dtype == "I8" || tensor.dtype.starts_with("F8")) {
    matrix.encoding = tensor.dtype == "I8" ? Encoding::int8 : Encoding::e4m3;
  } else if (tensor.dtype == "U8" || tensor.dtype == "I32") {
    matrix.encoding = Encoding::e2m1;
    matrix.columns = hidden % 2 == 0 && bytes % (hidden / 2) == 0 ? hidden : 2 * matrix.columns;
  } else {
    return std::nullopt;
  }
  matrix.rows = bytes / static_cast<int64_t>(matrix.row_bytes());
  if (matrix.rows > kMaxDimension || matrix.columns > kMaxDimension) return std::nullopt;
  return matrix;
}

/// Matrices that take as many bytes as a set of tensors, whichever format those are quantized in.
struct PlaceholderWeights {
  struct Weight {
    std::string name;
    TensorRole role = TensorRole::other_parameter;
    Matrix matrix;
  };

  /// `hidden` determines the shape of packed weights, since their stored shape says little.
  PlaceholderWeights(const std::vector<TensorInfo>& tensors, std::string_view model_type,
                     int64_t hidden) {
    uint64_t left = 0;
    std::vector<std::pair<const TensorInfo*, Matrix>> candidates;
    for (const TensorInfo& tensor : tensors) {
      const std::optional<Matrix> matrix = matrix_of(tensor, hidden);
      if (matrix) candidates.emplace_back(&tensor, *matrix);
      if (!matrix) left += tensor.bytes;
    }
    for (auto& [tensor, matrix] : candidates) {
      left += tensor->bytes;
      // A quantized matrix must have a scale. The scale's bytes are taken from the remaining bytes,
      // and its type is chosen to leave an even number of those.
      if (is_quantized(matrix.encoding)) {
        matrix.scaling = {.type = left % 2 == 0 ? ScaleType::f16 : ScaleType::e8m0,
                          .block_rows = matrix.rows,
                          .group = matrix.columns};
      }
      if (matrix.bytes() > left) continue;
      left -= matrix.bytes();
      matrices.push_back({tensor->name, role_of(*tensor, model_type), matrix});
    }
    rest = {Encoding::f16, 1, static_cast<int64_t>(ceil_div(left, 2))};
  }

  std::vector<Weight> matrices;
  /// One row that covers all other bytes: norms, biases, scales and buffers. It may be empty.
  Matrix rest;
};

/// Whether a tensor with two or more axes has one of `words` in its name, relative to the block.
bool has_part(const Module& block, Words words) {
  return std::ranges::any_of(block.tensors, [&](const NamedTensor& tensor) {
    return tensor.stored->shape.size() > 1 &&
           contains_any(std::string_view(tensor.name).substr(block.name.size()), words);
  });
}

class GenericGraphBuilder {
 public:
  GenericGraphBuilder(const JsonField& config, const Checkpoint& checkpoint)
      : hf_config_(config),
        checkpoint_(checkpoint),
        outline_(find_outline(hf_config_, checkpoint)) {}

  GenericGraph build() {
    fill_config();
    std::vector<NamedTensor> first = outline_.embedding.tensors;
    // A tied embedding and LM head share their parameters, so the LM head's small tensors are
    // counted with the embedding.
    if (outline_.tied) std::ranges::copy(outline_.lm_head.tensors, std::back_inserter(first));
    const std::vector<ParameterId> embedding_parameters = add_parameters(first, true);

    ActivationId x = embedding(embedding_parameters);
    for (const Module& module : outline_.before) x = other_module(module, x);
    for (const Module& module : outline_.blocks) x = block(module, x);
    for (const Module& module : outline_.after) x = other_module(module, x);
    graph_.units.push_back({outline_.final_norm.name});
    x = add_node(node::GatherRows{}, {x}, {}, hidden(), RowKind::outputs);
    x = chain(add_parameters(outline_.final_norm.tensors), x, RowKind::outputs);
    graph_.units.push_back({outline_.lm_head.name});
    chain(outline_.tied ? embedding_parameters : add_parameters(outline_.lm_head.tensors, true), x,
          RowKind::logits);
    return {std::move(graph_), estimated(), unknown()};
  }

 private:
  void fill_config() {
    ModelConfig& config = graph_.config;
    const TensorInfo* embedding_weight = outline_.embedding_weight;
    config.family = hf_config_.type();
    config.tied = outline_.tied;
    config.hidden = hf_config_.hidden() > 0 ? hf_config_.hidden() : guess_hidden_size();
    config.vocabulary = std::clamp<int64_t>(
        embedding_weight != nullptr ? embedding_weight->shape[0] : hf_config_.vocabulary(), 1,
        limits::kVocabulary);
    config.context_limit =
        hf_config_.context_limit() > 0 ? hf_config_.context_limit() : limits::kContext;
  }

  int64_t guess_hidden_size() const {
    for (const NamedTensor& tensor : outline_.blocks.front().tensors) {
      const std::vector<int64_t>& shape = tensor.stored->shape;
      if (shape.size() == 2) return std::clamp<int64_t>(std::ranges::min(shape), 1, limits::kWidth);
    }
    return 1;
  }

  ActivationId embedding(const std::vector<ParameterId>& parameters) {
    PlacementUnit& unit = graph_.units.emplace_back(PlacementUnit{outline_.embedding.name});
    if (!outline_.aliases.empty()) {
      unit.children = outline_.aliases;
      unit.children.insert(unit.children.begin(), unit.module);
    }
    ActivationId x = add_node(node::Embedding{}, {}, {parameters.front()}, hidden());
    for (size_t i = 1; i < parameters.size(); ++i) {
      x = add_node(node::Norm{}, {x}, {parameters[i]}, hidden());
    }
    return x;
  }

  ActivationId other_module(const Module& module, ActivationId x) {
    graph_.units.push_back({module.name});
    const std::vector<ParameterId> parameters = add_parameters(module.tensors);
    const bool is_embedding = parameters.size() == 1 && module.tensors.size() == 1 &&
                              contains_any(leaf_of(module.name), {"embed", "wpe"}) &&
                              module.tensors.front().stored->shape.size() == 2;
    const ActivationId added =
        is_embedding ? add_node(node::Embedding{}, {}, parameters, hidden()) : chain(parameters, x);
    return add_node(node::Add{}, {x, added}, {}, hidden());
  }

  ActivationId block(const Module& module, ActivationId x) {
    graph_.units.push_back({module.name});
    std::optional<MoeTensors> experts = find_experts(module);
    std::optional<PlaceholderWeights> per_expert;
    if (experts) per_expert.emplace(experts->per_expert, hf_config_.type(), hidden());
    const int64_t top_k = hf_config_.top_k();
    if (experts && (top_k == 0 || top_k > experts->count || per_expert->matrices.size() < 2 ||
                    per_expert->matrices.size() > 3)) {
      experts.reset();
    }
    if (!experts && has_part(module, {".experts."})) ++unsplit_moe_blocks_;

    const Module dense = experts ? Module{module.name, experts->rest} : module;
    const ActivationId added = chain(add_parameters(dense.tensors), attention(dense, x));
    x = add_node(node::Add{}, {x, added}, {}, hidden());
    return experts ? moe(*experts, std::move(*per_expert), top_k, x) : x;
  }

  ActivationId attention(const Module& block, ActivationId x) {
    const int64_t layer = parse_integer(leaf_of(block.name)).value_or(INT32_MAX) % INT32_MAX;
    const bool is_linear = has_part(block, {"linear_attn"});
    const bool attends =
        hf_config_.shares_attention(layer) ||
        (!is_linear && has_part(block, {"attn", "attention", "Attention", "k_proj", "qkv"}));
    has_recurrence_ |= is_linear || has_part(block, {"conv"}) || hf_config_.is_recurrent(layer);
    if (!attends || !decodes() || !hf_config_.may_cache(layer)) return x;
    const std::optional<LayerState> state = hf_config_.cache_of(layer);
    ++(state ? cached_layers_ : unknown_caches_);
    if (!state) return x;
    return add_node(node::Attention{graph_.add_state(*state)}, {x, x, x}, {}, hidden());
  }

  // An encoder sees its whole input at once, and so has no KV cache.
  bool decodes() const {
    if (hf_config_.architecture().ends_with("MaskedLM")) return false;
    if (outline_.embedding_weight == nullptr && !hf_config_.generates()) return false;
    return !contains_any(outline_.blocks.front().name, {"encoder."}) ||
           hf_config_.root()["is_decoder"].boolean_or(false) ||
           (!outline_.lm_head.name.empty() && !outline_.tied &&
            hf_config_.root()["auto_map"].given());
  }

  ActivationId moe(const MoeTensors& experts, PlaceholderWeights per_expert, int64_t top_k,
                   ActivationId x) {
    check_device_map_key(checkpoint_, experts.module);
    for (const std::string& sibling : experts.siblings) check_device_map_key(checkpoint_, sibling);
    graph_.units.back().children = experts.siblings;
    const ActivationId routed = add_node(node::Route{{top_k}}, {x}, {}, 2 * top_k);

    graph_.units.push_back({experts.module});
    std::stable_partition(
        per_expert.matrices.begin(), per_expert.matrices.end(), [&](const auto& weight) {
          return !contains_any(std::string_view(weight.name).substr(experts.module.size()),
                               {"down", "w2"});
        });
    node::MoeFfn kind;
    std::vector<ParameterId> parameters;
    for (const PlaceholderWeights::Weight& weight : per_expert.matrices) {
      parameters.push_back(add_parameter(weight.name, weight.matrix, true, experts.count));
      kind.projections.push_back({parameters.back()});
    }
    if (per_expert.rest.columns > 0) {
      parameters.push_back(
          add_parameter(experts.per_expert.front().name, per_expert.rest, false, experts.count));
      kind.projections.back().bias = parameters.back();
    }
    const ActivationId expert_outputs = add_node(kind, {x, routed}, parameters, top_k * hidden());
    const ActivationId added = add_node(node::MoeCombine{}, {expert_outputs, routed}, {}, hidden());
    return add_node(node::Add{}, {x, added}, {}, hidden());
  }

  /// Each node reads the previous node's output, so about as much memory is live as in a gated MLP.
  ActivationId chain(const std::vector<ParameterId>& parameters, ActivationId x,
                     RowKind rows = RowKind::tokens) {
    for (const ParameterId id : parameters) {
      const Parameter& parameter = graph_.parameters[id];
      const Matrix& matrix = parameter.matrix;
      // The rows of an embedding or a convolution are not output features.
      const bool widens = !parameter.never_quantized || is_quantized(matrix.encoding);
      const int64_t width = widens ? std::min(matrix.rows, limits::kWidth) : hidden();
      x = add_node(matrix.rows > 1 ? node::Kind(node::Linear{}) : node::Norm{}, {x}, {id}, width,
                   rows);
    }
    return x;
  }

  /// Returns at least one parameter. For the embedding or the LM head, the main matrix comes first.
  std::vector<ParameterId> add_parameters(const std::vector<NamedTensor>& tensors,
                                          bool is_embedding_or_head = false) {
    std::vector<TensorInfo> renamed;
    renamed.reserve(tensors.size());
    for (const NamedTensor& tensor : tensors)
      renamed.emplace_back(*tensor.stored).name = tensor.name;
    PlaceholderWeights weights(renamed, hf_config_.type(), hidden());
    if (is_embedding_or_head) {
      std::ranges::stable_sort(
          weights.matrices, std::greater(),
          [](const PlaceholderWeights::Weight& weight) { return weight.matrix.rows; });
    }
    std::vector<ParameterId> ids;
    for (const PlaceholderWeights::Weight& weight : weights.matrices) {
      const bool is_layer = weight.role == TensorRole::linear || weight.role == TensorRole::conv1d;
      ids.push_back(
          add_parameter(weight.name, weight.matrix, is_embedding_or_head ? ids.empty() : is_layer));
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
    graph_.parameters.push_back(
        {.name = name,
         .dimensions = {{Axis::ffn, matrix.rows}, {Axis::hidden, matrix.columns}},
         .matrix = matrix,
         .sources =
             std::make_shared<std::vector<StoredWeight>>(count, StoredWeight{.matrix = matrix}),
         .never_quantized = !may_quantize});
    return static_cast<ParameterId>(graph_.parameters.size()) - 1;
  }

  ActivationId add_node(const node::Kind& kind, const std::vector<ActivationId>& inputs,
                        const std::vector<ParameterId>& parameters, int64_t width,
                        RowKind rows = RowKind::tokens) {
    return graph_.add_node({kind, inputs, parameters}, {graph_.units.back().module, rows, width});
  }

  int64_t hidden() const { return graph_.config.hidden; }

  std::vector<std::string> estimated() const {
    std::vector<std::string> left_out;
    for (const Module& module : outline_.unloaded) {
      uint64_t bytes = 0;
      for (const NamedTensor& tensor : module.tensors) bytes += tensor.stored->bytes;
      left_out.push_back(fmt::format("{} ({})", printable(module.name), format_size(bytes)));
    }
    std::vector<std::string> sentences = {
        "Weights count as they are stored; a loader that converts them needs more or less.",
        "Scratch, host overhead and speed are estimated from the shapes of the weights.",
        "Modules are named after their tensors; a loader may call them otherwise."};
    if (!left_out.empty()) {
      sentences.push_back(fmt::format("What transformers does not load is not placed: {}.",
                                      excerpt(join(left_out, ", "), 400)));
    }
    if (cached_layers_ > 0) {
      sentences.push_back(fmt::format(
          "The KV cache of {} layers is estimated from config.json{}.", cached_layers_,
          hf_config_.uses_mla()
              ? ", as one latent vector for each token; transformers itself may cache far more"
              : ""));
    }
    if (unsplit_moe_blocks_ > 0) {
      sentences.push_back(
          fmt::format("In {} of the blocks, experts are irregular, or config.json does not say how "
                      "many a token takes. Those stay with their block, and all count as used.",
                      unsplit_moe_blocks_));
    }
    return sentences;
  }

  std::vector<std::string> unknown() const {
    std::vector<std::string> sentences;
    if (unknown_caches_ > 0 || (cached_layers_ == 0 && !has_recurrence_ && decodes())) {
      sentences.emplace_back(
          "The KV cache cannot be told from config.json and the tensors' names, and counts as 0.");
    }
    if (has_recurrence_ && decodes()) {
      sentences.emplace_back("The state of recurrent layers is unknown, and counts as 0.");
    }
    if (hf_config_.is_encoder_decoder()) {
      sentences.emplace_back("The cache of attention to the encoder is unknown, and counts as 0.");
    }
    const auto is_tower = [](const Module& module) { return !tower_of(module.name).empty(); };
    if (std::ranges::any_of(outline_.after, is_tower)) {
      sentences.emplace_back(
          "What images or sound need beside the weights is unknown, and counts as 0.");
    }
    return sentences;
  }

  HfConfig hf_config_;
  const Checkpoint& checkpoint_;
  Outline outline_;
  Graph graph_{.is_generic = true};
  // These record what remained unknown or approximate about the blocks.
  int64_t cached_layers_ = 0;
  int64_t unknown_caches_ = 0;
  int64_t unsplit_moe_blocks_ = 0;
  bool has_recurrence_ = false;
};

}  // namespace

GenericGraph build_generic_graph(const JsonField& config, const Checkpoint& checkpoint) {
  return GenericGraphBuilder(config, checkpoint).build();
}

}  // namespace shardfit
