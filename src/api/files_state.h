#pragma once

#include <map>
#include <memory>
#include <optional>

#include "engine/generation_settings.h"
#include "hub/source.h"
#include "model/adapters.h"
#include "model/passes.h"
#include "model/sketch.h"
#include "shardfit/model_files.h"
#include "text/codec.h"

namespace shardfit {

/// What has been read of a model's files so far.
class ModelFiles::State {
 public:
  State(std::string name, const std::string& revision, Reporter reporter);

  const std::string& name() const { return name_; }
  const Reporter& reporter() const { return reporter_; }
  /// For warnings of work that is done again for every plan.
  const Reporter& once() const { return once_; }
  const std::shared_ptr<hub::Source>& shared_source() const { return source_; }
  hub::Source& source() const { return *source_; }
  /// With the tokenizer and the template of the adapter, if it has its own.
  text::Codec& codec(const std::string& adapter = "");

  /// Needs only `config.json`, so an unsupported model is refused before anything large is read.
  const Spec& spec();
  const Checkpoint& checkpoint();
  std::string fingerprint();
  /// That, and samples of the weights, which it downloads.
  std::string weights_identity();
  /// Fused, with its weights as they are stored.
  std::shared_ptr<const Description> description();
  /// As it is planned and run; a sketch, if it cannot be run. `Settings` are `PlacementOptions` or
  /// a `Plan`.
  template <typename Settings>
  std::shared_ptr<const Description> description(const Settings& settings) {
    return adapted({settings.quantize, settings.quantize_head, settings.group_size},
                   settings.activations == Activations::checkpoint, settings.adapter);
  }
  /// A description of its own, for passes that must come before `fuse`.
  Description unfused();
  /// From a folder or a hub id. It is read afresh, as training may have replaced it.
  AdapterFiles open_adapter(const std::string& name);
  /// Refuses a plan for another model.
  void check_identity(const Plan& plan);
  /// Its end tokens are those of `codec(adapter)`. Once the adapter has been planned, they include
  /// those that it was trained on.
  GenerationSettings generation_defaults(const std::string& adapter);

  /// Downloads and opens the weights. `description` may be more exact afterwards.
  std::vector<File> fetch_weights();

  /// The host memory that the process takes apart from a plan's devices and bookkeeping.
  uint64_t program_bytes();
  /// Without a tokenizer.
  uint64_t bare_program_bytes() const;
  /// Adds the model's identity to a plan, a sketch's caveats, and the peak of reading its
  /// tokenizer.
  void complete(Plan& plan);

 private:
  std::shared_ptr<const Description> adapted(const LoadSchemes& schemes, bool rounds,
                                             const std::string& adapter);
  std::shared_ptr<const Description> sketched();
  JsonField config();
  JsonField generation_config();
  JsonField text_config();
  text::CodecSources codec_sources(std::shared_ptr<hub::Source> adapter);
  const text::TokenizerFootprint& tokenizer_memory();

  std::string name_;
  Reporter reporter_;
  Reporter once_;
  std::shared_ptr<hub::Source> source_;
  text::Codec codec_;
  std::map<std::string, std::unique_ptr<text::Codec>> adapter_codecs_;  // Null for `codec_`.
  uint64_t adapter_tokenizer_bytes_ = 0;
  std::map<std::string, std::vector<TokenId>> trained_end_tokens_;  // By adapter.
  std::optional<Json> config_;
  std::optional<Json> generation_config_;  // Null if the model has no such file.
  std::optional<Spec> spec_;
  std::optional<Checkpoint> checkpoint_;
  std::shared_ptr<const Description> description_;
  std::shared_ptr<const Sketch> sketch_;
  std::optional<GenerationSettings> generation_defaults_;
  std::optional<text::TokenizerFootprint> tokenizer_memory_;
};

}  // namespace shardfit
