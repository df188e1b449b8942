// Placement options, and the `Plan` that says where a model's weights go and how much memory each
// device needs.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardfit/error.h"
#include "shardfit/speculation.h"

namespace shardfit {

enum class Activations {
  /// The fastest mode that keeps quality: a 16-bit KV cache and quantized matmul inputs.
  automatic,
  float32,  ///< Activations and the KV cache stay in float32.
  /// Like `float32`, except that activations are quantized where the checkpoint's config says so.
  checkpoint,
};

enum class KvCache { f32, bits16, bits8 };

/// Controls how a model is placed. Each member corresponds to the command-line flag of the same
/// name.
struct PlacementOptions {
  std::vector<std::string> devices;
  std::map<std::string, uint64_t> max_memory;
  bool offload = true;
  std::string device_map = "auto";
  std::filesystem::path hardware;
  std::optional<int64_t> context;
  std::optional<int64_t> batch;
  Activations activations = Activations::automatic;
  std::optional<KvCache> kv_cache;
  std::optional<int> threads;
  std::string quantize;
  std::string quantize_head;
  std::optional<int64_t> group_size;
  std::optional<int> tp = 1;  ///< Tensor-parallel size. nullopt means `auto`.
  std::string tp_plan = "auto";
  int pp = 1;
  std::string adapter;  ///< A folder or a hub id.
  std::optional<int64_t> kv_tokens;
  Speculate speculate = Speculate::automatic;
  std::string draft_model;  ///< A folder or a hub id.
  std::optional<int64_t> draft_tokens;
};

/// Describes the work to plan for. Its context length and batch size apply if `PlacementOptions`
/// leaves them unset.
struct Workload {
  /// A value of `new_tokens` for which the time to load does not matter.
  static constexpr int64_t kEndless = 1'000'000;

  /// The context length that the input needs. If it is unset, the planner starts from the model's
  /// maximum length, capped at 4096. The planner lowers that value if doing so avoids offload or
  /// makes the model fit.
  std::optional<int64_t> context;
  /// The shortest context length that the planner may choose or suggest.
  int64_t least_context = 1;
  /// Number of concurrent sequences. The planner lowers it if doing so avoids offload.
  int64_t batch = 1;
  /// Whether the logits of most tokens are wanted, as in `logits` and `eval`.
  bool scoring = false;
  /// Host memory that the inputs take while the model runs.
  uint64_t input_bytes = 0;
  /// Whether the model will run in transformers, with `Plan::exported_device_map`. That needs more
  /// GPU memory than running in shardfit.
  bool for_transformers = false;
  /// About how many tokens will be generated in all. The planner weighs the time that speculative
  /// decoding saves on them against its time to load. With 0, `Speculate::automatic` means off.
  int64_t new_tokens = 256;
  /// Whether later prompts will extend earlier ones, as in a chat.
  bool has_conversations = false;
};

/// The memory budget and planned memory use of one device.
struct DevicePlan {
  std::string name;
  uint64_t budget_bytes = 0;
  std::string budget_source;
  uint64_t weights_bytes = 0;
  uint64_t kv_cache_bytes = 0;
  uint64_t scratch_bytes = 0;
  /// GPU memory outside the budget, used by the driver, its libraries and other programs. It is 0
  /// if the GPU was not present when the plan was made.
  uint64_t driver_reserve_bytes = 0;
  /// The part of `scratch_bytes` that caches offloaded MoE experts.
  uint64_t expert_cache_bytes = 0;
  /// In training, the part of `scratch_bytes` that holds gradients and optimizer state.
  uint64_t optimizer_bytes = 0;
  /// In training, the part of `scratch_bytes` that holds activations saved for the backward pass.
  uint64_t kept_activation_bytes = 0;

  uint64_t total_bytes() const { return weights_bytes + kv_cache_bytes + scratch_bytes; }
};

/// The device that stores a module's weights (possibly "disk"), and the devices that run its
/// prefill and decode.
struct ModulePlacement {
  std::string module;
  std::string stored;
  std::string prefill;
  std::string decode;

  bool operator==(const ModulePlacement&) const = default;
};

/// The half-open range [from, to).
struct IndexRange {
  int64_t from = 0;
  int64_t to = 0;

  bool operator==(const IndexRange&) const = default;
};

/// One rank of a tensor-parallel or pipeline-parallel plan. Rank i runs on `Plan::devices[i]`.
struct RankPlan {
  std::string host;  ///< Empty if the rank was planned as a thread, not a process.
  int threads = 1;
  double share = 1;  ///< The ranks' shards are sized in proportion to this number.
  IndexRange layers;
  // The parts of its first layer that this rank holds. They are derived from each rank's `share`.
  IndexRange query_heads;
  IndexRange kv_heads;
  IndexRange ffn;
  IndexRange experts;
  // These two override the `Plan` members of the same names.
  uint64_t piece_bytes = 0;
  uint64_t gpu_workspace_bytes = 0;
  std::vector<std::string> streamed;  ///< Modules whose shard this rank streams from disk.

  bool operator==(const RankPlan&) const = default;
};

/// Flags that would make the model fit in memory if they were added to the command.
struct Suggestion {
  std::vector<std::string> flags;
  std::string reason;
};

/// The placement of every module, and the memory use of every device. A loaded model allocates
/// exactly these amounts.
struct Plan {
  Plan() = default;  // Not an aggregate, so `Model(files, {.context = 8})` can only mean
                     // `PlacementOptions`.

  std::string model;
  std::optional<std::string> commit;
  std::string fingerprint;  ///< Hash of the config and of the tensors' names, dtypes and shapes.

  int64_t context = 0;
  int64_t batch = 1;
  Activations activations = Activations::automatic;
  KvCache kv_cache = KvCache::bits16;
  int threads = 1;
  int64_t chunk_tokens = 1;  ///< Maximum number of tokens in one forward pass.
  int64_t logit_rows = 1;    ///< Maximum number of rows of logits in memory at once.
  uint64_t piece_bytes = 0;  ///< Size of each read of a weight that is streamed from disk.

  std::vector<DevicePlan> devices;
  std::vector<ModulePlacement> placements;
  uint64_t offloaded_bytes = 0;
  uint64_t host_overhead_bytes = 0;
  uint64_t predicted_peak_rss_bytes = 0;
  double predicted_tokens_per_second = 0;

  /// If false, the plan shows the placement that comes closest to fitting.
  bool fits = true;
  uint64_t shortfall_bytes = 0;
  std::vector<Suggestion> suggestions;
  /// Messages that describe the choices which the planner made on its own.
  std::vector<std::string> notes;

  /// A forward pass with at least this many tokens runs on the `ModulePlacement::prefill` devices.
  int64_t least_prefill_tokens = 2;
  uint64_t gpu_workspace_bytes = 0;  ///< Size of the kernel workspace on each GPU.

  /// Load-time quantization, as in `PlacementOptions`.
  std::string quantize;
  std::string quantize_head;
  std::optional<int64_t> group_size;

  /// Modules that shardfit does not run, such as a vision encoder. The exported device map puts
  /// them on the CPU.
  std::vector<std::string> idle_modules;
  /// False if shardfit cannot run the architecture. The plan is then based on tensor names and
  /// shapes. `estimated` lists what the plan only estimates, and `unknown` lists what it leaves
  /// out.
  bool runnable = true;
  std::vector<std::string> estimated;
  std::vector<std::string> unknown;

  /// The ranks in order of pipeline stage. There are `pp` stages with `tp` ranks each. The list is
  /// empty if the plan uses neither tensor nor pipeline parallelism.
  std::vector<RankPlan> ranks;
  int tp = 1;
  int pp = 1;
  std::string tp_source;  ///< The origin of `tp_rules`: "file", "config", "builtin" or "detected".
  /// Pairs of a module and its tensor-parallel style.
  std::vector<std::pair<std::string, std::string>> tp_rules;

  bool offload = true;  ///< As in `PlacementOptions`. Replanning after a fault respects it.
  /// The host memory budget to fall back on if all GPUs fail. It is 0 if offload is off, or if
  /// `Plan::devices` already includes the CPU.
  uint64_t spare_host_bytes = 0;

  std::string adapter;  ///< As in `PlacementOptions`.
  bool trains = false;
  /// Whether training uses gradient checkpointing, which saves only each block's input.
  bool recomputes = false;

  /// The size of the KV pool that all sequences share. 0 means `batch` times `context`.
  int64_t kv_tokens = 0;
  /// Whether recurrent and sliding-window layers keep a snapshot from the end of each prompt.
  bool prompt_snapshots = false;
  // These three are as in `PlacementOptions`.
  Speculate speculate = Speculate::off;
  std::string draft_model;
  std::optional<int64_t> draft_tokens;
  int64_t max_draft_tokens = 0;  ///< The longest draft that the plan has memory for.
  Substitutes substitutes = Substitutes::none;
  std::optional<SpeculationPlan> speculation;  ///< Unset if generation does not speculate.

  std::string to_json() const;
  /// `where` is the name that error messages give to the JSON text.
  static Plan from_json(std::string_view json, std::string_view where = "the plan");
  static Plan read(const std::filesystem::path& path);
  /// Returns the `device_map` for transformers' `from_pretrained`, as JSON. If the map uses a GPU,
  /// make the plan with `Workload::for_transformers` set.
  std::string exported_device_map() const;
};

class DoesNotFitError : public Error {
 public:
  explicit DoesNotFitError(const Plan& plan);
  const Plan& plan() const { return *plan_; }

 private:
  std::shared_ptr<const Plan> plan_;  // Copying an exception must not throw.
};

}  // namespace shardfit
