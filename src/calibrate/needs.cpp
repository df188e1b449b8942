#include "calibrate/needs.h"

#include <algorithm>

#include "calibrate/head_metric.h"
#include "calibrate/solver.h"
#include "calibrate/whole_runs.h"

namespace shardfit {
namespace {

constexpr int64_t kLargestWritingBatch = 32;

/// Tracks the peak memory over all phases of calibration.
class Peak {
 public:
  Peak(const Load& load, const Workplace& place, const Strides& strides)
      : load_(load), place_(place), strides_(strides) {
    for (const Node* lookup : lookups_of(load.model))
      live_width_ += load.model.activations[lookup->output].width;
  }

  void add_block(std::span<const Leg> legs, bool spills) {
    const Graph& model = load_.model;
    const RuntimeConfig sizing = leg_sizing(load_.context, strides_, place_.threads);
    uint64_t results = 0;
    const auto activations = [&] {
      const uint64_t bytes = load_.tokens * live_width_ * sizeof(float);
      needs.activation_bytes = std::max(needs.activation_bytes, bytes);
      return results + (spills ? 0 : bytes) + load_.tokens * sizeof(float);
    };
    for (const Leg& leg : legs) {
      int64_t widest = model.config.hidden;
      for (const ActivationId value : leg.inputs)
        widest = std::max(widest, model.activations[value].width);
      for (const ActivationId value : leg.outputs) {
        widest = std::max(widest, model.activations[value].width);
        live_width_ += model.activations[value].width;
      }
      uint64_t in_hand = sizing.chunk_tokens * widest * sizeof(float);
      for (const Node* step : leg.steps) {
        for (const ParameterId id : step->parameters) in_hand = std::max(in_hand, slab_bytes(id));
      }
      add(activations() + in_hand, leg_bytes(model, leg, sizing, place_.device()));
      for (const ActivationId value : leg.spent) live_width_ -= model.activations[value].width;
      for (const ParameterId id : matrices_of(leg.layers)) results += model.parameters[id].bytes();
      for (const ParameterId id : matrices_of(leg.layers))
        add_solve(id, activations(), load_.has_gptq && feeds_head(leg, model));
    }
  }

  void add_whole_run(int64_t context, int64_t batch) {
    const auto [device, host] =
        whole_run_bytes(load_.model, context, batch, strides_, place_.device(), place_.threads);
    add(host, device);
  }

  void add(uint64_t host, uint64_t device) {
    needs.host_bytes = std::max(needs.host_bytes, host + (place_.gpu ? 0 : device));
    needs.gpu_bytes = std::max(needs.gpu_bytes, place_.gpu ? device : 0);
  }

  Needs needs;

 private:
  // Counts the stored weight, its float32 copy and its `QuantGrid`.
  uint64_t slab_bytes(ParameterId id) const {
    const Matrix whole = load_.model.parameters[id].source().full_matrix();
    return whole.bytes() + whole.rows * whole.columns * 5;
  }

  void add_solve(ParameterId id, uint64_t held, bool has_output_metric) {
    const Parameter& parameter = load_.model.parameters[id];
    const int64_t inputs = parameter.matrix.columns;
    const auto [host, device] =
        Observer::bytes_for(inputs, strides_, place_.device().kind, place_.threads);
    uint64_t solving = slab_bytes(id) + place_.threads * solver_thread_bytes(inputs);
    if (has_output_metric) {
      const int64_t outputs = parameter.matrix.rows;
      const auto observer =
          Observer::bytes_for(outputs, strides_, place_.device().kind, place_.threads);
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
    add(held + host + solving + 2 * slab_bytes(id) +
            load_.tokens * load_.model.config.routing.top_k * 32,
        device);
  }

  const Load& load_;
  const Workplace& place_;
  Strides strides_;
  int64_t live_width_ = 0;  // Total width of the live activation stores.
};

}  // namespace

Needs needs_of(const Load& load, const Workplace& place) {
  const std::pair<Strides, bool> ways[] = {
      {{}, false}, {{}, place.offload}, {{32, 48}, place.offload}};
  Needs needs;
  for (const auto& [strides, spills] : ways) {
    Peak peak(load, place, strides);
    for (const std::vector<Leg>& legs : load.legs) peak.add_block(legs, spills);
    peak.add(place.threads * load.writer_thread_bytes, 0);
    peak.add_whole_run(std::min(load.context, TextWanted::kHeldOutLength), 1);
    peak.add_whole_run(std::min(load.context, TextWanted::kWrittenHeldOutLength),
                       TextWanted::kWrittenHeldOutCount);
    int64_t batch = std::min(load.written_samples, kLargestWritingBatch);
    for (;; batch /= 2) {
      Peak writing = peak;
      if (batch > 0) writing.add_whole_run(load.context, batch);
      needs = writing.needs;
      if (batch <= 1 || needs.fits(place)) break;
    }
    needs.strides = strides;
    needs.spills = spills;
    needs.writing_batch = std::max<int64_t>(batch, 1);
    if (needs.fits(place)) break;
  }
  return needs;
}

}  // namespace shardfit
