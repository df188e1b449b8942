#include "compress/calibration/calibration_plan.h"

#include <algorithm>

#include "compress/calibration/full_model.h"
#include "compress/calibration/lm_head_hessian.h"
#include "compress/calibration/solver.h"

namespace shardfit {
namespace {

constexpr int64_t kMaxGenerationBatch = 32;

/// Tracks the peak memory over all phases of calibration.
class PeakMemory {
 public:
  PeakMemory(const CalibrationWorkload& workload, const CalibrationResources& resources,
             const BatchSizes& batch_sizes)
      : workload_(workload), resources_(resources), batch_sizes_(batch_sizes) {
    for (const Node* embedding : embedding_nodes(workload.model))
      live_width_ += workload.model.activations[embedding->output].width;
  }

  void add_block(std::span<const Subgraph> subgraphs, bool spills_to_disk) {
    const Graph& model = workload_.model;
    const RuntimeConfig runtime_config =
        subgraph_runtime_config(workload_.context, batch_sizes_, resources_.threads);
    uint64_t results = 0;
    const auto activations = [&] {
      const uint64_t bytes = workload_.tokens * live_width_ * sizeof(float);
      plan.activation_bytes = std::max(plan.activation_bytes, bytes);
      return results + (spills_to_disk ? 0 : bytes) + workload_.tokens * sizeof(float);
    };
    for (const Subgraph& subgraph : subgraphs) {
      int64_t widest = model.config.hidden;
      for (const ActivationId activation : subgraph.inputs)
        widest = std::max(widest, model.activations[activation].width);
      for (const ActivationId activation : subgraph.outputs) {
        widest = std::max(widest, model.activations[activation].width);
        live_width_ += model.activations[activation].width;
      }
      uint64_t temporary_bytes = runtime_config.chunk_tokens * widest * sizeof(float);
      for (const Node* node : subgraph.nodes) {
        for (const ParameterId id : node->parameters)
          temporary_bytes = std::max(temporary_bytes, entry_bytes(id));
      }
      add(activations() + temporary_bytes,
          subgraph_bytes(model, subgraph, runtime_config, resources_.device()));
      for (const ActivationId activation : subgraph.freed)
        live_width_ -= model.activations[activation].width;
      for (const ParameterId id : weight_ids_of(subgraph.layers))
        results += model.parameters[id].bytes();
      for (const ParameterId id : weight_ids_of(subgraph.layers))
        add_solve(id, activations(), workload_.has_gptq && feeds_lm_head(subgraph, model));
    }
  }

  void add_full_model_run(int64_t context, int64_t batch) {
    const auto [device, host] = full_model_run_bytes(workload_.model, context, batch, batch_sizes_,
                                                     resources_.device(), resources_.threads);
    add(host, device);
  }

  void add(uint64_t host, uint64_t device) {
    plan.host_bytes = std::max(plan.host_bytes, host + (resources_.gpu ? 0 : device));
    plan.gpu_bytes = std::max(plan.gpu_bytes, resources_.gpu ? device : 0);
  }

  CalibrationPlan plan;

 private:
  // Counts the stored weight, its float32 copy and its `QuantGrid`.
  uint64_t entry_bytes(ParameterId id) const {
    const Matrix whole = workload_.model.parameters[id].source().full_matrix();
    return whole.bytes() + whole.rows * whole.columns * 5;
  }

  void add_solve(ParameterId id, uint64_t held, bool has_output_hessian) {
    const Parameter& parameter = workload_.model.parameters[id];
    const int64_t inputs = parameter.matrix.columns;
    const auto [host, device] = InputObserver::bytes_for(
        inputs, batch_sizes_, resources_.device().kind, resources_.threads);
    uint64_t solving = entry_bytes(id) + resources_.threads * solver_thread_bytes(inputs);
    if (has_output_hessian) {
      const int64_t outputs = parameter.matrix.rows;
      const auto observer = InputObserver::bytes_for(outputs, batch_sizes_,
                                                     resources_.device().kind, resources_.threads);
      add(held + observer.first, observer.second);
      held += outputs * outputs * sizeof(float);
      solving += outputs * inputs * sizeof(float);
    }
    if (parameter.count() == 1) {
      add(held + host, device);
      return add(held + inputs * inputs * sizeof(float) + solving, 0);
    }
    // One observer serves all experts. The gate and up weights stay loaded to compute the inputs of
    // the down projection.
    add(held + host + solving + 2 * entry_bytes(id) +
            workload_.tokens * workload_.model.config.routing.top_k * 32,
        device);
  }

  const CalibrationWorkload& workload_;
  const CalibrationResources& resources_;
  BatchSizes batch_sizes_;
  int64_t live_width_ = 0;  // Total width of the live activation stores.
};

}  // namespace

CalibrationPlan make_calibration_plan(const CalibrationWorkload& workload,
                                      const CalibrationResources& resources) {
  const std::pair<BatchSizes, bool> candidates[] = {
      {{}, false}, {{}, resources.offload}, {{32, 48}, resources.offload}};
  CalibrationPlan plan;
  for (const auto& [batch_sizes, spills_to_disk] : candidates) {
    PeakMemory peak(workload, resources, batch_sizes);
    for (const std::vector<Subgraph>& subgraphs : workload.subgraphs)
      peak.add_block(subgraphs, spills_to_disk);
    peak.add(resources.threads * workload.writer_thread_bytes, 0);
    peak.add_full_model_run(std::min(workload.context, SampleSpec::kHeldOutLength), 1);
    peak.add_full_model_run(std::min(workload.context, SampleSpec::kGeneratedHeldOutLength),
                            SampleSpec::kGeneratedHeldOutCount);
    int64_t batch = std::min(workload.generated_samples, kMaxGenerationBatch);
    for (;; batch /= 2) {
      PeakMemory with_generation = peak;
      if (batch > 0) with_generation.add_full_model_run(workload.context, batch);
      plan = with_generation.plan;
      if (batch <= 1 || plan.fits(resources)) break;
    }
    plan.batch_sizes = batch_sizes;
    plan.spills_to_disk = spills_to_disk;
    plan.generation_batch = std::max<int64_t>(batch, 1);
    if (plan.fits(resources)) break;
  }
  return plan;
}

}  // namespace shardfit
