#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardfit/compress.h"
#include "shardfit/diagnosis.h"
#include "shardfit/finetune.h"
#include "shardfit/generation.h"
#include "shardfit/input.h"
#include "shardfit/inspect.h"
#include "shardfit/plan.h"
#include "shardfit/reporter.h"
#include "shardfit/server.h"

namespace shardfit {

/// A model that is not loaded: a folder, or one commit of a hub repository. Each file is read, or
/// downloaded, when it is first needed. Copies share that work; use them from one thread at a time.
class ModelFiles {
 public:
  explicit ModelFiles(std::string folder_or_hub_id, const std::string& revision = "",
                      Reporter reporter = {});

  /// The same model, with the tokenizer and the chat template of an adapter that has its own. Use
  /// it to encode text for a `Model` with that adapter. An empty name gives the model's own.
  ModelFiles with_adapter(std::string folder_or_hub_id) const;

  /// The commit that the revision resolved to. A folder has none.
  std::optional<std::string> commit() const;
  /// Downloads all that running the model needs, and returns the folder that holds it.
  std::filesystem::path download() const;

  /// The ids that generation would be fed. This and `decode` work for any family.
  std::vector<int32_t> encode(const Input& input) const;
  /// The input as those ids, which take less memory.
  Input tokenized(const Input& input) const;
  /// With special tokens.
  std::string decode(std::span<const int32_t> ids) const;

  /// Checks the inputs and says what generating from them needs. They become token ids on the way,
  /// so that the work is not done twice. `context` is the one that the user chose, if any.
  Workload prepare_generation(std::span<Input> inputs, const GenerationOptions& options,
                              std::optional<int64_t> context = std::nullopt) const;
  /// The same for the logits of `tokens`.
  Workload prepare_scoring(std::span<const int32_t> tokens,
                           std::optional<int64_t> context = std::nullopt) const;

  /// For inputs that are not yet known, as a server has them. It reads the tokenizer and the
  /// template, and counts the memory of requests and answers. `context` and `batch` are those that
  /// the user chose, if any.
  Workload prepare_serving(const ServeOptions& options = {},
                           std::optional<int64_t> context = std::nullopt,
                           std::optional<int64_t> batch = std::nullopt) const;

  /// The same for `verify`.
  Workload prepare_verification(const PlacementOptions& options = {}) const;

  /// Plans from the files' headers alone. When nothing fits, the plan says so and why.
  Plan plan(const PlacementOptions& options = {}, const Workload& workload = {}) const;
  /// A saved plan with its bytes counted afresh, since it may be edited or come from another
  /// release. One for another model is an InputError.
  Plan check(const Plan& plan, const Workload& workload = {}) const;

  /// Runs a few tokens as the plan places the model, and compares each block with a run on the CPU
  /// alone. It tests the devices and links too. What it finds is in the result, and not thrown.
  Verification verify(const Plan& plan) const;

  /// Counts what is stored, reading every weight. This and `compress` work for any family.
  Inspection inspect(std::optional<int> threads = std::nullopt) const;
  /// Writes a quantized or pruned copy, a block at a time, within the budgets of `placement`.
  /// Calibration needs a family that can be run. In a `Job`, every rank calls this.
  CompressReport compress(const CompressOptions& options,
                          const PlacementOptions& placement = {}) const;
  /// The memory that `compress` would take.
  Plan plan_compress(const CompressOptions& options, const PlacementOptions& placement = {}) const;

  /// Trains an adapter or the whole model, and writes it. In a `Job`, every rank calls this.
  FinetuneReport finetune(const FinetuneOptions& options, const PlacementOptions& placement = {},
                          const FinetuneListener& listener = {}) const;
  /// With the plan's budgets, and each module stored where that has it. Any plan without ranks will
  /// do.
  FinetuneReport finetune(const FinetuneOptions& options, const Plan& plan,
                          const FinetuneListener& listener = {}) const;
  /// Without a data set, it is for rows of `max_seq_length`.
  Plan plan_finetune(const FinetuneOptions& options, const PlacementOptions& placement = {}) const;
  /// Writes a copy with an adapter added to its weights.
  void merge(const MergeOptions& options, std::optional<int> threads = std::nullopt) const;

  class State;

 private:
  friend class Dataset;
  friend class FilesSource;
  friend class Job;
  std::shared_ptr<State> state_;
  std::string adapter_;
};

/// Plans two models to be loaded together, within one set of budgets. If they do not fit, the first
/// plan says so for both. The second is a baseline, so only the first is quantized on load or
/// adapted.
std::pair<Plan, Plan> plan_together(const ModelFiles& first, const ModelFiles& second,
                                    const PlacementOptions& options, const Workload& workload);

}  // namespace shardfit
