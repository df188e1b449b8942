// The model as a graph: parameters with named axes, activations, and nodes grouped into placement
// units. Planning, sharding, inference, calibration and training are all passes over this graph.

#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/overloaded.h"
#include "checkpoint/formats/stored_weight.h"
#include "model/families/model_config.h"
#include "quant/matrix.h"
#include "quant/op_params.h"
#include "shardfit/reporter.h"

namespace shardfit {

using ParameterId = int;
using ActivationId = int;

/// The meaning of a parameter's dimension. In a gated delta-net, the value heads count as query
/// heads, and the key heads count as KV heads.
enum class Axis {
  hidden,
  query_heads,
  kv_heads,
  head_dim,
  ffn,
  vocabulary,
  expert,
  position,
  lora_rank,
  other  ///< Any axis that is not worth sharding.
};

struct Dimension {
  Axis axis = Axis::hidden;
  int64_t size = 0;
};

/// How an activation is to be quantized, according to the checkpoint's config. The rule takes
/// effect only after `insert_fake_quant`.
struct FakeQuantRule {
  ActivationFormat format;
  std::vector<ParameterId> parameters;  ///< The parameters of `node::FakeQuant`.
};

/// The slice of a parameter that one rank holds. None of the ranges is empty.
struct ShardSlice {
  Matrix full;  ///< The in-memory layout of the unsharded parameter.
  Range rows;
  Range columns;
  Range experts;

  bool operator==(const ShardSlice&) const = default;
};

/// A weight, bias or buffer. Tied weights are a single parameter. In an MoE layer, one parameter
/// holds the same projection of all experts. `dimensions` and `matrix` then describe a single
/// expert.
struct Parameter {
  /// The name in transformers, such as "model.layers.0.mlp.up_proj.weight".
  std::string name;
  std::vector<Dimension> dimensions;  ///< The shape before sharding.
  Matrix matrix;                      ///< The layout in memory.
  /// The unsharded weight in the checkpoint. In an MoE layer, there is one entry for each expert,
  /// and all have the same format.
  std::shared_ptr<const std::vector<StoredWeight>> sources;
  std::optional<Scheme> scheme;  ///< The scheme that quantizes the weight on load.
  /// How to quantize the input of the matmul that uses this weight.
  std::optional<FakeQuantRule> input_quant;
  bool never_quantized = false;  ///< Quantization schemes skip this matrix.
  /// Other module names under which a tensor-parallel plan may list this parameter. A `*` stands
  /// for any expert.
  std::vector<std::string> aliases;
  std::optional<ShardSlice> shard_slice;
  /// True for a bias that the original model lacks, and that a quantization tool added.
  bool is_added_bias = false;
  bool is_buffer = false;      ///< A buffer is never trained.
  bool requires_grad = false;  ///< If true, `matrix` is F32 and the trainer fills it.
  /// If this is set, the weight is loaded from it and not from `sources`. It returns the bytes in
  /// the layout of `matrix`. `expert` is 0 outside an MoE.
  std::function<std::vector<std::byte>(int64_t expert)> override_bytes;

  ShardSlice local_slice() const {
    return shard_slice.value_or(
        ShardSlice{matrix, {0, matrix.rows}, {0, matrix.columns}, {0, std::ssize(*sources)}});
  }
  /// Returns the number of experts on this rank, or 1 for a parameter outside the experts.
  int64_t count() const { return shard_slice ? shard_slice->experts.size() : std::ssize(*sources); }
  const StoredWeight& source(int64_t expert = 0) const {
    return (*sources)[(shard_slice ? shard_slice->experts.begin : 0) + expert];
  }
  uint64_t bytes() const { return count() * matrix.bytes(); }
  int64_t elements() const { return count() * matrix.rows * matrix.columns; }
  bool is_lora() const {
    return std::ranges::count(dimensions, Axis::lora_rank, &Dimension::axis) > 0;
  }
  bool is_vector() const { return dimensions.size() == 1; }
  /// False for GPTQ act-order weights, because the columns of a quantization group are not
  /// adjacent.
  bool can_slice_columns() const { return !matrix.scaling.act_order; }
  /// Whether a device can read the weight straight from the checkpoint. Each of its arrays (codes,
  /// scales and so on) must be one contiguous range of the file.
  bool is_directly_readable() const {
    return !scheme && !override_bytes && source().is_directly_readable() &&
           (is_vector() || !shard_slice || shard_slice->full.columns == matrix.columns);
  }
};

/// A float tensor of `rows` by `width`. Exactly one node writes it. Only the planner lets two
/// activations share memory.
struct Activation {
  /// The module that produces the activation, such as "model.layers.0.mlp.up_proj".
  std::string name;
  RowKind rows = RowKind::tokens;
  int64_t width = 0;
};

/// What a layer keeps for each sequence: a paged KV cache, or a recurrent state of fixed size.
struct LayerState {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t window = 0;
  std::optional<FakeQuantRule> key_quant;
  std::optional<FakeQuantRule> value_quant;
  int64_t latent_dim = 0;  ///< The width of the MLA latent, or 0. See `KvLayout`.
  /// Whether several layers attend to the same keys and values. Each of those layers writes them to
  /// the cache, so a device that runs any of the layers has exactly one complete copy.
  bool is_shared = false;
  int64_t recurrent_floats = 0;

  int64_t value_dim() const { return latent_dim > 0 ? latent_dim : head_dim; }
};

/// The closed set of node kinds. Each comment lists the node's inputs and parameters in order.
namespace node {

/// Embedding lookup. No inputs. Parameter: the embedding matrix.
struct Embedding {
  bool by_position = false;
  float scale = 1;
  Range local_rows{0, INT32_MAX};  ///< The rows that this rank holds. Other ids give zeros.
};
/// RMSNorm or LayerNorm. If x is wider than the weight, each group of that many columns is
/// normalized separately. Input: x. Parameters: the weight and an optional bias.
struct Norm {
  NormParams params;
};
/// RMSNorm without a weight. Each group of `group_size` columns is normalized separately. Input: x.
struct WeightlessRmsNorm {
  int64_t group_size = 0;
  float epsilon = 0;
};
/// Matmul. Inputs: x, then the epilogue's input if any. Parameters: the weight and an optional
/// bias.
struct Linear {
  Epilogue epilogue = Epilogue::none;
};
/// Quantizes and dequantizes. Input: x. Parameters: the static scale and zero point, if any.
struct FakeQuant {
  ActivationQuant params;
};
/// Rotary position embedding. Input: x.
struct Rope {
  int rotary = 0;  ///< An index into `ModelConfig::rotaries`.
  int64_t head_dim = 0;
};
/// Inputs: queries, keys, and values (except in MLA). Parameter: optional attention sinks.
struct Attention {
  int state = 0;
  float scale = 0;
  float soft_cap = 0;
};
/// MLA weight absorption, which avoids expanding K and V. One node applies `kv_b_proj` per head to
/// the queries, and another applies it to the attention output. Input: x. Parameter: the weight.
/// The query node has an extra input before x: the latent that `kv_b_proj` reads in transformers.
/// Quantization and calibration need that latent.
struct PerHeadMatmul {
  PerHeadRows head_rows;
};
/// Depthwise causal convolution. Input: x. Parameter: one row of kernel weights for each column.
struct CausalConv1d {
  int state = 0;
};
/// The gated delta rule. Inputs: queries, keys, values, dt, beta. Parameters: `A_log`, `dt_bias`.
struct GatedDeltaNet {
  int state = 0;
  DeltaNetShape heads;
};
/// Takes a strided slice of the columns. Input: x.
struct Slice {
  StridedSlice slice;
};
/// Concatenates per head. Each head of the output has `widths[0]` columns from `a`, then
/// `widths[1]` columns from `b`. Inputs: a, b.
struct Concat {
  std::array<int64_t, 2> widths{};
};
/// Multiplies by a stored scalar. Input: x. Parameter: the scalar.
struct Scale {};
/// Computes sigmoid(gates) * x, with one gate per element or one per row. Inputs: gates, x.
struct SigmoidGate {};
/// DeepSeek's group-limited ranking of experts. Input: router scores. Parameter: the score bias.
struct GroupedTopK {
  ExpertGroups grouping;
};
/// Recomputes the routing weights. Inputs: the output of `Route`, then optionally the router
/// scores. Parameter: a scale for each expert, only if the scores are not an input.
struct RouterWeights {
  RouterWeightParams params;
};
/// Computes function(gate) * x, as in SwiGLU and GeGLU. Inputs: gate, x.
struct Gate {
  Epilogue function = Epilogue::silu_gate;
};
/// Elementwise function. Input: x.
struct Unary {
  UnaryOp function;
};
/// Exact (erf) GELU. Input: x.
struct ExactGelu {};
/// Top-k routing, which outputs each token's `RoutedExpert`s. Input: router scores.
struct Route {
  RouterParams routing;
};
/// The expert MLPs of an MoE layer. Inputs: x, the output of `Route`. Parameters: everything that
/// the projections use. A token's output row holds the results of its top-k experts, each as wide
/// as x.
struct MoeFfn {
  struct Projection {
    ParameterId weight = 0;
    std::optional<ParameterId> bias;
    /// If true, the weight's `input_quant` rule is applied to the input.
    bool quantizes_input = false;
  };

  /// Gate, up and down. If the rows of gate and up are interleaved, those two are one projection.
  std::vector<Projection> projections;
  GluParams gating;
};
/// Sums the experts' outputs, scaled by their routing weights. Inputs: the output of `MoeFfn`, the
/// output of `Route`.
struct MoeCombine {};
/// Inputs: a, b.
struct Add {};
/// Keeps only the rows of the tokens whose logits are wanted. Input: x.
struct GatherRows {};
/// Copies `columns` of x into a zeroed output, starting at `first_column`. Input: x, or none if
/// `columns` is empty.
struct Copy {
  Range columns;
  int64_t first_column = 0;
};
/// Sums over the ranks of a pipeline stage. Input: x.
struct AllReduce {};
/// Sends to another rank. Input: x. The output has width 0.
struct Send {
  int to = 0;
};
/// Receives from another rank. No inputs.
struct Receive {
  int from = 0;
};

using Kind = std::variant<Embedding, Norm, WeightlessRmsNorm, Linear, FakeQuant, Rope, Attention,
                          PerHeadMatmul, CausalConv1d, GatedDeltaNet, Slice, Concat, Scale,
                          SigmoidGate, GroupedTopK, RouterWeights, Gate, Unary, ExactGelu, Route,
                          MoeFfn, MoeCombine, Add, GatherRows, Copy, AllReduce, Send, Receive>;

}  // namespace node

struct Node {
  node::Kind kind;
  std::vector<ActivationId> inputs;
  std::vector<ParameterId> parameters;
  ActivationId output = 0;

  template <typename... Kinds>
  bool is() const {
    return holds_any<Kinds...>(kind);
  }
  /// Whether the node stands for an `nn.Linear`. Its first parameter and first input are then that
  /// module's weight and input.
  bool is_linear_module() const {
    return is<node::Linear>() || (is<node::PerHeadMatmul>() && inputs.size() == 2);
  }
  std::optional<int> state() const {
    return std::visit(
        [](const auto& alternative) -> std::optional<int> {
          if constexpr (requires { alternative.state; }) return alternative.state;
          return std::nullopt;
        },
        kind);
  }
};

/// The nodes that are placed together: an embedding, a block, the final norm or the LM head. An MoE
/// block is two units. The first holds everything before the experts, and the second holds the
/// experts and what follows them. The second unit's other weights are small, and stay on the device
/// that runs it.
struct PlacementUnit {
  std::string module;
  std::vector<Node> nodes;
  /// For an MoE block, the child modules that have weights, apart from the experts.
  std::vector<std::string> children;
  /// The unit comes before the first block and is not an embedding.
  bool precedes_blocks = false;
  /// The unit's experts are being trained, so they stay on the same device as their optimizer
  /// state.
  bool trains_experts = false;

  ActivationId output() const { return nodes.back().output; }
  bool is_embedding() const { return starts_with<node::Embedding>(); }
  bool is_experts() const { return starts_with<node::MoeFfn>(); }
  template <typename Kind>
  bool starts_with() const {
    return !nodes.empty() && nodes.front().is<Kind>();
  }
};

/// A part of a checkpoint that is not run, such as a vision encoder.
struct UnusedModule {
  std::string name;
  uint64_t bytes = 0;
  /// True if transformers does not load the module. A device map must then not name it.
  bool is_skipped = false;
};

/// A whole model, one rank's shard of it, or a subgraph. Tokens come from the forward call, and the
/// logits are the output of the LM head's unit.
struct Graph {
  ModelConfig config;
  std::vector<Parameter> parameters;
  std::vector<Activation> activations;
  std::vector<LayerState> states;
  /// The embedding, the blocks, the final norm and the LM head. A pipeline stage may lack the
  /// embedding, the final norm or the LM head. It then has a unit with an empty name in that
  /// position.
  std::vector<PlacementUnit> units;
  /// The activations that the caller of a forward call supplies, and those that it receives.
  std::vector<ActivationId> inputs;
  std::vector<ActivationId> outputs;
  std::vector<UnusedModule> unused_modules;
  /// The LoRA adapter's file. It is numbered like one more safetensors file, after those of the
  /// checkpoint.
  std::shared_ptr<const File> adapter;
  /// A generic graph has the right sizes, but cannot be run or sharded.
  bool is_generic = false;

  /// Adds the activation `output` to the graph, and appends `node` to `nodes` as its producer.
  ActivationId add_node(std::vector<Node>& nodes, Node node, Activation output) {
    node.output = static_cast<ActivationId>(activations.size());
    activations.push_back(std::move(output));
    return nodes.emplace_back(std::move(node)).output;
  }
  /// Appends `node` to the last unit.
  ActivationId add_node(Node node, Activation output) {
    return add_node(units.back().nodes, std::move(node), std::move(output));
  }
  int add_state(LayerState state) {
    states.push_back(std::move(state));
    return static_cast<int>(states.size()) - 1;
  }
  /// Adds the activation called `name` to `outputs`. Call this before `fuse`.
  void add_output(std::string_view name);

  static constexpr int kEmbedding = 0;
  int final_norm() const { return lm_head() - 1; }
  int lm_head() const { return static_cast<int>(units.size()) - 1; }
  bool is_embedding_or_head(int unit) const { return unit == kEmbedding || unit == lm_head(); }
  bool is_full_finetune() const { return !parameters.empty() && parameters.front().requires_grad; }
  bool tied() const {
    return units.front().is_embedding() &&
           std::ranges::count(units.back().nodes, units.front().nodes.front().parameters,
                              &Node::parameters) > 0;
  }
};

/// Builds the graph from a config and a checkpoint. A tensor that is missing, has the wrong shape
/// or is unused is an error.
Graph build_graph(const ModelConfig& config, const Checkpoint& checkpoint,
                  const Reporter& reporter);

/// Returns the name of the checkpoint's multi-token prediction (MTP) head, if it has one.
std::optional<std::string> find_mtp_head(const ModelConfig& config, const Checkpoint& checkpoint);
/// Builds the graph of the MTP head that `find_mtp_head` found. Its one input is the model's final
/// hidden state at the position before each token. Its logits predict the token after that one.
Graph build_mtp_graph(ModelConfig config, const Checkpoint& checkpoint);

/// Fuses each addition into the linear node before it, as an epilogue. With `fuses_gates`, it does
/// the same for gates. The graph's outputs are never fused away.
void fuse(Graph& graph, bool fuses_gates = true);

}  // namespace shardfit
