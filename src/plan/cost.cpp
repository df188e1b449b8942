#include "plan/cost.h"

#include <algorithm>
#include <cmath>

#include "plan/lifetimes.h"

namespace shardfit {
namespace {

// The cost of a system call. Read-ahead hides the disk's latency.
constexpr double kReadLatency = 2e-6;
constexpr double kCopyLatency = 10e-6;
constexpr int64_t kPromptTokens = 512;
constexpr int64_t kAnswerTokens = 256;

std::pair<int64_t, int64_t> usual_request(int64_t context) {
  const int64_t answer = std::clamp<int64_t>(context / 3, 1, kAnswerTokens);
  return {std::clamp<int64_t>(context - answer, 1, kPromptTokens), answer};
}

}  // namespace

CostModel::CostModel(const Graph& model, const Hardware& hardware, const Wiring& wiring)
    : hardware_(hardware),
      has_head_(!model.units[model.final_norm()].starts_with<node::Send>()),
      trains_in_full_(model.is_full_finetune()) {
  const std::vector<std::vector<ActivationId>> carried = live_in_activations(model);
  for (const PlacementUnit& unit : model.units) {
    UnitWork& work = units_.emplace_back(UnitWork{.is_table = unit.is_embedding()});
    for (const ActivationId value : carried[units_.size() - 1]) {
      work.carried_bytes += static_cast<double>(model.activations[value].width * sizeof(float));
      ++work.carried_values;
    }
    for (const Node& step : unit.nodes) {
      const auto exchange = [&](const Wire& wire, double times) {
        const int64_t width = model.activations[step.inputs.front()].width;
        work.wire_latency += wire.latency;
        work.wire_seconds +=
            times * static_cast<double>(width * sizeof(float)) / wire.bytes_per_second;
      };
      if (std::holds_alternative<node::Send>(step.kind)) exchange(wiring.onward, 1);
      if (std::holds_alternative<node::AllReduce>(step.kind)) {
        exchange(wiring.group, 2 - 2.0 / wiring.group_size);
      }
      const bool chooses = std::holds_alternative<node::MoeFfn>(step.kind);
      for (const ParameterId id : step.parameters) {
        const Parameter& parameter = model.parameters[id];
        const Matrix& matrix = parameter.matrix;
        // A rank runs only those of the top-k experts that it holds. In MLA, two per-head matmuls
        // share one weight.
        const double uses =
            chooses ? static_cast<double>(chosen_experts(model, step) * parameter.count()) /
                          static_cast<double>(parameter.sources->size())
            : step.is<node::PerHeadMatmul>() ? 0.5
                                             : 1;
        const auto bytes = static_cast<double>(matrix.bytes());
        work.bytes += work.is_table ? bytes / static_cast<double>(matrix.rows) : uses * bytes;
        if (work.is_table) continue;
        work.parameters += uses * static_cast<double>(matrix.rows * matrix.columns);
        if (!chooses) continue;
        work.experts = static_cast<double>(parameter.count());
        work.expert_bytes += work.experts * bytes;
      }
    }
  }
}

// An embedding reads only the rows of its tokens. All experts are assumed to be equally likely.
double CostModel::UnitWork::bytes_for(double tokens) const {
  if (is_table) return tokens * bytes;
  if (experts == 0 || tokens == 1) return bytes;
  return expert_bytes * (1 - std::pow(std::max(0.0, 1 - bytes / expert_bytes), tokens));
}

double CostModel::decode_step_bytes(int64_t batch) const {
  double bytes = 0;
  for (const UnitWork& work : units_) {
    if (!work.is_table) bytes += work.bytes_for(static_cast<double>(batch));
  }
  return bytes;
}

double CostModel::miss_rate(const Placement& placement, Phase phase, int runner) const {
  if (placement.expert_caches.empty()) return 1;
  double streamed = 1;
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    const Home& home = placement.homes[unit];
    if (home.runner(phase) == runner && home.store() != runner) {
      streamed += units_[unit].expert_bytes;
    }
  }
  return std::max(0.0, 1 - static_cast<double>(placement.expert_caches[runner]) / streamed);
}

double CostModel::fetch_seconds(const Placement& placement, const Home& home, int runner,
                                double bytes, double reads) const {
  const DeviceName& device = placement.devices[runner].name;
  const double disk =
      home.streamed ? bytes / hardware_.disk_bytes_per_second() + reads * kReadLatency : 0;
  if (home.streamed && device.is_host()) return disk;
  const DeviceName host = home.streamed ? DeviceName() : placement.devices[home.store()].name;
  return std::max(disk,
                  bytes / hardware_.link_bytes_per_second(host, device) + reads * kCopyLatency);
}

double CostModel::forward_seconds(const Placement& placement, Phase phase, int64_t tokens,
                                  int64_t outputs) const {
  const Sizing& sizing = placement.sizing;
  const auto piece_bytes = static_cast<double>(std::max<uint64_t>(sizing.piece_bytes, 1));
  // Only the last pipeline stage has a final norm and an LM head.
  const size_t body_count = units_.size() - (has_head_ ? 2 : 0);
  const size_t unit_count = outputs == 0 ? body_count : units_.size();
  struct Runner {
    Speed speed;
    double miss_rate = 1;
  };
  std::vector<Runner> runners;
  runners.reserve(placement.devices.size());
  for (int i = 0; i < std::ssize(placement.devices); ++i) {
    runners.push_back({hardware_.speed(placement.devices[i].name, sizing.threads),
                       miss_rate(placement, phase, i)});
  }

  double seconds = 0;
  for (size_t index = 0; index < unit_count; ++index) {
    const UnitWork& unit = units_[index];
    const Home home = placement.homes[index];
    const int runner = home.runner(phase);
    const auto rows = static_cast<double>(index < body_count ? tokens : outputs);
    const DeviceName& device = placement.devices[runner].name;
    if (const int before = placement.homes[index == 0 ? 0 : index - 1].runner(phase);
        before != runner) {
      const double link = hardware_.link_bytes_per_second(placement.devices[before].name, device);
      seconds += unit.carried_values * kCopyLatency + rows * unit.carried_bytes / link;
    }
    const Speed& speed = runners[runner].speed;
    const double bytes = unit.bytes_for(rows);
    const double work =
        bytes / speed.read_bytes_per_second + 2 * rows * unit.parameters / speed.flops;
    double fetch = 0;
    if (home.store() != runner && unit.experts > 0) {
      const double missed = bytes * runners[runner].miss_rate;
      fetch =
          fetch_seconds(placement, home, runner, missed, missed / unit.expert_bytes * unit.experts);
      // The host must first read which experts the router chose.
      seconds += kCopyLatency;
    } else if (home.store() != runner) {
      fetch = fetch_seconds(placement, home, runner, bytes,
                            unit.is_table ? rows : std::ceil(bytes / piece_bytes));
    }
    seconds += unit.wire_latency + rows * unit.wire_seconds;
    seconds += device.is_host() ? work + fetch : std::max(work, fetch);
  }
  return seconds;
}

int64_t CostModel::least_prefill_tokens(const Placement& placement) const {
  int64_t too_few = 1;
  int64_t enough = placement.sizing.chunk_tokens + 1;
  while (enough - too_few > 1) {
    const int64_t tokens = (too_few + enough) / 2;
    const bool faster = forward_seconds(placement, Phase::prefill, tokens, 1) <
                        forward_seconds(placement, Phase::decode, tokens, 1);
    (faster ? enough : too_few) = tokens;
  }
  return enough;
}

double CostModel::seconds_in_chunks(const Placement& placement, int64_t tokens,
                                    int64_t outputs) const {
  const auto seconds = [&](int64_t calls, int64_t tokens_each, int64_t outputs_each) {
    if (calls == 0) return 0.0;
    const Phase phase = placement.sizing.phase_of(tokens_each);
    return static_cast<double>(calls) *
           forward_seconds(placement, phase, tokens_each, outputs_each);
  };
  const int64_t chunk = std::min(placement.sizing.chunk_tokens, tokens);
  const int64_t calls = ceil_div(tokens, chunk);
  const int64_t with_head = std::min(calls, outputs);
  const int64_t last = tokens - (calls - 1) * chunk;
  const int64_t wanted = std::min(chunk, ceil_div(outputs, with_head));
  return seconds(calls - with_head, chunk, 0) + seconds(with_head - 1, chunk, wanted) +
         seconds(1, last, std::min(last, wanted));
}

double CostModel::training_seconds(const Placement& placement) const {
  const Sizing& sizing = placement.sizing;
  const int64_t tokens = sizing.chunk_tokens;
  const double passes =
      2 + (sizing.training.value().recomputes ? 1 : 0) + (trains_in_full_ ? 1 : 0);
  // The LM head's weight is read again for each window of logits.
  const DeviceName& last = placement.devices[placement.homes.back().device].name;
  const double reading =
      units_.back().bytes / hardware_.speed(last, sizing.threads).read_bytes_per_second;
  return passes * (forward_seconds(placement, Phase::prefill, tokens, tokens) +
                   static_cast<double>(ceil_div(tokens, sizing.logit_rows) - 1) * reading);
}

double CostModel::request_seconds(const Placement& placement) const {
  const Sizing& sizing = placement.sizing;
  if (sizing.training) return training_seconds(placement);
  const auto [prompt, answer] = usual_request(sizing.context);
  return seconds_in_chunks(placement, prompt * sizing.batch, sizing.batch) +
         static_cast<double>(answer) * seconds_in_chunks(placement, sizing.batch, sizing.batch);
}

Timing CostModel::timing(const Placement& placement) const {
  const auto [prompt, answer] = usual_request(placement.sizing.context);
  const auto tokens = static_cast<double>((prompt + answer) * placement.sizing.batch);
  return {request_seconds(placement) / tokens, 1 / decoded_tokens_per_second(placement)};
}

double CostModel::decoded_tokens_per_second(const Placement& placement) const {
  if (placement.sizing.training) {
    return static_cast<double>(placement.sizing.chunk_tokens) / training_seconds(placement);
  }
  const int64_t batch = placement.sizing.batch;
  return static_cast<double>(batch) / seconds_in_chunks(placement, batch, batch);
}

}  // namespace shardfit
