#include "shardfit/model_files.h"

#include <algorithm>

#include "api/files_loader.h"
#include "base/error.h"
#include "base/limits.h"
#include "engine/scheduler.h"
#include "engine/scoring.h"
#include "health/compare.h"
#include "server/memory.h"

namespace shardfit {
namespace {

constexpr int64_t kDefaultBatch = 8;

// The planner, not this function, refuses a context beyond the model's learned positions.
int64_t usable_context(const ModelConfig& model_config, std::optional<int64_t> chosen) {
  return check_in_range("--context", chosen.value_or(model_config.context_limit), 1,
                        limits::kContext);
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is public.
ModelFiles::ModelFiles(std::string folder_or_hub_id, const std::string& revision, Reporter reporter)
    : state_(std::make_shared<State>(std::move(folder_or_hub_id), revision, reporter)) {}

ModelFiles::ModelFiles(std::shared_ptr<State> state) : state_(std::move(state)) {}

ModelFiles ModelFiles::with_adapter(std::string folder_or_hub_id) const {
  ModelFiles adapted = *this;
  adapted.adapter_ = std::move(folder_or_hub_id);
  return adapted;
}

std::optional<std::string> ModelFiles::commit() const {
  return state_->source().commit();
}

fs::path ModelFiles::download() const {
  state_->graph();  // Throws if the model cannot be run.
  state_->source().files().fetch("generation_config.json", limits::kConfigBytes);
  for (const std::string& file : text::PromptEncoder::file_names()) {
    state_->source().files().fetch(file, limits::kTokenizerBytes);
  }
  // The weights come last, so that an interrupted download never looks like a complete model.
  state_->fetch_weights();
  return state_->source().folder();
}

std::vector<int32_t> ModelFiles::encode(const Input& input) const {
  return state_->encoder(adapter_).encode(*input.row_);
}

Input ModelFiles::tokenized(const Input& input) const {
  std::vector<TokenId> ids = encode(input);
  ids.shrink_to_fit();
  return Input({std::move(ids), input.row_->where});
}

std::string ModelFiles::decode(std::span<const int32_t> ids) const {
  return state_->encoder(adapter_).tokenizer().decode(ids, text::SpecialTokens::with);
}

Workload ModelFiles::prepare_generation(std::span<Input> inputs, const GenerationOptions& options,
                                        std::optional<int64_t> context) const {
  const ModelConfig& model_config = state_->model_config();
  const int64_t limit = usable_context(model_config, context);
  const GenerationSettings settings = resolve(options, state_->generation_defaults(adapter_));
  const int64_t answer = std::min(settings.max_new_tokens, limit);
  if (settings.sampling.temperature == 0 && !options.temperature &&
      (options.top_k || options.top_p || options.min_p)) {
    state_->reporter().warn("--top-k, --top-p and --min-p act only with a --temperature above 0");
  }
  if (text::PromptEncoder& encoder = state_->encoder(adapter_); encoder.has_tokenizer()) {
    encoder.tokenizer();  // Load it before the weights, so the peaks do not add up.
  } else {
    state_->reporter().warn(
        "the model has no tokenizer.json, so answers have ids (--json) but no text");
  }

  Workload workload{.batch = std::clamp<int64_t>(std::ssize(inputs), 1, kDefaultBatch)};
  int64_t longest = 0;
  for (Input& input : inputs) {
    constexpr uint64_t kRowOverhead = 256;
    input = tokenized(input);
    const auto& ids = std::get<text::Row::Ids>(input.row_->content);
    check_prompt(ids, model_config.vocabulary, limit, input.row_->where);
    longest = std::max(longest, std::ssize(ids));
    workload.input_bytes +=
        ids.capacity() * sizeof(TokenId) + input.row_->where.size() + kRowOverhead;
  }
  workload.least_context = longest + 1;
  workload.new_tokens = answer * std::max<int64_t>(std::ssize(inputs), 1);
  if (!inputs.empty()) workload.context = std::clamp(longest + answer, longest + 1, limit);
  return workload;
}

Workload ModelFiles::prepare_scoring(std::span<const int32_t> tokens,
                                     std::optional<int64_t> context) const {
  const ModelConfig& model_config = state_->model_config();
  check_scoring_input(tokens, model_config.vocabulary, usable_context(model_config, context),
                      "--tokens");
  return {.context = tokens.size(),
          .least_context = std::ssize(tokens),
          .scoring = true,
          .new_tokens = 0};
}

Workload ModelFiles::prepare_serving(const ServeOptions& options, std::optional<int64_t> context,
                                     std::optional<int64_t> batch) const {
  prepare_generation({}, {});
  state_->encoder(adapter_).has_template();
  const server::MemoryLimits memory(
      options.max_body_size,
      context ? usable_context(state_->model_config(), context) : kDefaultContext);
  return {.batch = kDefaultBatch,
          .scoring = true,
          .input_bytes = memory.peak_bytes(
              check_in_range("--batch", batch.value_or(kDefaultBatch), 1, limits::kBatch)),
          .new_tokens = Workload::kEndless,
          .has_conversations = true};
}

Workload ModelFiles::prepare_verification(const PlacementOptions& options) const {
  constexpr int kDefaultRanks = 8;
  const int ranks = std::clamp(options.tp.value_or(kDefaultRanks), 1, limits::kRanks);
  return {.input_bytes = comparison_bytes(*state_->graph(), ranks), .new_tokens = 0};
}

Verification ModelFiles::verify(const Plan& plan) const {
  FilesLoader loader(*this);
  ExecutionPlan checked = loader.validate_plan(plan);
  const RuntimeEnv env = loader.runtime_env_for(checked.report, true);
  loader.fetch(checked);
  return compare_with_cpu(loader, checked.report, env);
}

}  // namespace shardfit
