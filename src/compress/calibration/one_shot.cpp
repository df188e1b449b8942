#include "compress/calibration/one_shot.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "compress/calibration/layer_compressor.h"
#include "compress/calibration/mixed_precision.h"
#include "compress/calibration/pass.h"
#include "compress/calibration/replay.h"
#include "compress/compress.h"
#include "compress/output/report_json.h"
#include "hub/checksum.h"
#include "runtime/kernel_use.h"
#include "runtime/spill_file.h"

namespace shardfit {
namespace {

std::string digest_of(const Samples& samples) {
  hub::Digest digest(hub::Digest::Kind::sha256);
  for (const std::vector<TokenId>& sample : samples) digest.update(Json::array_of(sample).dump());
  return digest.hex();
}

}  // namespace

OneShot::OneShot(Request request, Transport* ranks)
    : request_(std::move(request)),
      ranks_(ranks),
      selection_(request_.method.select(request_.files)),
      sample_spec_(request_.method.options(), request_.original.model->config),
      plan_(make_plan()) {}

CalibrationPlan OneShot::make_plan() {
  const CompressOptions& options = request_.method.options();
  const Graph& model = *request_.original.model;
  const auto subgraphs = partition_blocks(model, selection_, request_.method.smoothing());
  if (options.fit) MixedPrecisionSearch(request_.files, request_.method, model);
  const int rank = ranks_ != nullptr ? ranks_->rank() : 0;
  const int count = ranks_ != nullptr ? ranks_->size() : 1;

  CalibrationWorkload workload{request_.original.model, selection_, subgraphs,
                               ceil_div(sample_spec_.count, count) * sample_spec_.length,
                               sample_spec_.length};
  tokens_ = sample_spec_.count * sample_spec_.length;
  if (!options.dataset.empty()) {
    if (rank == 0)
      data_ =
          read_calibration_data(options, model.config, request_.prompt_encoder, request_.reporter);
    if (ranks_ != nullptr) broadcast(data_.calibration, *ranks_);
    tokens_ = count_tokens(data_.calibration);
    workload.tokens = count_tokens(samples_of_rank(data_.calibration, rank, count));
    workload.context =
        std::max(max_sample_length(data_.calibration), max_sample_length(data_.held_out));
  }
  if (rank == 0 && options.dataset.empty()) workload.generated_samples = sample_spec_.count;
  workload.writer_thread_bytes =
      CompressedWriter(request_.files, selection_, options.max_shard_size).thread_bytes();
  workload.schemes_may_change = options.fit.has_value();
  return CalibrationPlan::make(workload, request_.resources, request_.reporter);
}

uint64_t OneShot::overhead_bytes() const {
  constexpr uint64_t kBlasBytes =
      6 * kMiB;  // The code of OpenBLAS, and memory that malloc retains.
  constexpr uint64_t kPerThread = 1 * kMiB;  // The part of its buffer that OpenBLAS touches.
  const CompressedWriter writer(request_.files, selection_,
                                request_.method.options().max_shard_size);
  const bool calls_blas =
      std::ranges::any_of(selection_.conversions, [](const TensorConversion& some) {
        return LayerCompressor::uses_hessian(some.layer_recipe);
      });
  return kBlasBytes + (calls_blas ? kPerThread * request_.resources.threads : 0) +
         writer.bookkeeping_bytes() +
         tensor_bookkeeping_bytes(*request_.original.model, plan_.subgraph_config) +
         4 * tokens_ * sizeof(TokenId);
}

Calibrator::Settings OneShot::settings(bool scales_channels) const {
  static const std::optional<Smoothing> kNone;
  return {*request_.original.model, scales_channels ? request_.method.smoothing() : kNone,
          plan_.spills_to_disk, scales_channels};
}

ResumeState::Identity OneShot::identity(std::span<const File> shards) const {
  Json compression = request_.method.identity();
  if (!plan_.subgraph_config.quantize_activations)
    compression = CalibrationState::with_float_activations(compression);
  return {
      {"model", "another model", request_.files.weights_fingerprint(shards)},
      {"compression", "another scheme, recipe or other such option", compression},
      {CalibrationState::kSamplesKey, "other calibration samples", digest_of(data_.calibration)},
      {"ranks", "another number of ranks", ranks_->size()}};
}

void OneShot::generate_text(const CalibrationContext& ctx) {
  const uint64_t seed = request_.method.options().seed;
  if (request_.method.options().dataset.empty()) {
    if (ctx.is_rank_zero()) {
      data_.calibration =
          generate_samples(request_.original, sample_spec_.count, sample_spec_.length,
                           plan_.generation_batch, seed, ctx, request_.reporter);
    }
    broadcast(data_.calibration, *ranks_);
  }
}

Json OneShot::fit(const CalibrationContext& ctx, std::span<const File> shards,
                  const OutputFolder* folder) const {
  std::optional<CompressedWriter> writer;
  const fs::path trial_folder = folder != nullptr ? folder->work_directory() / "trial" : fs::path();
  if (folder != nullptr) {
    erase_path(trial_folder);  // A killed run may have left this folder.
    make_folders(trial_folder);
    writer.emplace(request_.files, selection_, request_.method.options().max_shard_size)
        .open(trial_folder);
  }
  const auto [measured, rest] = MixedPrecisionSearch::split_samples(data_.calibration);
  CalibrationState state;
  CalibrationPass{settings(false),
                  selection_,
                  shards,
                  rest,
                  ctx,
                  request_.reporter,
                  writer ? &*writer : nullptr}
      .run(state);
  if (folder == nullptr) return nullptr;
  writer->finish(shards, request_.resources.threads, state.done, request_.reporter);
  Json choices = MixedPrecisionSearch(request_.files, request_.method, *request_.original.model)
                     .choose(request_.original, open_written_model(trial_folder), measured, ctx,
                             request_.reporter);
  fs::remove_all(trial_folder);
  return choices;
}

CompressReport OneShot::run(const RuntimeEnv& env) {
  const CompressOptions& options = request_.method.options();
  const Graph& model = *request_.original.model;
  const Reporter& reporter = request_.reporter;
  DeviceOpener opener(env, request_.resources.threads);
  const DeviceName device = plan_.unit_devices.front();
  ThreadPool& pool = *opener.pool_of(numa_node_of(device));
  const CalibrationContext ctx{*ranks_, pool,
                               opener,  env,
                               device,  plan_.batch_sizes,
                               &plan_,  plan_.subgraph_config.quantize_activations};
  FaultCollector findings;
  for (const DeviceName& name : std::set(plan_.unit_devices.begin(), plan_.unit_devices.end()))
    opener.test_kernels(name, kernel_use(model, plan_.subgraph_config), findings);
  findings.throw_if_any();
  blas::load();
  if (plan_.spills_to_disk) open_spill_file(plan_.activation_bytes);

  std::optional<OutputFolder> folder;
  const uint64_t state_bytes = 2 * tokens_ * max_block_output_width(model) * sizeof(float);
  if (ctx.is_rank_zero()) {
    folder.emplace(options.output, output_options_for(request_.files, options));
    const CompressedWriter sized(request_.files, selection_, options.max_shard_size);
    require_disk_space(folder->path(), sized.file_bytes() + state_bytes);
    open_spill_file(SampleSpec::kHeldOutTokens * model.config.vocabulary * sizeof(float));
  }
  const std::vector<File> shards = request_.original.open_shards();
  generate_text(ctx);
  CalibrationState state{identity(shards)};
  if (options.dataset.empty()) {
    state.generation =
        Json::Array{sample_spec_.count, sample_spec_.length, std::to_string(options.seed)};
  }
  check_matches_rank0(ResumeState::by_description(state.identity), *ranks_);
  const std::optional<CalibrationState> saved =
      folder && options.resume ? state.load(*folder) : std::nullopt;
  const std::optional<Json> finished =
      folder ? folder->begin(ResumeState::as_job(state.identity)) : std::nullopt;
  if (ranks_->all_reduce_scalar(finished ? 1 : 0) > 0)
    return finished ? report_from(*finished) : CompressReport();
  if (folder && options.resume) {
    reporter.warn(saved ? fmt::format("resuming after {} of {} blocks", saved->finished_blocks,
                                      model.config.layers.size())
                        : "--resume finds no saved state, so this run starts from the first block");
    state = saved.value_or(state);
  }
  if (options.fit) {
    const auto share_choices = [&] {
      state.fit_choices =
          Json::parse(ranks_->broadcast_text(state.fit_choices.dump()), "rank 0's message");
    };
    share_choices();
    if (state.fit_choices.is_null())
      state.fit_choices = fit(ctx, shards, folder ? &*folder : nullptr);
    share_choices();
    selection_ =
        request_.method.select(request_.files, MixedPrecisionSearch::schemes_in(state.fit_choices));
  }

  std::optional<CompressedWriter> writer;
  std::vector<std::string> warnings;
  if (folder) {
    writer.emplace(request_.files, selection_, options.max_shard_size)
        .open(folder->path(), state_bytes);
    warnings = report_warnings(request_.files, request_.method, selection_, reporter);
    add_side_files(request_.files, request_.method, *folder);
  }
  const CalibrationPass pass{settings(true),
                             selection_,
                             shards,
                             data_.calibration,
                             ctx,
                             reporter,
                             writer ? &*writer : nullptr,
                             folder ? &*folder : nullptr};
  if (state.samples_changed) {
    reporter.warn(
        options.dataset.empty()
            ? "the saved state is from a release or a CPU that generated other calibration text. "
              "The finished blocks are kept, and the others calibrate on the new text"
            : "the saved state is from an earlier release, which tokenized the data set "
              "differently. The finished blocks are kept, and the others calibrate on the "
              "corrected tokens");
    CompressedWriter so_far(request_.files, selection_, options.max_shard_size);
    so_far.open(folder.value().path());
    so_far.finish(shards, request_.resources.threads, state.done, reporter);
    replay_finished_blocks(pass, open_written_model(folder.value().path()), state);
  }
  pass.run(state);
  if (!folder) return {};

  CompressReport report = writer->finish(shards, request_.resources.threads, state.done, reporter);
  for (const TensorConversion& conversion : selection_.conversions) {
    if (conversion.role != TensorRole::lm_head || !conversion.scheme) continue;
    state.fallbacks.push_back(
        {conversion.module(), "the LM head is rounded to nearest, with no static scale"});
  }
  for (const Fallback& fallback : state.fallbacks) {
    reporter.warn(warnings.emplace_back(printable(fallback.name) + ": " + fallback.reason));
  }
  report.warnings = std::move(warnings);
  if (data_.held_out.empty()) {
    const int64_t length =
        std::clamp<int64_t>(plan_.subgraph_config.context, 2, SampleSpec::kGeneratedHeldOutLength);
    const int64_t count = SampleSpec::kGeneratedHeldOutCount;
    data_.held_out =
        generate_samples(request_.original, count, length, count, ~options.seed, ctx, reporter);
  }
  const KlEvaluator evaluator(request_.original, data_.held_out, ctx);
  report.calibration = {std::ssize(data_.calibration), tokens_, std::move(state.fallbacks),
                        evaluator.divergence(open_written_model(folder->path())),
                        evaluator.tokens()};
  folder->commit({report_fields(report)});
  return report;
}

}  // namespace shardfit
