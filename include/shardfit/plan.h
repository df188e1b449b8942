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

namespace shardfit {

enum class Activations {
  automatic,   ///< The fastest that keeps quality: a 16-bit cache, and rounded inputs.
  float32,     ///< Activations and cache stay 32-bit.
  checkpoint,  ///< As `float32`, but rounded where the checkpoint's own config says.
};

enum class KvCache { f32, bits16, bits8 };

/// Where a model may go. Each member is the command-line flag of the same name.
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
  std::optional<int> tp = 1;  ///< Nothing stands for `auto`.
  std::string tp_plan = "auto";
  int pp = 1;
  std::string adapter;  ///< A folder or a hub id.
};

/// What a plan is for. It supplies the context and batch that the options leave open.
struct Workload {
  /// The context that the input needs. Without one, the model's limit up to 4096 is taken, and
  /// lowered if that avoids offload or makes the model fit.
  std::optional<int64_t> context;
  /// No shorter context is chosen or suggested.
  int64_t least_context = 1;
  /// Sequences at once, lowered if that avoids offload.
  int64_t batch = 1;
  /// Whether the logits of most tokens are wanted, as in `logits` and `eval`.
  bool scoring = false;
  /// Host memory that the inputs take while the model runs.
  uint64_t input_bytes = 0;
  /// Whether transformers is to run the plan's map, which needs more of a GPU than shardfit does.
  bool for_transformers = false;
};

struct DevicePlan {
  std::string name;
  uint64_t budget_bytes = 0;
  std::string budget_source;
  uint64_t weights_bytes = 0;
  uint64_t kv_cache_bytes = 0;
  uint64_t scratch_bytes = 0;
  /// What a GPU holds outside the budget: the driver, its libraries and other programs. It is 0 for
  /// one that was not there to measure.
  uint64_t driver_reserve_bytes = 0;
  /// The part of its scratch that keeps experts which are stored elsewhere.
  uint64_t expert_cache_bytes = 0;
  /// In training, the parts of its scratch that hold gradients and the optimizer's state, and the
  /// activations that are kept for the backward pass.
  uint64_t optimizer_bytes = 0;
  uint64_t kept_activation_bytes = 0;

  uint64_t total_bytes() const { return weights_bytes + kv_cache_bytes + scratch_bytes; }
};

/// The device that stores a module's weights, which may be "disk", and those that run it.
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

/// One of several ranks. Its device is the plan's of the same number.
struct RankPlan {
  std::string host;  ///< Empty if it was planned as a thread.
  int threads = 1;
  double share = 1;  ///< How much it takes of what can be cut, in proportion to the others.
  IndexRange layers;
  // What it holds of its first layer, which follows from the shares.
  IndexRange query_heads;
  IndexRange kv_heads;
  IndexRange ffn;
  IndexRange experts;
  // In place of the plan's own.
  uint64_t piece_bytes = 0;
  uint64_t gpu_workspace_bytes = 0;
  std::vector<std::string> streamed;  ///< The modules of which its part stays on disk.

  bool operator==(const RankPlan&) const = default;
};

/// Flags that make the same command fit.
struct Suggestion {
  std::vector<std::string> flags;
  std::string reason;
};

/// Where everything goes and what it takes. A loaded model allocates exactly this.
struct Plan {
  Plan() = default;  // Not an aggregate, so that braces passed to `Model` always mean options.

  std::string model;
  std::optional<std::string> commit;
  std::string fingerprint;  ///< Of the config, and the tensors' names, types and shapes.

  int64_t context = 0;
  int64_t batch = 1;
  Activations activations = Activations::automatic;
  KvCache kv_cache = KvCache::bits16;
  int threads = 1;
  int64_t chunk_tokens = 1;  ///< The most tokens in one forward call.
  int64_t logit_rows = 1;    ///< The most rows of logits held at once.
  uint64_t piece_bytes = 0;  ///< How much of a streamed weight is read at once.

  std::vector<DevicePlan> devices;
  std::vector<ModulePlacement> placements;
  uint64_t offloaded_bytes = 0;
  uint64_t host_overhead_bytes = 0;
  uint64_t predicted_peak_rss_bytes = 0;
  double predicted_tokens_per_second = 0;

  /// A plan that does not fit shows the placement that comes nearest.
  bool fits = true;
  uint64_t shortfall_bytes = 0;
  std::vector<Suggestion> suggestions;
  /// The choices that the planner made unasked, in words.
  std::vector<std::string> notes;

  /// Calls of this many tokens or more run on each module's `prefill` device.
  int64_t least_prefill_tokens = 2;
  uint64_t gpu_workspace_bytes = 0;  ///< Each GPU's scratch for kernels.

  /// What is quantized while it is loaded, as in `PlacementOptions`.
  std::string quantize;
  std::string quantize_head;
  std::optional<int64_t> group_size;

  /// Modules that are not run, such as a vision tower. The exported map puts them on the CPU.
  std::vector<std::string> idle_modules;
  /// A family that cannot be run is planned from its tensors' names and shapes. Then these say, in
  /// words, what is only estimated and what is left out.
  bool runnable = true;
  std::vector<std::string> estimated;
  std::vector<std::string> unknown;

  /// `pp` pipeline stages of `tp` ranks each, numbered stage by stage. A layer split has none.
  std::vector<RankPlan> ranks;
  int tp = 1;
  int pp = 1;
  std::string tp_source;  ///< "file", "config", "builtin" or "detected".
  std::vector<std::pair<std::string, std::string>> tp_rules;  ///< Modules and their styles.

  bool offload = true;  ///< As in `PlacementOptions`. A new plan after a fault keeps to it.
  /// The budget of a host that the options allow and `devices` leaves out, for when no GPU is left.
  uint64_t spare_host_bytes = 0;

  std::string adapter;  ///< As in `PlacementOptions`.
  bool trains = false;
  bool recomputes = false;  ///< Training keeps only the input of each block.

  std::string to_json() const;
  /// `where` names the text in errors.
  static Plan from_json(std::string_view json, std::string_view where = "the plan");
  static Plan read(const std::filesystem::path& path);
  /// The `device_map` to pass to transformers' `from_pretrained`, as JSON. Where a GPU is used,
  /// plan with `Workload::for_transformers`.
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
