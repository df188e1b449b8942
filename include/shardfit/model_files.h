// A model's files, and the operations that need no loaded `Model`: tokenizing, planning,
// compressing, fine-tuning and merging.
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

/// A model that is not loaded: a local folder, or one commit of a Hugging Face Hub repository. Each
/// file is downloaded and read on first use. Copies of a ModelFiles share what has been read, so
/// only one thread at a time may use any of them.
class ModelFiles {
 public:
  explicit ModelFiles(std::string folder_or_hub_id, const std::string& revision = "",
                      Reporter reporter = {});

  /// Returns a copy that uses a LoRA adapter's tokenizer and chat template, if the adapter has
  /// them. Use the result to encode text for a `Model` with that adapter. An empty name selects the
  /// model's own tokenizer and template.
  ModelFiles with_adapter(std::string folder_or_hub_id) const;

  /// Returns the commit that the revision resolved to, or nullopt for a local folder.
  std::optional<std::string> commit() const;
  /// Downloads every file needed to run the model, and returns their folder.
  std::filesystem::path download() const;

  /// Returns the token ids that generation would receive. `encode` and `decode` work for any
  /// architecture.
  std::vector<int32_t> encode(const Input& input) const;
  /// Returns the input converted to token ids, which take less memory.
  Input tokenized(const Input& input) const;
  /// Decodes token ids, including special tokens.
  std::string decode(std::span<const int32_t> ids) const;

  /// Validates the inputs, and returns the workload for generating from them. The inputs are
  /// replaced by their token ids, so that they are tokenized only once. `context` is the context
  /// length that the user chose, if any.
  Workload prepare_generation(std::span<Input> inputs, const GenerationOptions& options,
                              std::optional<int64_t> context = std::nullopt) const;
  /// Validates `tokens`, and returns the workload for computing their logits.
  Workload prepare_scoring(std::span<const int32_t> tokens,
                           std::optional<int64_t> context = std::nullopt) const;

  /// Returns the workload for a server, whose inputs are not known in advance. Loads the tokenizer
  /// and the chat template, and counts the memory for requests and responses. `context` and `batch`
  /// are the user's choices, if any.
  Workload prepare_serving(const ServeOptions& options = {},
                           std::optional<int64_t> context = std::nullopt,
                           std::optional<int64_t> batch = std::nullopt) const;

  /// Returns the workload for `verify`.
  Workload prepare_verification(const PlacementOptions& options = {}) const;

  /// Plans from the safetensors headers, without reading weights. If no placement fits, the result
  /// has `fits == false` and gives the shortfall.
  Plan plan(const PlacementOptions& options = {}, const Workload& workload = {}) const;
  /// Returns a saved plan with its memory use recomputed. The saved numbers may be stale if a user
  /// edited the plan or another release wrote it. Throws InputError if the plan is for another
  /// model.
  Plan check(const Plan& plan, const Workload& workload = {}) const;

  /// Runs a few tokens with the plan's placement, and compares each block's output with a CPU-only
  /// run. Also tests the devices and links. Problems are returned in the result, not thrown.
  Verification verify(const Plan& plan) const;

  /// Counts parameters, zeros and bytes by reading every weight. `inspect` and `compress` work for
  /// any architecture.
  Inspection inspect(std::optional<int> threads = std::nullopt) const;
  /// Writes a quantized or pruned copy, one block at a time, within the memory budgets of
  /// `placement`. Calibration needs an architecture that shardfit can run. In a `Job`, every rank
  /// calls this.
  CompressReport compress(const CompressOptions& options,
                          const PlacementOptions& placement = {}) const;
  /// Returns a plan of the memory that `compress` would use.
  Plan plan_compress(const CompressOptions& options, const PlacementOptions& placement = {}) const;

  /// Trains a LoRA adapter or the whole model, and writes the result. In a `Job`, every rank calls
  /// this.
  FinetuneReport finetune(const FinetuneOptions& options, const PlacementOptions& placement = {},
                          const FinetuneListener& listener = {}) const;
  /// Trains within the plan's memory budgets, and stores each module where the plan does. Accepts
  /// any plan without tensor or pipeline parallelism.
  FinetuneReport finetune(const FinetuneOptions& options, const Plan& plan,
                          const FinetuneListener& listener = {}) const;
  /// Returns a plan for `finetune`. Without a data set, the plan assumes rows of `max_seq_length`
  /// tokens.
  Plan plan_finetune(const FinetuneOptions& options, const PlacementOptions& placement = {}) const;
  /// Writes a copy of the model with a LoRA adapter merged into its weights.
  void merge(const MergeOptions& options, std::optional<int> threads = std::nullopt) const;

  class State;

 private:
  friend class Dataset;
  friend class FilesLoader;
  friend class Job;
  explicit ModelFiles(std::shared_ptr<State> state);

  std::shared_ptr<State> state_;
  std::string adapter_;
};

/// Plans two models that are loaded together and share the memory budgets. If they do not fit
/// together, the first plan reports the combined shortfall. The second model is a baseline, so
/// load-time quantization and the adapter apply only to the first.
std::pair<Plan, Plan> plan_together(const ModelFiles& first, const ModelFiles& second,
                                    const PlacementOptions& options, const Workload& workload);

}  // namespace shardfit
