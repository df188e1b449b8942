// Implements `ModelFiles::compress`, `plan_compress` and `inspect`.

#include "compress/compress.h"

#include <algorithm>

#include "api/files_source.h"
#include "api/job_state.h"
#include "api/machine.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "base/topology.h"
#include "compress/calibration/blas.h"
#include "compress/calibration/one_shot.h"
#include "compress/inspect.h"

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

/// Merges the host's budgets into one, and adds the first GPU if `uses_gpu` is set. If the options
/// give no host budget, all of the host's free memory is allowed.
CalibrationResources workplace(const PlacementOptions& placement, bool uses_gpu,
                               uint64_t program_bytes) {
  Machine machine = uses_gpu ? machine_for_calibration(placement, {}) : observe_machine({});
  // Avoids starting the CUDA driver.
  if (!uses_gpu) machine.usable_gpus = Machine().usable_gpus;
  CalibrationResources place{.host = {{DeviceKind::cpu}},
                             .threads = process_threads(placement, machine),
                             .offload = placement.offload};
  for (const DeviceBudget& device : select_devices(placement, machine, program_bytes)) {
    if (device.name.is_host()) {
      place.host.bytes += device.bytes;
      place.host.source = device.source;
    } else if (uses_gpu && !place.gpu && device.bytes > 0) {
      place.gpu = device;
    }
  }
  if (place.host.source.empty())
    place.host = {{DeviceKind::cpu}, machine.memory.bytes, machine.memory.source};
  return place;
}

/// A rank gets its own device. A rank on a GPU also gets a share of the host's memory.
CalibrationResources workplace_in(Job::State& job, ModelFiles::State& files,
                                  const PlacementOptions& placement) {
  const LocalRanks neighbours = job.neighbours();
  const RankResources seat =
      process_rank_resources(placement, machine_for_calibration(placement, files.reporter()),
                             files.program_bytes(), neighbours);
  if (seat.device.name.is_host())
    return {seat.device, std::nullopt, seat.threads, placement.offload};
  DeviceBudget host = workplace(placement, false, files.program_bytes()).host;
  if (host.source != kGivenBudget) host.bytes /= neighbours.on_host.count;
  return {host, seat.device, seat.threads, placement.offload};
}

/// The flags for quantizing on load, such as --quantize, are accepted for compression too.
CompressOptions merged(CompressOptions options, const PlacementOptions& placement) {
  if (options.scheme.empty()) options.scheme = placement.quantize;
  if (!placement.quantize.empty() &&
      ascii_lower(options.scheme) != ascii_lower(placement.quantize)) {
    fail("--scheme and --quantize name different schemes; give only --scheme");
  }
  if (options.quantize_head.empty()) options.quantize_head = placement.quantize_head;
  if (!options.group_size) options.group_size = placement.group_size;
  return options;
}

void warn_of_idle_flags(const PlacementOptions& placement, const Reporter& reporter) {
  const std::pair<const char*, bool> flags[] = {
      {"--activations", placement.activations != Activations::automatic},
      {"--batch", placement.batch.has_value()},
      {"--context", placement.context.has_value()},
      {"--device-map", placement.device_map != "auto"},
      {"--hardware", !placement.hardware.empty()},
      {"--kv-cache", placement.kv_cache.has_value()},
      {"--pp", placement.pp != 1},
      {"--tp", placement.tp != 1},
      {"--tp-plan", placement.tp_plan != "auto"}};
  for (const auto& [flag, given] : flags) {
    if (given) reporter.warn(fmt::format("{} has no effect on what compress writes", flag));
  }
}

void warn_of_idle_data(const CompressOptions& options, const Reporter& reporter) {
  if (!options.dataset.empty() || options.num_calibration_samples || options.max_seq_length) {
    reporter.warn("rounding to nearest uses no calibration data; --method gptq does");
  }
}

Plan plan_of(ModelFiles::State& files, const CalibrationResources& place,
             const CalibrationPlan& needs, uint64_t overhead_bytes) {
  Plan plan;
  plan.model = files.name();
  plan.commit = files.source().commit();
  plan.threads = place.threads;
  plan.offloaded_bytes = needs.spills_to_disk ? needs.activation_bytes : 0;
  plan.host_overhead_bytes = overhead_bytes + (place.gpu ? kHostBytesPerGpu : 0);
  plan.predicted_peak_rss_bytes = plan.host_overhead_bytes + needs.host_bytes;
  std::vector<std::string> names;
  std::vector<std::string> budgets;
  const auto add = [&](const DeviceBudget& budget, uint64_t bytes) {
    plan.devices.push_back({.name = budget.name.text(),
                            .budget_bytes = budget.bytes,
                            .budget_source = budget.source,
                            .scratch_bytes = bytes,
                            .driver_reserve_bytes = budget.driver_reserve});
    plan.shortfall_bytes += bytes - std::min(bytes, budget.bytes);
    names.push_back(budget.name.is_host() ? "cpu" : budget.name.text());
    budgets.push_back(fmt::format("{}={}", names.back(), std::max(bytes, budget.bytes)));
  };
  if (place.gpu) add(*place.gpu, needs.gpu_bytes);
  add(place.host, needs.host_bytes);
  plan.fits = plan.shortfall_bytes == 0;
  if (needs.spills_to_disk)
    plan.notes.emplace_back(
        "the activations lie in temporary files; SHARDFIT_SPILL_DIR names their folder");
  if (plan.fits) return plan;
  plan.suggestions = {{{"--devices", join(names, ","), "--max-memory", join(budgets, ",")},
                       "the least that it needs"}};
  return plan;
}

/// One compression job. The constructor checks the options without reading any weights.
class Compression {
 public:
  Compression(const std::shared_ptr<ModelFiles::State>& files, const CompressOptions& options,
              const PlacementOptions& placement)
      : files_(*files),
        placement_(placement),
        method_(merged(options, placement)),
        model_(files->shared_source(), files->reporter()) {
    if (!placement.adapter.empty()) fail("compress takes no --adapter; merge it first");
    warn_of_idle_flags(placement, files_.reporter());
    if (!method_.needs_calibration()) warn_of_idle_data(options, files_.reporter());
    if (!model_.can_unstack_experts()) return;
    const WeightSelection stacked = method_.select(model_);
    is_unstacked_ = stacked.skips_stacked_experts();
    if (is_unstacked_) model_.unstack_experts(stacked.ignored_stacks());
  }

  Plan plan() {
    if (!method_.needs_calibration()) return plan_rounding(method_.select(model_));
    const CalibrationResources place = workplace(placement_, true, files_.program_bytes());
    return plan_calibration(OneShot(order(place), nullptr), place);
  }

  CompressReport run(const FilesSource& source) {
    const std::shared_ptr<Job::State> job = Job::State::current();
    if (!method_.needs_calibration()) {
      if (job && job->processes().rank() != 0) return {};
      const WeightSelection selection = method_.select(model_);
      return compress_rtn(model_, method_, selection, fitting(plan_rounding(selection)).threads,
                          files_.reporter());
    }
    return Job::State::share_work("compress", [&](Transport& ranks) {
      const CalibrationResources place = job ? workplace_in(*job, files_, placement_)
                                             : workplace(placement_, true, files_.program_bytes());
      OneShot shot(order(place), &ranks);
      const Plan plan = fitting(plan_calibration(shot, place));
      if (place.gpu) check_devices_exist({.devices = {*place.gpu}});
      return shot.run(source.rig_for(plan, true));
    });
  }

 private:
  static Plan fitting(Plan plan) {
    if (!plan.fits) throw DoesNotFitError(plan);
    return plan;
  }

  OneShot::Request order(const CalibrationResources& place) {
    // This comes first because its error for an already quantized model is clearer.
    method_.select(model_);
    if (!is_runnable(model_.config())) {
      fail("calibration must run the model, and shardfit cannot run {}; --method rtn needs no data",
           quote(model_.model_type()));
    }
    return {model_,         method_, {description(), [this] { return files_.fetch_weights(); }},
            files_.codec(), place,   files_.reporter()};
  }

  std::shared_ptr<const Graph> description() {
    if (!is_unstacked_) return files_.description();
    Graph described = build_graph(files_.spec(), model_.checkpoint(), files_.once());
    fuse(described);
    return std::make_shared<const Graph>(std::move(described));
  }

  Plan plan_calibration(const OneShot& shot, const CalibrationResources& place) {
    Plan plan = plan_of(files_, place, shot.plan(), files_.program_bytes() + shot.overhead_bytes());
    plan.context = shot.context();
    plan.kv_cache = KvCache::f32;
    return plan;
  }

  // Each thread needs its own buffers, so a small budget lowers the thread count.
  Plan plan_rounding(const WeightSelection& selection) {
    const ModelWriter writer(model_, selection, method_.options().max_shard_size);
    const uint64_t each = std::max<uint64_t>(1, writer.thread_bytes());
    CalibrationResources place = workplace(placement_, false, 0);
    place.threads =
        static_cast<int>(std::clamp<uint64_t>(place.host.bytes / each, 1, place.threads));
    return plan_of(files_, place, {.host_bytes = place.threads * each},
                   files_.bare_program_bytes() + writer.bookkeeping_bytes());
  }

  ModelFiles::State& files_;
  const PlacementOptions& placement_;
  CompressionSpec method_;
  ModelSource model_;
  bool is_unstacked_ = false;
};

}  // namespace

Inspection ModelFiles::inspect(std::optional<int> threads) const {
  const int count = process_threads({.threads = threads}, {.cores = usable_cores()});
  const Reporter& reporter = state_->reporter();
  return inspect_model(ModelSource(state_->shared_source(), reporter), count, reporter);
}

Plan ModelFiles::plan_compress(const CompressOptions& options,
                               const PlacementOptions& placement) const {
  return Compression(state_, options, placement).plan();
}

CompressReport ModelFiles::compress(const CompressOptions& options,
                                    const PlacementOptions& placement) const {
  return Compression(state_, options, placement).run(FilesSource(*this));
}

}  // namespace shardfit
