#include "shardfit/model.h"

#include <map>

#include "api/dataset_state.h"
#include "api/files_state.h"
#include "api/job_state.h"
#include "api/machine.h"
#include "base/error.h"
#include "checkpoint/safetensors_writer.h"
#include "device/cpu/isa.h"
#include "engine/bench.h"
#include "engine/scheduler.h"
#include "engine/scoring.h"
#include "runtime/leader.h"
#include "runtime/open_devices.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

void check_processes(const Plan& plan) {
  const std::shared_ptr<Job::State> job = Job::State::current();
  const int ranks = plan.tp * plan.pp;
  if (job && job->processes().size() != ranks) {
    fail("the launcher has started {} processes, but the plan has {} {}", job->processes().size(),
         ranks, ranks == 1 ? "rank" : "ranks");
  }
  if (job || plan.ranks.empty() || plan.ranks.front().host.empty()) return;
  fail("the plan gives each of {0} processes a budget; start them with mpirun -n {0}", ranks);
}

}  // namespace

struct Model::State {
  explicit State(const ModelFiles& opened)
      : model_files(opened),
        files(opened.state_.get()),
        kernels(&cpu::choose_kernels(files->reporter())) {}

  Engine engine() const {
    if (!runner) fail<Error>("the model is not loaded; dispatch it first");
    return {*runner, *kernels};
  }

  Plan accepted(const Plan& given) const {
    files->spec();  // Refuses a family that cannot be run, whether or not it would fit.
    if (!given.fits) throw DoesNotFitError(given);
    Plan checked = model_files.check(given);
    if (!checked.fits) throw DoesNotFitError(checked);
    check_processes(checked);
    if (Job::State::current()) return checked;  // Each rank looks for its own device.
    Placement named;
    for (const DevicePlan& device : checked.devices) named.devices.push_back(budget_of(device));
    check_devices_exist(named);
    return checked;
  }

  std::unique_ptr<Runner> load(std::vector<File> shards) const {
    warn_if_memory_is_short();
    const std::shared_ptr<const Description> model = files->description(plan);
    if (!plan.ranks.empty()) {
      return lead_threads(
          model, team_of(plan, *model), *kernels, [&] { return files->fetch_weights(); },
          files->reporter());
    }
    const Placement placement = placement_of(plan, *model);
    if (placement.uses_gpu() && placement.sizing.gpu_workspace == 0) {
      files->reporter().warn("the plan gives its GPUs no workspace, so they are slow; plan again");
    }
    return std::make_unique<Executor>(model, placement, open_devices(*model, placement, *kernels),
                                      std::move(shards), files->reporter());
  }

  void warn_if_memory_is_short() const {
    const AvailableMemory memory = observe_machine(files->reporter()).memory;
    if (plan.predicted_peak_rss_bytes - plan.host_overhead_bytes <= memory.bytes) return;
    files->reporter().warn(fmt::format(
        "the plan may take {}, but only {} is free ({}); a lower --max-memory streams from disk "
        "instead",
        format_size(plan.predicted_peak_rss_bytes), format_size(memory.bytes), memory.source));
  }

  /// `listen` gives each request its callbacks.
  void generate(std::span<const Input> inputs, const GenerationOptions& options,
                const std::function<void(size_t, Request&)>& listen) const {
    const Engine loaded = engine();
    const GenerationSettings settings = resolve(options, files->generation_defaults());
    text::Codec& codec = files->codec();
    const bool has_text = codec.has_tokenizer() || !settings.stop.empty();
    Scheduler scheduler(loaded, has_text ? &codec.tokenizer() : nullptr);
    for (size_t next = 0; next < inputs.size() || !scheduler.idle(); scheduler.step()) {
      for (; next < inputs.size() && scheduler.has_room(); ++next) {
        const text::Row& row = *inputs[next].row_;
        Request request{codec.encode(row, text::RowUse::generate), settings};
        check_prompt(request.prompt, files->spec().vocabulary, plan.context, row.where);
        listen(next, request);
        scheduler.admit(std::move(request));
      }
    }
  }

  ModelFiles model_files;
  ModelFiles::State* files;
  Plan plan;
  const cpu::Kernels* kernels;
  std::unique_ptr<Runner> runner;
};

Model::Model(const ModelFiles& files, const PlacementOptions& options)
    : Model(files, files.plan(options)) {}

Model::Model(const ModelFiles& files, const Plan& plan) : state_(std::make_unique<State>(files)) {
  dispatch(plan);
}

Model::Model(Model&& other) noexcept = default;
Model& Model::operator=(Model&& other) noexcept = default;
Model::~Model() = default;

const Plan& Model::plan() const {
  return state_->plan;
}

void Model::dispatch(const Plan& plan) {
  ModelFiles::State& files = *state_->files;
  state_->accepted(plan);  // A refusal should come before a download.
  const std::shared_ptr<Job::State> job = Job::State::current();
  if (job) unload();  // The other processes hear nothing else while they run a model.
  std::vector<File> shards = job ? job->fetch(files) : files.fetch_weights();
  state_->plan = state_->accepted(plan);

  unload();
  state_->runner = job ? job->load(files, state_->plan, *state_->kernels, std::move(shards))
                       : state_->load(std::move(shards));
}

void Model::unload() {
  state_->runner.reset();
}

Generation Model::generate(const Input& input, const GenerationOptions& options,
                           const std::function<void(std::string_view)>& on_text) {
  Generation result;
  state_->generate({&input, 1}, options, [&](size_t /*index*/, Request& request) {
    request.on_text = on_text;
    request.on_done = [&](Generation done) { result = std::move(done); };
  });
  return result;
}

std::vector<Generation> Model::generate_batch(std::span<const Input> inputs,
                                              const GenerationOptions& options) {
  std::vector<Generation> results;
  generate_each(inputs, options, [&](Generation done) { results.push_back(std::move(done)); });
  return results;
}

void Model::generate_each(std::span<const Input> inputs, const GenerationOptions& options,
                          const std::function<void(Generation)>& take) {
  std::map<size_t, Generation> waiting;
  size_t taken = 0;
  state_->generate(inputs, options, [&](size_t index, Request& request) {
    request.on_done = [&, index](Generation done) {
      waiting[index] = std::move(done);
      for (; waiting.contains(taken); ++taken) take(std::move(waiting.extract(taken).mapped()));
    };
  });
}

void Model::logits(std::span<const int32_t> tokens,
                   const std::function<void(std::span<const float>)>& take,
                   std::optional<int64_t> prefill) {
  const int64_t count = std::ssize(tokens);
  check_scored(tokens, state_->files->spec().vocabulary, plan().context, "--tokens");
  LogitStream stream(state_->engine(), tokens,
                     within("--prefill", prefill.value_or(count), 0, count));
  for (int64_t i = 0; i < count; ++i) take(stream.next().values);
}

void Model::save_logits(std::span<const int32_t> tokens, const fs::path& path,
                        std::optional<int64_t> prefill) {
  Json::Object metadata;
  if (plan().commit) metadata.emplace_back("commit", *plan().commit);
  const std::vector<int64_t> shape = {std::ssize(tokens), state_->files->spec().vocabulary};
  SafetensorsWriter writer(path, {{"logits", Encoding::f32, shape}}, std::move(metadata));
  logits(
      tokens, [&](std::span<const float> row) { writer.write(std::as_bytes(row)); }, prefill);
  writer.commit();
}

Evaluation Model::evaluate(Dataset dataset, Model* baseline) {
  if (baseline == this) fail("a model cannot be its own baseline; load it a second time");
  Evaluator evaluator(state_->engine(), baseline != nullptr
                                            ? std::optional(baseline->state_->engine())
                                            : std::nullopt);
  Progress progress{.task = "Evaluating", .unit = Progress::Unit::tokens};
  while (const std::optional<text::Sample> sample = dataset.state_->next()) {
    evaluator.add(sample->ids, sample->where);
    progress.done = evaluator.tokens();
    state_->files->reporter().progress(progress);
  }
  if (evaluator.tokens() == 0) fail("the data set has no sample of two tokens or more to score");
  progress.total = progress.done;
  state_->files->reporter().progress(progress);
  return evaluator.result();
}

BenchResult Model::bench(const BenchOptions& options) {
  return shardfit::bench(state_->engine(), options);
}

}  // namespace shardfit
