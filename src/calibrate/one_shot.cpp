#include "calibrate/one_shot.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "calibrate/fit.h"
#include "calibrate/pass.h"
#include "calibrate/replay.h"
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

OneShot::OneShot(Order order, Transport* ranks)
    : order_(std::move(order)),
      ranks_(ranks),
      selection_(order_.method.select(order_.files)),
      wanted_(order_.method.options(), order_.original.model->config) {
  const CompressOptions& options = order_.method.options();
  const Graph& model = *order_.original.model;
  const auto legs = schedule_legs(model, selection_, order_.method.smoothing());
  if (options.fit) Fitter(order_.files, order_.method, model);
  const int rank = ranks != nullptr ? ranks->rank() : 0;
  const int count = ranks != nullptr ? ranks->size() : 1;

  Load load{model, legs, ceil_div(wanted_.count, count) * wanted_.length, wanted_.length};
  tokens_ = wanted_.count * wanted_.length;
  if (!options.dataset.empty()) {
    if (rank == 0) text_ = read_text(options, model.config, order_.codec, order_.reporter);
    if (ranks != nullptr) broadcast(text_.calibration, *ranks);
    tokens_ = count_tokens(text_.calibration);
    load.tokens = count_tokens(share_of(text_.calibration, rank, count));
    load.context = std::max(longest_of(text_.calibration), longest_of(text_.held_out));
  }
  if (rank == 0 && options.dataset.empty()) load.written_samples = wanted_.count;
  load.writer_thread_bytes =
      ModelWriter(order_.files, selection_, options.max_shard_size).thread_bytes();
  load.has_gptq = std::ranges::any_of(selection_.conversions, &LayerRecipe::gptq,
                                      &TensorConversion::layer_recipe);
  context_ = load.context;
  needs_ = needs_of(load, order_.place);
}

uint64_t OneShot::overhead_bytes() const {
  constexpr uint64_t kBlasBytes = 10 * kMiB;
  constexpr uint64_t kPerThread = 1 * kMiB;
  constexpr uint64_t kPerTensor = 8 * kKiB;  // Metadata in the source, selection and output.
  return kBlasBytes + kPerThread * order_.place.threads +
         kPerTensor * order_.files.checkpoint().tensors().size() + 4 * tokens_ * sizeof(TokenId);
}

Calibrator::Settings OneShot::settings(bool stretches) const {
  static const std::optional<Smoothing> kNone;
  return {*order_.original.model, stretches ? order_.method.smoothing() : kNone,
          leg_sizing(context_, needs_.strides, order_.place.threads), needs_.spills, stretches};
}

Json::Object OneShot::identity(std::span<const File> shards) const {
  const Checkpoint& checkpoint = order_.files.checkpoint();
  return {{"another model",
           checkpoint.fingerprint(*order_.files.config().json().get_if<Json::Object>()) +
               checkpoint.sample_digest(shards)},
          {"another scheme, recipe or other such option", order_.method.identity()},
          {PassState::kSamplesKey, digest_of(text_.calibration)},
          {"another number of ranks", ranks_->size()}};
}

void OneShot::write_text(const Crew& crew) {
  const uint64_t seed = order_.method.options().seed;
  if (order_.method.options().dataset.empty()) {
    if (crew.leads()) {
      text_.calibration = generate_samples(order_.original, wanted_.count, wanted_.length,
                                           needs_.writing_batch, seed, crew, order_.reporter);
    }
    broadcast(text_.calibration, *ranks_);
  }
}

Json OneShot::fit(const Crew& crew, std::span<const File> shards,
                  const OutputFolder* folder) const {
  std::optional<ModelWriter> writer;
  const fs::path place = folder != nullptr ? folder->work_directory() / "trial" : fs::path();
  if (folder != nullptr) {
    erase_path(place);  // A killed run may have left this folder.
    make_folders(place);
    writer.emplace(order_.files, selection_, order_.method.options().max_shard_size).open(place);
  }
  const auto [measured, rest] = Fitter::set_aside(text_.calibration);
  PassState state;
  Pass{
      settings(false), selection_, shards, rest, crew, order_.reporter, writer ? &*writer : nullptr}
      .run(state);
  if (folder == nullptr) return nullptr;
  writer->finish(shards, order_.place.threads, state.done, order_.reporter);
  Json choices = Fitter(order_.files, order_.method, *order_.original.model)
                     .choose(order_.original, subject_in(place), measured, crew, order_.reporter);
  fs::remove_all(place);
  return choices;
}

CompressReport OneShot::run(const RuntimeEnv& rig) {
  const CompressOptions& options = order_.method.options();
  const Graph& model = *order_.original.model;
  const Reporter& reporter = order_.reporter;
  DeviceOpener opener(rig, order_.place.threads);
  ThreadPool& pool = *opener.pool_of(numa_node_of(order_.place.device()));
  const Crew crew{*ranks_, pool, opener, rig, order_.place.device(), needs_.strides};
  FaultCollector findings;
  opener.test_kernels(crew.device, kernel_use(model, settings(true).sizing), findings);
  findings.throw_if_any();
  blas::load();
  if (needs_.spills) open_spill_file(needs_.activation_bytes);

  std::optional<OutputFolder> folder;
  const uint64_t state_bytes = 2 * tokens_ * widest_handover(model) * sizeof(float);
  if (crew.leads()) {
    folder.emplace(options.output, output_options_for(order_.files, options));
    ModelWriter(order_.files, selection_, options.max_shard_size)
        .check_disk_space(folder->path(), state_bytes);
    open_spill_file(TextWanted::kHeldOutTokens * model.config.vocabulary * sizeof(float));
  }
  const std::vector<File> shards = order_.original.open_shards();
  write_text(crew);
  PassState state{identity(shards)};
  check_matches_rank0(state.identity, *ranks_);
  const std::optional<PassState> saved =
      folder && options.resume ? PassState::saved_in(*folder, state.identity) : std::nullopt;
  const std::optional<Json> finished = folder ? folder->begin(state.identity) : std::nullopt;
  if (ranks_->all_reduce_scalar(finished ? 1 : 0) > 0)
    return finished ? report_from(*finished) : CompressReport();
  if (folder && options.resume) {
    reporter.warn(saved ? fmt::format("resuming after {} of {} blocks", saved->blocks,
                                      model.config.layers.size())
                        : "--resume finds no saved state, so this run starts from the first block");
    state = saved.value_or(state);
  }
  if (options.fit) {
    const auto share_choices = [&] {
      state.fitted = Json::parse(ranks_->broadcast_text(state.fitted.dump()), "rank 0's message");
    };
    share_choices();
    if (state.fitted.is_null()) state.fitted = fit(crew, shards, folder ? &*folder : nullptr);
    share_choices();
    selection_ = order_.method.select(order_.files, Fitter::schemes_in(state.fitted));
  }

  std::optional<ModelWriter> writer;
  std::vector<std::string> warnings;
  if (folder) {
    writer.emplace(order_.files, selection_, options.max_shard_size)
        .open(folder->path(), state_bytes);
    warnings = report_warnings(order_.files, order_.method, selection_, reporter);
    add_side_files(order_.files, order_.method, *folder);
  }
  const Pass pass{settings(true),
                  selection_,
                  shards,
                  text_.calibration,
                  crew,
                  reporter,
                  writer ? &*writer : nullptr,
                  folder ? &*folder : nullptr};
  if (state.has_other_tokens) {
    reporter.warn(
        "the saved state is from an earlier release, which made other tokens of the data set. The "
        "finished blocks are kept, and the others calibrate on the corrected tokens");
    ModelWriter so_far(order_.files, selection_, options.max_shard_size);
    so_far.open(folder.value().path());
    so_far.finish(shards, order_.place.threads, state.done, reporter);
    replay_finished_blocks(pass, subject_in(folder.value().path()), state);
  }
  pass.run(state);
  if (!folder) return {};

  CompressReport report = writer->finish(shards, order_.place.threads, state.done, reporter);
  for (const TensorConversion& conversion : selection_.conversions) {
    if (conversion.role != TensorRole::lm_head || !conversion.scheme) continue;
    state.fallbacks.push_back(
        {conversion.module(), "a head is rounded to nearest, with no static scale"});
  }
  for (const Fallback& fallback : state.fallbacks) {
    reporter.warn(warnings.emplace_back(printable(fallback.name) + ": " + fallback.reason));
  }
  report.warnings = std::move(warnings);
  if (text_.held_out.empty()) {
    const int64_t length = std::clamp<int64_t>(context_, 2, TextWanted::kWrittenHeldOutLength);
    const int64_t count = TextWanted::kWrittenHeldOutCount;
    text_.held_out =
        generate_samples(order_.original, count, length, count, ~options.seed, crew, reporter);
  }
  const Yardstick yardstick(order_.original, text_.held_out, crew);
  report.calibration = {std::ssize(text_.calibration), tokens_, std::move(state.fallbacks),
                        yardstick.divergence(subject_in(folder->path())), yardstick.tokens()};
  folder->commit({report_fields(report)});
  return report;
}

}  // namespace shardfit
