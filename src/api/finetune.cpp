#include "train/finetune.h"

#include "api/files_loader.h"
#include "api/finetune.h"
#include "api/job_state.h"
#include "api/machine.h"
#include "base/error.h"
#include "base/strings.h"
#include "hub/checksum.h"
#include "model/passes/autograd.h"
#include "plan/options.h"
#include "runtime/executor.h"
#include "runtime/open_devices.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

constexpr int64_t kDefaultLoraRank = 16;

void check_placement(const FinetuneOptions& options, const PlacementOptions& placement,
                     const Reporter& reporter) {
  if (placement.tp != 1)
    fail("finetune does not support --tp; ranks under mpirun share the batch instead");
  if (placement.pp != 1)
    fail("finetune does not support --pp; name several devices for a layer split");
  if (placement.activations == Activations::checkpoint) {
    fail("finetune does not support --activations checkpoint; pass float or auto");
  }
  if (options.full && (!placement.quantize.empty() || !placement.quantize_head.empty())) {
    fail("--full trains weights as floats, so it cannot go with --quantize or --quantize-head");
  }
  warn_of_unused(Option::unused_by_training, placement, "training", reporter);
}

PlacementOptions training_options_of(const Plan& plan) {
  PlacementOptions options = without(Option::unused_by_training, options_of(plan));
  if (!plan.trains) options.context = options.batch = std::nullopt;
  return options;
}

/// Shows the student and the teacher as one plan, with the whole budgets.
void add_teacher(const Plan& teacher, Plan& plan) {
  uint64_t bytes = 0;
  for (size_t i = 0; i < plan.devices.size(); ++i) {
    const DevicePlan& theirs = teacher.devices[i];
    plan.devices[i].budget_bytes += theirs.budget_bytes;
    plan.devices[i].weights_bytes += theirs.weights_bytes;
    plan.devices[i].kv_cache_bytes += theirs.kv_cache_bytes;
    plan.devices[i].scratch_bytes += theirs.scratch_bytes;
    bytes += theirs.total_bytes();
  }
  plan.offloaded_bytes += teacher.offloaded_bytes;
  plan.host_overhead_bytes += teacher.host_overhead_bytes;
  plan.predicted_peak_rss_bytes += teacher.predicted_peak_rss_bytes;
  plan.notes.push_back(
      fmt::format("the teacher takes {} of the budgets, and is not in the predicted speed",
                  format_size(bytes)));
}

std::unique_ptr<Executor> load_executor(const ExecutionPlan& plan, ModelFiles::State& files,
                                        const RuntimeEnv& env) {
  return std::make_unique<Executor>(plan.graph, plan.placement,
                                    open_devices(*plan.graph, plan.placement, env),
                                    files.fetch_weights(), files.reporter(), env.checks);
}

/// Builds the training graph from the options, plans it and runs it.
class TrainingJob {
 public:
  TrainingJob(const ModelFiles& files, FinetuneOptions options, PlacementOptions placement,
              const Plan* given)
      : loader_(files),
        files_(loader_.files()),
        options_(std::move(options)),
        placement_(std::move(placement)),
        given_(given) {
    train::check_options(options_, !placement_.adapter.empty());
    check_placement(options_, placement_, files_.reporter());
    check_in_range("--batch", placement_.batch.value_or(1), 1, limits::kBatch);
    if (!options_.max_seq_length) options_.max_seq_length = placement_.context;
    placement_.context.reset();
    if (options_.num_calibration_samples) fail("--num-calibration-samples needs --recipe");
    build_training_graph();
    if (options_.teacher.empty()) return;
    teacher_.emplace(options_.teacher, "", files_.reporter());
    if (const int64_t theirs = teacher_->model_config().vocabulary;
        theirs != model_.config.vocabulary) {
      fail("--teacher has {} tokens, but the model has {}; they must share a vocabulary", theirs,
           model_.config.vocabulary);
    }
  }

  Plan plan() {
    const std::shared_ptr<Job::State> job = Job::State::current();
    if (job) use_rank_resources(job->rank_resources(files_, placement_).front());
    const int ranks = job ? job->processes().size() : 1;
    if (!options_.dataset.empty()) read_examples(ranks);
    return plan_training(examples_ ? examples_->longest()
                                   : train::sample_length(options_.max_seq_length, model_.config),
                         ranks)
        .front()
        .report;
  }

  FinetuneReport run(Transport& ranks, const FinetuneListener& listener) {
    if (options_.dataset.empty()) fail("give --dataset FILE to train on");
    if (const std::shared_ptr<Job::State> job = Job::State::current()) {
      if (given_ != nullptr)
        fail("under a launcher each process plans for itself; leave out --plan");
      use_rank_resources(process_rank_resources(placement_, observe_machine(files_.reporter()),
                                                files_.program_bytes(), job->local_ranks()));
    }
    std::vector<int64_t> sizes;
    if (ranks.rank() == 0) {
      read_examples(ranks.size());
      sizes = {examples_->count(), examples_->longest()};
    }
    ranks.broadcast_list(sizes);
    const auto plan_or_throw = [&] {
      std::vector<ExecutionPlan> found = plan_training(sizes[1], ranks.size());
      if (!found.front().report.fits) throw DoesNotFitError(found.front().report);
      check_devices_exist(found.front().placement);
      return found;
    };
    plan_or_throw();  // Report a plan that does not fit before downloading anything.
    train::FinetuneJob run({options_, files_.source(), model_, adapter_ ? &*adapter_ : nullptr,
                            examples_ ? &*examples_ : nullptr, sizes[0],
                            placement_.batch.value_or(1), ranks, files_.reporter()});
    if (!run.start_or_resume(resume_identity())) return run.report();
    build_training_graph();  // The graph is exact once the weights are local.
    const std::vector<ExecutionPlan> plans = plan_or_throw();
    if (listener.on_plan) listener.on_plan(plans.front().report);
    const RuntimeEnv env = loader_.runtime_env_for(plans.front().report, options_.checks);
    const std::unique_ptr<Executor> executor = load_executor(plans.front(), files_, env);
    const std::unique_ptr<Executor> teacher =
        teacher_ ? load_executor(plans.back(), *teacher_, env) : nullptr;
    FinetuneListener counting = listener;
    counting.on_step = [&](const TrainingStep& step) {
      env.fault_injector->tokens += step.tokens;
      if (listener.on_step && ranks.rank() == 0) listener.on_step(step);
    };
    FinetuneReport report = run.run(*executor, teacher.get(), counting);
    if (listener.on_saved && report.checkpoint.empty()) listener.on_saved();
    return report;
  }

 private:
  void build_training_graph() {
    model_ = files_.unfused_graph();
    const LoadSchemes schemes(placement_.quantize, placement_.quantize_head, placement_.group_size);
    if (!options_.full) {
      train::FinetuneJob::Adapter& adapter = adapter_.emplace(train::FinetuneJob::Adapter{
          placement_.adapter.empty() ? new_adapter_files() : given_adapter()});
      adapter.lora_pairs = add_adapter(model_, adapter.files, files_.once_reporter());
      adapter.base = {"", placement_.quantize, placement_.quantize_head, placement_.group_size,
                      adapter.files.base.end_tokens};
      files_.warn_about_adapter_base(adapter.files, schemes);
    }
    quantize_on_load(model_, schemes, files_.once_reporter());
    prepare_training(model_, options_.full);
  }

  AdapterFiles new_adapter_files() const {
    const int64_t rank = options_.lora_rank.value_or(kDefaultLoraRank);
    return {new_adapter(model_, rank, options_.lora_alpha.value_or(2.0 * static_cast<double>(rank)),
                        options_.lora_targets, files_.name())};
  }

  AdapterFiles given_adapter() const {
    AdapterFiles adapter = files_.open_adapter(placement_.adapter);
    const auto require = [&](bool agrees, const char* flag) {
      if (!agrees) fail("{} is not that of the --adapter, which keeps its own; leave it out", flag);
    };
    const double alpha = adapter.config.field("lora_alpha").number_or(8);
    require(!options_.lora_rank || adapter.config.field("r").json() == *options_.lora_rank,
            "--lora-rank");
    require(options_.lora_alpha.value_or(alpha) == alpha, "--lora-alpha");
    const JsonField targets = adapter.config.field("target_modules");
    require(options_.lora_targets.empty() ||
                (targets.is<Json::Array>() &&
                 std::ranges::is_permutation(targets.items(), options_.lora_targets, {},
                                             &JsonField::string)),
            "--lora-targets");
    if (adapter.config.field("lora_dropout").number_or(0) > 0) {
      files_.once_reporter().warn(
          "the adapter asks for lora_dropout, but training here has no dropout");
    }
    return adapter;
  }

  void read_examples(int ranks) {
    examples_.emplace(options_, placement_.batch.value_or(1) * options_.grad_accum * ranks,
                      model_.config, files_.encoder(placement_.adapter), files_.reporter());
  }

  void use_rank_resources(const RankResources& resources) {
    placement_.devices.clear();
    placement_.max_memory = {{resources.device.name.text(), resources.device.bytes}};
    placement_.threads = resources.threads;
  }

  /// Returns the plan of the student, whose report covers both models, and then that of any
  /// teacher.
  std::vector<ExecutionPlan> plan_training(int64_t context, int ranks) {
    // This covers the data set's reader, row blocks of weights in transit, and queued ops.
    constexpr uint64_t kTrainerBytes = 10 * kMiB;
    const uint64_t input_bytes =
        (examples_ ? examples_->host_bytes() : 0) +
        options_.grad_accum * placement_.batch.value_or(1) * context * sizeof(TokenId);
    std::vector<PlanRequest> requests = {
        {graph_,
         without(Option::unused_by_training, placement_),
         {.context = context, .least_context = 2},
         files_.program_bytes() + kTrainerBytes + input_bytes,
         TrainingConfig{options_.recompute, teacher_.has_value(), options_.full ? ranks : 1},
         given_ != nullptr ? device_map_of(*given_, model_, files_.reporter()) : DeviceMap()}};
    if (teacher_) {
      // With shorter chunks, the teacher would read all of its weights for every few tokens.
      requests.push_back({.graph = teacher_->graph(),
                          .options = {.offload = placement_.offload,
                                      .hardware = placement_.hardware,
                                      .activations = placement_.activations,
                                      .threads = placement_.threads},
                          .workload = {.context = context, .scoring = true},
                          .min_chunk_tokens = 128});
    }
    std::vector<ExecutionPlan> plans =
        plan_graphs(requests, observe_machine(files_.reporter()), files_.once_reporter());
    if (teacher_) add_teacher(plans.back().report, plans.front().report);
    files_.finalize_plan(plans.front().report);
    return plans;
  }

  ResumeState::Identity resume_identity() {
    const File* adapter = model_.adapter.get();
    const Json quantizing =
        Json::Array{ascii_lower(placement_.quantize), ascii_lower(placement_.quantize_head),
                    Json::or_null(placement_.group_size)};
    return {{"model", "another model", files_.weights_fingerprint()},
            {"quantize", "another --quantize", quantizing},
            {train::FinetuneJob::kAdapterIdentityKey, "another --adapter",
             adapter != nullptr ? hub::sha256_of(*adapter, 0, adapter->size()) : ""},
            {"teacher", "another --teacher", teacher_ ? teacher_->weights_fingerprint() : ""}};
  }

  FilesLoader loader_;
  ModelFiles::State& files_;
  FinetuneOptions options_;
  PlacementOptions placement_;
  const Plan* given_;
  std::shared_ptr<Graph> graph_ = std::make_shared<Graph>();
  Graph& model_ = *graph_;
  std::optional<train::FinetuneJob::Adapter> adapter_;
  std::optional<ModelFiles::State> teacher_;
  std::optional<train::TrainDataset> examples_;
};

}  // namespace

void check_finetune(const ModelFiles& files, const FinetuneOptions& options,
                    const PlacementOptions& placement) {
  const TrainingJob job(files, options, placement, nullptr);
}

Plan ModelFiles::plan_finetune(const FinetuneOptions& options,
                               const PlacementOptions& placement) const {
  if (!options.recipe.empty())
    fail("the stages of a --recipe cannot be planned before they run; plan each by its flags");
  return TrainingJob(*this, options, placement, nullptr).plan();
}

FinetuneReport ModelFiles::finetune(const FinetuneOptions& options,
                                    const PlacementOptions& placement,
                                    const FinetuneListener& listener) const {
  if (!options.recipe.empty()) return run_recipe(*this, options, placement, listener);
  return Job::State::run_on_all_ranks("finetune", [&](Transport& ranks) {
    return TrainingJob(*this, options, placement, nullptr).run(ranks, listener);
  });
}

FinetuneReport ModelFiles::finetune(const FinetuneOptions& options, const Plan& plan,
                                    const FinetuneListener& listener) const {
  if (!options.recipe.empty()) fail("--plan is for one model, so it cannot go with --recipe");
  state_->check_identity(plan);
  return Job::State::run_on_all_ranks("finetune", [&](Transport& ranks) {
    return TrainingJob(*this, options, training_options_of(plan), &plan).run(ranks, listener);
  });
}

}  // namespace shardfit
