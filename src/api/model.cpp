#include "shardfit/model.h"

#include <malloc.h>

#include <map>

#include "api/dataset_state.h"
#include "api/files_loader.h"
#include "api/server_state.h"
#include "base/error.h"
#include "checkpoint/safetensors/stream_writer.h"
#include "engine/bench.h"
#include "engine/scheduler.h"
#include "engine/scoring.h"

namespace shardfit {

struct Model::State {
  State(const ModelFiles& opened, const CheckOptions& options)
      : loader(opened), files(&loader.files()), checks(options) {}

  Engine engine() const {
    if (!supervisor) fail<Error>("the model is not loaded; dispatch it first");
    return {*supervisor, draft_supervisor.get()};
  }

  GenerationSettings generation_defaults() const {
    GenerationSettings defaults = files->generation_defaults(plan.adapter);
    defaults.eos.insert(defaults.eos.end(), adapter_end_tokens.begin(), adapter_end_tokens.end());
    return defaults;
  }

  /// `listen` gives each request its callbacks.
  void generate(std::span<const Input> inputs, const GenerationOptions& options,
                const std::function<void(size_t, Request&)>& listen) const {
    const Engine loaded = engine();
    const GenerationSettings settings = resolve(options, generation_defaults());
    text::PromptEncoder& encoder = files->encoder(plan.adapter);
    const bool has_text = encoder.has_tokenizer() || !settings.stop.empty();
    Scheduler scheduler(loaded, has_text ? &encoder.tokenizer() : nullptr);
    for (size_t next = 0; next < inputs.size() || !scheduler.idle(); scheduler.step()) {
      files->reporter().poll();
      for (; next < inputs.size() && scheduler.has_room(); ++next) {
        const text::Row& row = *inputs[next].row_;
        Request request{encoder.encode(row), settings};
        check_prompt(request.prompt, files->model_config().vocabulary, plan.context, row.where);
        listen(next, request);
        scheduler.admit(std::move(request));
      }
    }
  }

  FilesLoader loader;
  ModelFiles::State* files;
  CheckOptions checks;
  Plan plan;                                // The plan as it was dispatched, before any recovery.
  std::vector<TokenId> adapter_end_tokens;  // The tokens that ended its training answers.
  std::unique_ptr<Supervisor> supervisor;
  std::unique_ptr<FilesLoader> draft_loader;
  std::unique_ptr<Supervisor> draft_supervisor;
};

Model::Model(const ModelFiles& files, const PlacementOptions& options, const CheckOptions& checks)
    : Model(files, files.plan(options), checks) {}

Model::Model(const ModelFiles& files, const Plan& plan, const CheckOptions& checks)
    : state_(std::make_unique<State>(files, checks)) {
  dispatch(plan);
}

Model::Model(Model&& other) noexcept = default;
Model& Model::operator=(Model&& other) noexcept = default;
Model::~Model() = default;

const Plan& Model::plan() const {
  return state_->plan;
}

const Plan& Model::current_plan() const {
  return state_->supervisor ? state_->supervisor->plan() : state_->plan;
}

std::vector<Recovery> Model::recoveries() const {
  return state_->supervisor ? state_->supervisor->recoveries() : std::vector<Recovery>();
}

void Model::dispatch(const Plan& plan) {
  FilesLoader& loader = state_->loader;
  // Report a plan that cannot run before downloading anything.
  ExecutionPlan wanted = loader.validate_plan(plan);
  RuntimeEnv env = loader.runtime_env_for(wanted.report, state_->checks.checks);
  if (loader.is_multi_process())
    unload();  // The other ranks accept no commands while they run a model.
  loader.fetch(wanted);
  const std::string& adapter = (state_->plan = wanted.report).adapter;
  state_->adapter_end_tokens = adapter.empty()
                                   ? std::vector<TokenId>()
                                   : state_->files->open_adapter(adapter).base.end_tokens;

  std::unique_ptr<FilesLoader> draft_loader;
  ExecutionPlan draft;
  if (const auto& speculation = wanted.report.speculation; speculation && speculation->draft_plan) {
    draft_loader =
        std::make_unique<FilesLoader>(state_->files->drafter_files(wanted.report.draft_model));
    draft = draft_loader->validate_plan(*speculation->draft_plan);
    draft_loader->fetch(draft);
  }

  unload();
  state_->draft_loader = std::move(draft_loader);
  if (state_->draft_loader) {
    // Injected faults name the devices of the main model.
    const RuntimeEnv draft_env{env.kernels, env.checks};
    try {
      state_->draft_supervisor = std::make_unique<Supervisor>(
          *state_->draft_loader, std::move(draft), draft_env, state_->checks.strict);
    } catch (const InputError& error) {
      Plan& report = wanted.report;
      if (report.speculate != Speculate::automatic || !report.draft_model.empty()) throw;
      loader.reporter().warn(fmt::format("the MTP head is not used: {}", error.what()));
      report.speculation = {DraftMethod::ngram, 0, report.speculation.value().verify_cost};
    }
  }
  state_->supervisor = std::make_unique<Supervisor>(loader, std::move(wanted), std::move(env),
                                                    state_->checks.strict);
  ::malloc_trim(0);  // The load buffers and the self-tests would otherwise stay resident.
}

void Model::unload() {
  state_->supervisor.reset();
  state_->draft_supervisor.reset();
  // Otherwise glibc would keep the runner's freed small blocks resident.
  ::malloc_trim(0);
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
  check_scoring_input(tokens, state_->files->model_config().vocabulary, plan().context, "--tokens");
  LogitStream stream(state_->engine(), tokens,
                     check_in_range("--prefill", prefill.value_or(count), 0, count));
  for (int64_t i = 0; i < count; ++i) {
    state_->files->reporter().poll();
    take(stream.next().values);
  }
}

void Model::save_logits(std::span<const int32_t> tokens, const fs::path& path,
                        std::optional<int64_t> prefill) {
  Json::Object metadata;
  if (plan().commit) metadata.emplace_back("commit", *plan().commit);
  const std::vector<int64_t> shape = {std::ssize(tokens), state_->files->model_config().vocabulary};
  SafetensorsWriter writer(path, {{"logits", Encoding::f32, shape}}, std::move(metadata));
  logits(
      tokens, [&](std::span<const float> row) { writer.write(std::as_bytes(row)); }, prefill);
  writer.commit();
}

Evaluation Model::evaluate(Dataset dataset, Model* baseline) {
  if (baseline == this) fail("a model cannot be its own baseline; load it a second time");
  if (!dataset.state_->is_compatible_with(*state_->files, plan().adapter)) {
    fail(
        "the adapter has its own tokenizer or template; open the Dataset with "
        "ModelFiles::with_adapter");
  }
  Evaluator evaluator(state_->engine(), baseline != nullptr
                                            ? std::optional(baseline->state_->engine())
                                            : std::nullopt);
  Progress progress{.task = "Evaluating", .unit = Progress::Unit::tokens};
  while (const std::optional<text::Sample> sample = dataset.state_->next()) {
    evaluator.add(sample->ids, sample->where);
    progress.done = evaluator.tokens();
    state_->files->reporter().progress(progress);
  }
  dataset.state_->report_truncated_rows();
  if (evaluator.tokens() == 0) fail("the data set has no sample of two tokens or more to score");
  progress.total = progress.done;
  state_->files->reporter().progress(progress);
  return evaluator.result();
}

BenchResult Model::bench(const BenchOptions& options) {
  return shardfit::bench(state_->engine(), options);
}

void Model::serve(Server& server) {
  const std::string& name = server.options().served_model_name;
  const GenerationSettings defaults = state_->generation_defaults();
  server.state_->service.run({state_->engine(), state_->files->encoder(plan().adapter), defaults,
                              name.empty() ? state_->files->name() : name});
}

}  // namespace shardfit
