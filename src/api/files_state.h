// The implementation of the public `ModelFiles`.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "checkpoint/config_fields.h"
#include "checkpoint/model_source.h"
#include "engine/generation_settings.h"
#include "model/generic/generic_graph.h"
#include "model/passes/lora.h"
#include "model/passes/quantize.h"
#include "plan/planner.h"
#include "shardfit/model_files.h"
#include "text/prompt_encoder.h"

namespace shardfit {

/// Reads a model's config, tensor headers and tokenizer on demand, and caches them.
class ModelFiles::State {
 public:
  /// An MTP head shares the source of its model.
  enum class Role { model, draft_model, mtp_head };

  State(std::shared_ptr<const ModelSource> source, Reporter reporter, Role role);
  State(std::string name, const std::string& revision, const Reporter& reporter,
        Role role = Role::model);

  /// A drafter runs in rank 0's process alone.
  bool is_drafter() const { return role_ != Role::model; }
  const std::string& name() const { return source_->name(); }
  const Reporter& reporter() const { return reporter_; }
  /// Returns a reporter that shows each warning only once, even if the model is planned many times.
  const Reporter& once_reporter() const { return once_reporter_; }
  const ModelSource& source() const { return *source_; }
  /// The encoder uses the adapter's tokenizer and chat template if the adapter has them.
  text::PromptEncoder& encoder(const std::string& adapter = "");

  /// Needs only `config.json`, so an unsupported model is refused before anything large is read.
  const ModelConfig& model_config();
  const Checkpoint& checkpoint();
  std::string fingerprint();
  /// Returns `fingerprint` plus a hash of some sampled bytes of the weights. Downloads the weights.
  std::string weights_fingerprint();
  /// Returns the fused graph, with the weights as the checkpoint stores them.
  std::shared_ptr<const Graph> graph();
  /// Returns the graph as it is planned and run, with quantization and the adapter applied. A model
  /// that cannot be run gets a generic graph. `Settings` is `PlacementOptions` or `Plan`.
  template <typename Settings>
  std::shared_ptr<const Graph> graph(const Settings& settings) {
    return transformed_graph({settings.quantize, settings.quantize_head, settings.group_size},
                             settings.activations == Activations::checkpoint, settings.adapter);
  }
  /// Builds a new graph, for passes that must come before `fuse`.
  Graph unfused_graph();
  /// Opens an adapter from a folder or a hub id. The adapter is not cached, because training may
  /// replace its files.
  AdapterFiles open_adapter(const std::string& name);
  /// Warns if the adapter was trained with load-time quantization, but this model is unquantized.
  void warn_about_adapter_base(const AdapterFiles& adapter, const LoadSchemes& schemes);
  /// Throws if the plan was made for another model.
  void check_identity(const Plan& plan);
  /// Returns the model's generation settings, with the stop tokens of `encoder(adapter)`.
  GenerationSettings generation_defaults(const std::string& adapter);

  /// Downloads and opens the weights. `graph()` may return a different graph afterward, because the
  /// headers alone cannot always show whether the LM head is tied.
  std::vector<File> fetch_weights();

  /// Returns the host memory that the process itself uses, including its libraries and tokenizers.
  uint64_t program_bytes();
  /// Returns `program_bytes` without the tokenizers.
  uint64_t bare_program_bytes() const;

  PlanRequest plan_request(const PlacementOptions& options, const Workload& workload);
  // These two implement `ModelFiles::plan` and `ModelFiles::check`.
  ExecutionPlan plan(const PlacementOptions& options, const Workload& workload);
  ExecutionPlan check(const Plan& saved, const Workload& workload);
  /// Fills in the plan's model name, commit and fingerprint. For a model that cannot be run, it
  /// also fills in `estimated` and `unknown`. It raises the peak memory if loading the tokenizer
  /// needs more.
  void finalize_plan(Plan& plan);
  /// Opens a draft model, or this model's MTP head if `draft_model` is empty. Throws if the draft
  /// model has another tokenizer, or if there is no such head.
  const ModelFiles& drafter_files(const std::string& draft_model);

 private:
  /// With `suggests`, a plan that does not fit comes with suggestions.
  ExecutionPlan plan_with_drafter(PlanRequest request, const Machine& machine, bool suggests);
  /// Returns `plain`, unless the model has an MTP head that makes it clearly faster.
  ExecutionPlan with_mtp_if_faster(PlanRequest request, const Machine& machine,
                                   ExecutionPlan plain);
  std::shared_ptr<const Graph> transformed_graph(const LoadSchemes& schemes, bool fake_quantizes,
                                                 const std::string& adapter);
  JsonField eos_config() const { return section_with(source_->config(), "eos_token_id"); }
  text::PromptEncoderSources encoder_sources(std::shared_ptr<hub::Source> adapter);
  const text::TokenizerFootprint& tokenizer_memory();

  Reporter reporter_;
  Reporter once_reporter_;
  std::shared_ptr<const ModelSource> source_;
  Role role_;
  text::PromptEncoder encoder_;
  // Keyed by adapter name. An entry is null if the adapter uses `encoder_`.
  std::map<std::string, std::unique_ptr<text::PromptEncoder>> adapter_encoders_;
  uint64_t adapter_tokenizer_bytes_ = 0;
  std::optional<ModelConfig> model_config_;
  std::shared_ptr<const Graph> graph_;
  std::shared_ptr<const GenericGraph> generic_graph_;
  std::optional<GenerationSettings> generation_defaults_;
  std::optional<text::TokenizerFootprint> tokenizer_memory_;
  std::map<std::string, ModelFiles> drafter_files_;
};

}  // namespace shardfit
