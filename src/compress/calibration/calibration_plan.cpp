#include "compress/calibration/calibration_plan.h"

#include "compress/calibration/layer_compressor.h"
#include "compress/calibration/lm_head_hessian.h"
#include "compress/calibration/quant_grid.h"
#include "compress/calibration/samples.h"
#include "compress/calibration/solver.h"
#include "plan/memory/staging.h"
#include "quant/quantize.h"

namespace shardfit {
namespace {

constexpr int64_t kMaxGenerationBatch = 32;
constexpr DeviceName kHost;

bool follows_device_map(const CalibrationResources& resources) {
  return resources.options.device_map != "auto";
}

// Rows of logits and probabilities for sampling and scoring.
uint64_t logit_buffer_bytes(const Graph& model) {
  return 6 * model.config.vocabulary * sizeof(float);
}

/// Returns a request for a run of the whole model, with `bytes_on` each GPU and on the host.
template <typename Bytes>
PlanRequest full_model_request(std::shared_ptr<const Graph> model, const FullModelRun& run,
                               const CalibrationPlan& plan, const Bytes& bytes_on) {
  const CalibrationResources& resources = plan.resources;
  const PlacementOptions& given = resources.options;
  PlanRequest request{
      .graph = std::move(model),
      .options = {.device_map = given.device_map,
                  .hardware = given.hardware,
                  .context = run.context,
                  .batch = run.batch,
                  .activations = given.activations,
                  .kv_cache = given.kv_cache,
                  .threads = resources.threads},
      .workload = {.scoring = run.scoring},
      .min_chunk_tokens = run.batch,
      .max_chunk_tokens = run.scoring ? plan.batch_sizes.forward_tokens : run.batch};
  const uint64_t buffers =
      logit_buffer_bytes(*request.graph) + Staging(*request.graph, resources.threads).total_bytes;
  // A budget of 0 would rule the host out.
  const uint64_t host_bytes = std::max(bytes_on(kHost), buffers + kMiB) - buffers;
  const DeviceBudget& host = plan.memory.budget(kHost);
  std::map<std::string, uint64_t>& budgets = request.options.max_memory;
  for (const DeviceBudget& device : resources.devices) {
    if (!device.name.is_host()) {
      budgets[device.name.text()] = bytes_on(device.name);
    } else if (follows_device_map(resources)) {
      const double share =
          static_cast<double>(device.bytes + 1) / static_cast<double>(host.bytes + 1);
      budgets[device.name.text()] = static_cast<uint64_t>(share * static_cast<double>(host_bytes));
    } else if (budgets.empty()) {
      // Beside a GPU the CPU runs nothing. Generated text would depend on the GPU's free memory.
      budgets[host.name.text()] = host_bytes;
    }
  }
  return request;
}

/// Returns the buffers through which a subgraph's changed weights, inputs and outputs pass.
Buffers buffers_beside(const ExtractedGraph& part, const CalibrationPlan& plan,
                       uint64_t held_bytes) {
  uint64_t in_transit = 0;
  for (const Parameter& parameter : part.graph.parameters) {
    if (!parameter.override_bytes) continue;
    const Matrix& matrix = parameter.matrix;
    const uint64_t floats = is_quantized(matrix.encoding) ? 0 : matrix.rows * matrix.columns;
    in_transit = std::max(in_transit, matrix.bytes() + floats * sizeof(float));
  }
  for (const Activation& activation : part.graph.activations) {
    if (plan.resources.devices.front().name.is_host()) break;
    in_transit =
        std::max(in_transit, plan.subgraph_config.chunk_tokens * activation.width * sizeof(float));
  }
  return {{kHost, held_bytes + in_transit}};
}

/// Follows the steps of `Calibrator`, and counts what each holds.
class StepCounter {
 public:
  StepCounter(const CalibrationWorkload& workload, CalibrationPlan& plan)
      : workload_(workload),
        model_(*workload.model),
        plan_(plan),
        threads_(plan.resources.threads) {}

  void add_block(std::span<const Subgraph> subgraphs) {
    BlockWeights weights(model_, workload_.selection, {});
    result_bytes_ = 0;
    for (const Subgraph& subgraph : subgraphs) {
      for (const ActivationId id : subgraph.outputs) stored_width_ += model_.activations[id].width;
      plan_.activation_bytes = std::max(plan_.activation_bytes, activation_bytes());
      ExtractedGraph part =
          extract_subgraph(model_, subgraph.nodes, subgraph.inputs, subgraph.outputs);
      if (workload_.schemes_may_change) add_forward(part);
      weights.override_parameters(part, true);
      add_forward(part);
      for (const ActivationId id : subgraph.freed) stored_width_ -= model_.activations[id].width;
      for (const ParameterId id : weight_ids_of(subgraph.layers))
        add_compression(subgraph, id, weights);
    }
  }

  // The model keeps as many weights resident as fit in the memory that other steps need anyway.
  void add_full_model(const FullModelRun& run) {
    const auto planned = [&](uint64_t host_bytes) {
      PlanRequest request =
          full_model_request(workload_.model, run, plan_, [&](const DeviceName& device) {
            return device.is_host() ? host_bytes : plan_.memory.budget(device).bytes;
          });
      request.min_chunk_tokens = request.max_chunk_tokens;
      return plan_graph(request, {}, {}).placement;
    };
    const Buffers buffers = {{kHost, logit_buffer_bytes(model_)}};
    PeakMemory least(plan_.resources.devices);
    least.add(model_, planned(0), buffers);
    // This is room to stream in pieces of full size, and to check compressed weights on load.
    const uint64_t useful = least.peak(kHost) + 4 * kMiB * threads_;
    const uint64_t host_bytes =
        std::min(plan_.memory.budget(kHost).bytes, std::max(plan_.memory.peak(kHost), useful));
    plan_.memory.add(model_, planned(host_bytes), buffers);
  }

 private:
  uint64_t activation_bytes() const { return workload_.tokens * stored_width_ * sizeof(float); }
  uint64_t held_bytes() const {
    return result_bytes_ + (plan_.spills_to_disk ? 0 : activation_bytes());
  }

  void add_forward(const ExtractedGraph& part) {
    plan_.memory.add(part.graph, plan_.place(part, held_bytes()),
                     buffers_beside(part, plan_, held_bytes()));
  }

  void add_observer(int64_t width, const DeviceName& device, uint64_t beside) {
    const auto [on_host, on_device] =
        InputObserver::bytes_for(width, plan_.batch_sizes, device.kind, threads_);
    Buffers buffers = {{kHost, held_bytes() + on_host + beside}};
    buffers[device] += on_device;
    plan_.memory.add(buffers);
  }

  // The weight is held as floats, with either its stored form or its grid and the solver's panels.
  // With a Hessian of the outputs, the solver also holds the rounding errors of all rows.
  uint64_t solver_bytes(const WeightEntry& entry, bool has_output_hessian) const {
    const uint64_t floats = entry.outputs * entry.inputs * sizeof(float);
    uint64_t stored = entry.stored.bytes;
    uint64_t solving =
        threads_ * solver_thread_bytes(entry.inputs) + (has_output_hessian ? floats : 0);
    if (entry.conversion->scheme) {
      const Matrix matrix = entry.quantized();
      stored += threads_ * quantize_thread_bytes(matrix);
      solving += matrix.rows * matrix.groups() * sizeof(QuantGrid::QuantParams);
    }
    return floats + std::max(stored, solving);
  }

  void add_compression(const Subgraph& subgraph, ParameterId id, BlockWeights& weights) {
    const Node& layer = *subgraph.layers.front();
    const DeviceName device = plan_.device_of(layer, model_);
    bool has_hessian = false;
    uint64_t results = 0;
    for (int64_t expert = 0; expert < model_.parameters[id].count(); ++expert) {
      WeightEntry* const entry = &weights.entry_of(id, expert);
      has_hessian |= LayerCompressor::wants_hessian({&entry, 1});
      // A fused matrix is counted with the first of its parameters.
      if (model_.parameters[id].source(expert).rows_before > 0) continue;
      const bool shrinks = entry->conversion->scheme && !workload_.schemes_may_change;
      results += shrinks ? entry->quantized().bytes() : entry->stored.bytes;
    }
    const WeightEntry& entry = weights.entry_of(id);
    const int64_t width = has_hessian ? entry.inputs : 1;
    const uint64_t floats = entry.outputs * entry.inputs * sizeof(float);
    const uint64_t rows_in_flight = 64 * entry.inputs * sizeof(float);
    const bool has_output_hessian = entry.recipe().gptq && feeds_lm_head(subgraph, model_);
    const uint64_t solving = solver_bytes(entry, has_output_hessian);

    if (layer.is<node::MoeFfn>()) {
      // One observer serves all experts. The gate and up weights are held to compute down's inputs.
      const uint64_t routing = workload_.tokens * model_.config.routing.top_k * 32;
      result_bytes_ += results;
      return add_observer(
          width, device,
          routing + rows_in_flight + std::max(solving, 2 * floats + entry.stored.bytes));
    }
    uint64_t output_hessian = 0;
    if (has_output_hessian) {
      add_observer(entry.outputs, device, 0);
      output_hessian = entry.outputs * entry.outputs * sizeof(float);
    }
    add_observer(width, device, output_hessian + rows_in_flight);
    result_bytes_ += results;
    plan_.memory.add(
        {{kHost, held_bytes() + output_hessian + width * width * sizeof(float) + solving}});
  }

  const CalibrationWorkload& workload_;
  const Graph& model_;
  CalibrationPlan& plan_;
  int threads_;
  int64_t stored_width_ = 0;  // Floats per token, in all activation stores.
  uint64_t result_bytes_ = 0;
};

// With `auto`, every block runs on the first GPU, or else on the host. Blocks are compressed one
// after another, so a second device would add no speed.
std::vector<DeviceName> choose_unit_devices(const CalibrationWorkload& workload,
                                            const CalibrationPlan& plan, const Reporter& reporter) {
  if (!follows_device_map(plan.resources))
    return {workload.model->units.size(),
            plan.memory.budget(plan.resources.devices.front().name).name};
  const auto whole_budget = [&](const DeviceName& device) {
    return plan.memory.budget(device).bytes;
  };
  const Placement placement =
      plan_graph(
          full_model_request(workload.model, {workload.context, 1, true}, plan, whole_budget), {},
          reporter)
          .placement;
  std::vector<DeviceName> names;
  for (const UnitPlacement& unit : placement.units)
    names.push_back(placement.devices[unit.device_for(Phase::prefill)].name);
  return names;
}

CalibrationPlan counted(CalibrationPlan plan, const CalibrationWorkload& workload) {
  const CalibrationResources& resources = plan.resources;
  plan.subgraph_config = {
      .context = workload.context,
      .threads = resources.threads,
      .chunk_tokens = std::min(workload.context, plan.batch_sizes.forward_tokens),
      .quantize_activations = resources.options.activations == Activations::automatic};
  StepCounter counter(workload, plan);
  for (const std::vector<Subgraph>& block : workload.subgraphs) counter.add_block(block);
  plan.memory.add({{kHost, resources.threads * workload.writer_thread_bytes}});
  counter.add_full_model({std::min(workload.context, SampleSpec::kHeldOutLength), 1, true});
  counter.add_full_model(
      {std::clamp<int64_t>(workload.context, 2, SampleSpec::kGeneratedHeldOutLength),
       SampleSpec::kGeneratedHeldOutCount});

  const PeakMemory without_generation = plan.memory;
  const std::optional<int64_t> given = resources.options.batch;
  for (int64_t batch = std::min(workload.generated_samples, given.value_or(kMaxGenerationBatch));
       batch > 0; batch /= 2) {
    plan.memory = without_generation;
    plan.generation_batch = batch;
    counter.add_full_model({workload.context, batch});
    if (given || plan.memory.fits()) break;
  }
  return plan;
}

}  // namespace

CalibrationPlan CalibrationPlan::make(const CalibrationWorkload& workload,
                                      const CalibrationResources& resources,
                                      const Reporter& reporter) {
  CalibrationPlan settings{resources};
  settings.unit_devices = choose_unit_devices(workload, settings, reporter);
  if (CalibrationPlan plan = counted(settings, workload); plan.memory.fits()) return plan;
  settings.spills_to_disk = resources.options.offload;
  if (CalibrationPlan plan = counted(settings, workload); plan.memory.fits()) return plan;
  settings.batch_sizes = {32, 48};
  return counted(settings, workload);
}

DeviceName CalibrationPlan::device_of(const Node& node, const Graph& model) const {
  const auto holds_node = [&](const PlacementUnit& unit) {
    return std::ranges::count(unit.nodes, node.output, &Node::output) > 0;
  };
  return unit_devices[std::ranges::find_if(model.units, holds_node) - model.units.begin()];
}

Placement CalibrationPlan::place(const ExtractedGraph& part, uint64_t held_bytes) const {
  std::vector<DeviceName> devices;
  for (const int unit : part.unit_origins) devices.push_back(unit_devices[unit]);
  return memory.place(part.graph, subgraph_config, devices, resources.options.offload,
                      buffers_beside(part, *this, held_bytes));
}

ExecutionPlan CalibrationPlan::plan_full_model(std::shared_ptr<const Graph> model,
                                               const FullModelRun& run) const {
  const auto counted_bytes = [&](const DeviceName& device) { return memory.peak(device); };
  return plan_graph(full_model_request(std::move(model), run, *this, counted_bytes), {}, {});
}

}  // namespace shardfit
