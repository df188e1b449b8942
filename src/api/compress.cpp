// Implements `ModelFiles::compress`, `plan_compress` and `inspect`.

#include "compress/compress.h"

#include <algorithm>

#include "api/files_loader.h"
#include "api/job_state.h"
#include "api/machine.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "base/topology.h"
#include "compress/calibration/blas.h"
#include "compress/calibration/one_shot.h"
#include "compress/inspect.h"
#include "plan/options.h"

namespace shardfit {
namespace {

/// A limit on the address space must leave room for OpenBLAS, which hangs otherwise.
Machine machine_for_calibration(const PlacementOptions& placement, const Reporter& reporter) {
  const int threads = process_threads(placement, {.cores = usable_cores()});
  Machine machine = observe_machine(reporter, blas::mapped_bytes(threads));
  if (machine.memory.bytes == 0) {
    fail<IoError>("calibration has no memory left ({}); raise that limit, or lower --threads",
                  machine.memory.source);
  }
  return machine;
}

/// Lists GPUs only if `uses_gpu` is set. If the options give no host budget, all of the host's free
/// memory is allowed.
CalibrationResources local_compress_resources(const PlacementOptions& placement, bool uses_gpu,
                                              uint64_t program_bytes) {
  Machine machine = uses_gpu ? machine_for_calibration(placement, {}) : observe_machine({});
  // Avoids starting the CUDA driver.
  if (!uses_gpu) machine.usable_gpus = Machine().usable_gpus;
  std::vector<DeviceBudget> devices = select_devices(placement, machine, program_bytes);
  std::erase_if(devices, [&](const DeviceBudget& device) {
    return !device.name.is_host() && (!uses_gpu || device.bytes == 0);
  });
  if (devices.empty() || !devices.back().name.is_host())
    devices.push_back({DeviceName(), machine.memory.bytes, machine.memory.source});
  return {std::move(devices), process_threads(placement, machine), placement};
}

/// A rank gets its own device. A rank on a GPU also gets a share of the host's memory.
CalibrationResources rank_compress_resources(Job::State& job, ModelFiles::State& files,
                                             const PlacementOptions& placement) {
  const LocalRanks local_ranks = job.local_ranks();
  const RankResources rank_resources =
      process_rank_resources(placement, machine_for_calibration(placement, files.reporter()),
                             files.program_bytes(), local_ranks);
  CalibrationResources resources{{rank_resources.device}, rank_resources.threads, placement};
  if (rank_resources.device.name.is_host()) return resources;
  DeviceBudget host =
      PeakMemory(local_compress_resources(placement, false, files.program_bytes()).devices)
          .budget({});
  if (host.source != kGivenBudget) host.bytes /= local_ranks.on_host.count;
  resources.devices.push_back(host);
  return resources;
}

/// The flags for quantizing on load, such as --quantize, are accepted for compression too. As in
/// training, --context is the default length of a sample.
CompressOptions merged(CompressOptions options, const PlacementOptions& placement) {
  if (options.scheme.empty()) options.scheme = placement.quantize;
  if (!placement.quantize.empty() &&
      ascii_lower(options.scheme) != ascii_lower(placement.quantize)) {
    fail("--scheme and --quantize name different schemes; give only --scheme");
  }
  if (options.quantize_head.empty()) options.quantize_head = placement.quantize_head;
  if (!options.group_size) options.group_size = placement.group_size;
  if (!options.max_seq_length) options.max_seq_length = placement.context;
  return options;
}

void warn_about_ignored_data(const CompressOptions& options, const Reporter& reporter) {
  if (!options.dataset.empty() || options.num_calibration_samples || options.max_seq_length) {
    reporter.warn("rounding to nearest uses no calibration data; --method gptq does");
  }
}

/// One compression job. The constructor checks the options without reading any weights.
class Compression {
 public:
  Compression(const std::shared_ptr<ModelFiles::State>& files, const CompressOptions& options,
              const PlacementOptions& placement)
      : files_(*files), placement_(placement), method_(merged(options, placement)) {
    if (!placement.adapter.empty()) fail("compress takes no --adapter; merge it first");
    warn_of_unused(
        method_.needs_calibration() ? Option::unused_by_calibration : Option::unused_by_rounding,
        placement, "what compress writes", files_.reporter());
    if (!method_.needs_calibration()) warn_about_ignored_data(options, files_.reporter());
    if (!model().can_unstack_experts()) return;
    const WeightSelection stacked = method_.select(model());
    if (stacked.skips_stacked_experts())
      unstacked_.emplace(model().with_unstacked_experts(stacked.ignored_stacks()));
  }

  Plan plan() {
    if (!method_.needs_calibration()) return plan_rtn(method_.select(model()));
    const CalibrationResources resources =
        local_compress_resources(placement_, true, files_.program_bytes());
    return plan_calibration(OneShot(one_shot_request(resources), nullptr));
  }

  CompressReport run(const FilesLoader& loader) {
    const std::shared_ptr<Job::State> job = Job::State::current();
    if (!method_.needs_calibration()) {
      if (job && job->processes().rank() != 0) return {};
      const WeightSelection selection = method_.select(model());
      return compress_rtn(model(), method_, selection, require_fit(plan_rtn(selection)).threads,
                          files_.reporter());
    }
    return Job::State::run_on_all_ranks("compress", [&](Transport& ranks) {
      const CalibrationResources resources =
          job ? rank_compress_resources(*job, files_, placement_)
              : local_compress_resources(placement_, true, files_.program_bytes());
      OneShot one_shot(one_shot_request(resources), &ranks);
      const Plan plan = require_fit(plan_calibration(one_shot));
      check_devices_exist({.devices = resources.devices});
      return one_shot.run(loader.runtime_env_for(plan, true));
    });
  }

 private:
  const ModelSource& model() const { return unstacked_ ? *unstacked_ : files_.source(); }

  static Plan require_fit(Plan plan) {
    if (!plan.fits) throw DoesNotFitError(plan);
    return plan;
  }

  OneShot::Request one_shot_request(const CalibrationResources& resources) {
    // This comes first because its error for an already quantized model is clearer.
    method_.select(model());
    if (!is_runnable(model().config())) {
      fail("calibration must run the model, and shardfit cannot run {}; --method rtn needs no data",
           quote(model().model_type()));
    }
    return {model(),          method_,   {graph(), [this] { return files_.fetch_weights(); }},
            files_.encoder(), resources, files_.reporter()};
  }

  std::shared_ptr<const Graph> graph() {
    if (!unstacked_) return files_.graph();
    Graph built = build_graph(files_.model_config(), model().checkpoint(), files_.once_reporter());
    fuse(built);
    return std::make_shared<const Graph>(std::move(built));
  }

  Plan report(const PeakMemory& memory, int threads, uint64_t overhead_bytes) const {
    Plan plan = memory.report(overhead_bytes);
    plan.model = files_.name();
    plan.commit = files_.source().commit();
    plan.threads = threads;
    return plan;
  }

  Plan plan_calibration(const OneShot& one_shot) {
    const CalibrationPlan& chosen = one_shot.plan();
    Plan plan = report(chosen.memory, chosen.resources.threads,
                       files_.program_bytes() + one_shot.overhead_bytes());
    plan.context = chosen.subgraph_config.context;
    plan.activations = placement_.activations;
    plan.kv_cache = KvCache::f32;
    if (!chosen.spills_to_disk) return plan;
    plan.offloaded_bytes = chosen.activation_bytes;
    plan.notes.emplace_back(
        "the activations are in temporary files; SHARDFIT_SPILL_DIR names their folder");
    return plan;
  }

  // Each thread needs its own buffers, so a small budget lowers the thread count.
  Plan plan_rtn(const WeightSelection& selection) {
    const CompressedWriter writer(model(), selection, method_.options().max_shard_size);
    const uint64_t each = std::max<uint64_t>(1, writer.thread_bytes());
    const CalibrationResources resources = local_compress_resources(placement_, false, 0);
    PeakMemory memory(resources.devices);
    const auto threads = static_cast<int>(
        std::clamp<uint64_t>(memory.budget({}).bytes / each, 1, resources.threads));
    memory.add({{DeviceName(), threads * each}});
    return report(memory, threads, files_.bare_program_bytes() + writer.bookkeeping_bytes());
  }

  ModelFiles::State& files_;
  const PlacementOptions& placement_;
  CompressionSpec method_;
  std::optional<ModelSource> unstacked_;
};

}  // namespace

Inspection ModelFiles::inspect(std::optional<int> threads) const {
  const int count = process_threads({.threads = threads}, {.cores = usable_cores()});
  return inspect_model(state_->source(), count, state_->reporter());
}

Plan ModelFiles::plan_compress(const CompressOptions& options,
                               const PlacementOptions& placement) const {
  return Compression(state_, options, placement).plan();
}

CompressReport ModelFiles::compress(const CompressOptions& options,
                                    const PlacementOptions& placement) const {
  return Compression(state_, options, placement).run(FilesLoader(*this));
}

}  // namespace shardfit
