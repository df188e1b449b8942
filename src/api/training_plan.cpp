#include "api/training_plan.h"

#include "api/machine.h"
#include "base/error.h"
#include "plan/parallel/rank_resources.h"
#include "plan/planner.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

// With less memory, the teacher would read all of its weights for every few tokens.
uint64_t least_teacher_bytes(const Graph& teacher, const PlacementOptions& options, int64_t context,
                             const Machine& machine) {
  const int64_t chunk = std::min<int64_t>(context, 128);
  RuntimeConfig config{.context = context,
                       .threads = process_threads(options, machine),
                       .chunk_tokens = chunk,
                       .logit_rows = std::min<int64_t>(chunk, 48),
                       .piece_bytes = 16 * kKiB,
                       .quantize_activations = options.activations == Activations::automatic};
  config.gpu_workspace = full_speed_gpu_workspace(teacher, config);
  const MemoryProfile profile(teacher, config);
  uint64_t bytes = 0;
  for (const DeviceBudget& device : select_devices(options, machine, 0)) {
    const Placement alone{
        config, {device}, Assignment(teacher.units.size(), UnitPlacement{0, options.offload})};
    bytes = std::max(bytes, alone.arena_layouts(profile).front().total());
  }
  return bytes;
}

Plan plan_teacher(const TrainingPlan::Inputs& inputs, const Plan& student, const Machine& machine) {
  PlacementOptions options{.offload = student.offload,
                           .hardware = inputs.options.hardware,
                           .activations = student.activations,
                           .threads = student.threads};
  for (const DevicePlan& device : student.devices)
    options.max_memory[device.name] = device.budget_bytes - device.total_bytes();
  ModelFiles::State& files = *inputs.teacher;
  return make_plan(*files.graph(), options, {.context = student.context, .scoring = true}, machine,
                   0, files.reporter());
}

void add_teacher(const Plan& teacher, Plan& plan) {
  uint64_t bytes = 0;
  for (size_t i = 0; i < plan.devices.size(); ++i) {
    plan.devices[i].weights_bytes += teacher.devices[i].weights_bytes;
    plan.devices[i].kv_cache_bytes += teacher.devices[i].kv_cache_bytes;
    plan.devices[i].scratch_bytes += teacher.devices[i].scratch_bytes;
    bytes += teacher.devices[i].total_bytes();
  }
  plan.offloaded_bytes += teacher.offloaded_bytes;
  plan.host_overhead_bytes += teacher.host_overhead_bytes;
  plan.predicted_peak_rss_bytes += teacher.predicted_peak_rss_bytes;
  plan.notes.push_back(
      fmt::format("the teacher takes {} of the budgets, and is not in the predicted speed",
                  format_size(bytes)));
}

}  // namespace

TrainingPlan::TrainingPlan(const Inputs& inputs) {
  // Host memory for the data set reader, staged weights and operations in flight.
  constexpr uint64_t kTrainerBytes = 10 * kMiB;
  ModelFiles::State& files = inputs.files;
  const Machine machine = observe_machine(files.reporter());
  const uint64_t program_bytes =
      files.program_bytes() + kTrainerBytes + inputs.workload.input_bytes;
  TrainingConfig training = inputs.training;
  if (inputs.teacher != nullptr) {
    training.teacher_bytes = least_teacher_bytes(*inputs.teacher->graph(), inputs.options,
                                                 inputs.workload.context.value(), machine);
  }
  plan = make_training_plan(inputs.model, inputs.options, inputs.workload, training, machine,
                            program_bytes, files.reporter(), inputs.given);
  if (plan.fits) {
    placement = placement_of(plan, inputs.model);
    placement.config.training =
        TrainingConfig{plan.recomputes, training.has_teacher, training.fsdp_world_size};
    record_placement(inputs.model, placement, program_bytes, plan);
  }
  if (plan.fits && inputs.teacher != nullptr) {
    const Plan theirs = plan_teacher(inputs, plan, machine);
    if (!theirs.fits) throw DoesNotFitError(theirs);
    teacher = placement_of(theirs, *inputs.teacher->graph());
    add_teacher(theirs, plan);
  }
  files.finalize_plan(plan);
}

}  // namespace shardfit
