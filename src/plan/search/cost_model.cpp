#include "plan/search/cost_model.h"

#include <algorithm>
#include <cmath>

#include "model/passes/substitute.h"
#include "plan/search/bisect.h"

namespace shardfit {
namespace {

// The cost of a system call. Read-ahead hides the disk's latency.
constexpr double kReadLatency = 2e-6;
constexpr double kCopyLatency = 10e-6;
constexpr int64_t kPromptTokens = 512;
constexpr int64_t kAnswerTokens = 256;
constexpr double kSubstituteAcceptance = 0.85;
constexpr double kQuantizedBytesPerThread = 4e8;  // In each second.

std::pair<int64_t, int64_t> typical_request(int64_t context) {
  const int64_t answer = std::clamp<int64_t>(context / 3, 1, kAnswerTokens);
  return {std::clamp<int64_t>(context - answer, 1, kPromptTokens), answer};
}

}  // namespace

double time_per_drafted_token(double step, double per_draft, double acceptance,
                              int64_t max_drafts) {
  double best = step;
  double tokens = 1;
  for (int64_t drafts = 1; drafts <= max_drafts; ++drafts) {
    tokens += std::pow(acceptance, drafts);
    best = std::min(best, (step + static_cast<double>(drafts) * per_draft) / tokens);
  }
  return best;
}

double quantizing_seconds(const Graph& model, int threads) {
  double bytes = 0;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.scheme)
      bytes += static_cast<double>(parameter.count() * parameter.source().matrix.bytes());
  }
  return bytes / (kQuantizedBytesPerThread * threads);
}

CostModel::CostModel(const Graph& model, const Hardware& hardware, const RankLinks& links)
    : hardware_(hardware),
      has_lm_head_(!model.units[model.final_norm()].starts_with<node::Send>()),
      is_full_finetune_(model.is_full_finetune()) {
  const std::vector<std::vector<ActivationId>> carried = live_in_activations(model);
  for (const PlacementUnit& unit : model.units) {
    UnitWork& work = units_.emplace_back(UnitWork{.is_embedding = unit.is_embedding()});
    for (const ActivationId activation : carried[units_.size() - 1]) {
      work.carried_bytes +=
          static_cast<double>(model.activations[activation].width * sizeof(float));
      ++work.carried_count;
    }
    for (const Node& node : unit.nodes) {
      const auto add_communication = [&](const LinkSpeed& link, double times) {
        const int64_t width = model.activations[node.inputs.front()].width;
        work.comm_latency += link.latency;
        work.comm_seconds +=
            times * static_cast<double>(width * sizeof(float)) / link.bytes_per_second;
      };
      if (node.is<node::Send>()) add_communication(links.next_stage, 1);
      if (node.is<node::AllReduce>()) add_communication(links.group, 2 - 2.0 / links.group_size);
      const bool is_moe = node.is<node::MoeFfn>();
      for (const ParameterId id : node.parameters) {
        const Parameter& parameter = model.parameters[id];
        const Matrix& matrix = parameter.matrix;
        // A rank runs only those of the top-k experts that it holds. In MLA, two per-head matmuls
        // share one weight.
        const double uses = is_moe
                                ? static_cast<double>(top_k_of(model, node) * parameter.count()) /
                                      static_cast<double>(parameter.sources->size())
                            : node.is<node::PerHeadMatmul>() ? 0.5
                                                             : 1;
        const auto bytes = static_cast<double>(matrix.bytes());
        work.bytes += work.is_embedding ? bytes / static_cast<double>(matrix.rows) : uses * bytes;
        if (work.is_embedding) continue;
        work.substitute_bytes += uses * static_cast<double>(substitute_matrix(parameter).bytes());
        work.parameters += uses * static_cast<double>(matrix.rows * matrix.columns);
        if (!is_moe) continue;
        work.experts = static_cast<double>(parameter.count());
        work.expert_bytes += work.experts * bytes;
      }
    }
  }
}

// An embedding reads only the rows of its tokens. All experts are assumed to be equally likely.
double CostModel::UnitWork::bytes_for(double tokens) const {
  if (is_embedding) return tokens * bytes;
  if (experts == 0 || tokens == 1) return bytes;
  return expert_bytes * (1 - std::pow(std::max(0.0, 1 - bytes / expert_bytes), tokens));
}

double CostModel::decode_step_bytes(int64_t batch) const {
  double bytes = 0;
  for (const UnitWork& work : units_) {
    if (!work.is_embedding) bytes += work.bytes_for(static_cast<double>(batch));
  }
  return bytes;
}

double CostModel::miss_rate(const Placement& placement, Phase phase, int device_index) const {
  if (placement.expert_caches.empty()) return 1;
  double streamed = 1;
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    const UnitPlacement& unit_placement = placement.units[unit];
    if (unit_placement.device_for(phase) == device_index &&
        unit_placement.stored_on() != device_index) {
      streamed += units_[unit].expert_bytes;
    }
  }
  return std::max(0.0, 1 - static_cast<double>(placement.expert_caches[device_index]) / streamed);
}

double CostModel::fetch_seconds(const Placement& placement, const UnitPlacement& unit_placement,
                                int device_index, double bytes, double reads) const {
  const DeviceName& device = placement.devices[device_index].name;
  const double disk = unit_placement.streamed
                          ? bytes / hardware_.disk_bytes_per_second() + reads * kReadLatency
                          : 0;
  if (unit_placement.streamed && device.is_host()) return disk;
  const DeviceName host =
      unit_placement.streamed ? DeviceName() : placement.devices[unit_placement.stored_on()].name;
  return std::max(disk,
                  bytes / hardware_.link_bytes_per_second(host, device) + reads * kCopyLatency);
}

double CostModel::forward_seconds(const Placement& placement, Phase phase, int64_t tokens,
                                  int64_t outputs) const {
  const RuntimeConfig& config = placement.config;
  const auto piece_bytes = static_cast<double>(std::max<uint64_t>(config.piece_bytes, 1));
  // Only the last pipeline stage has a final norm and an LM head.
  const size_t body_count = units_.size() - (has_lm_head_ ? 2 : 0);
  const size_t unit_count = outputs == 0 ? body_count : units_.size();
  struct DeviceState {
    DeviceSpeed speed;
    double miss_rate = 1;
  };
  std::vector<DeviceState> device_states;
  device_states.reserve(placement.devices.size());
  for (int i = 0; i < std::ssize(placement.devices); ++i) {
    device_states.push_back({hardware_.speed(placement.devices[i].name, config.threads),
                             miss_rate(placement, phase, i)});
  }

  double seconds = 0;
  for (size_t index = 0; index < unit_count; ++index) {
    const UnitWork& unit = units_[index];
    const UnitPlacement unit_placement = placement.units[index];
    const int device_index = unit_placement.device_for(phase);
    const auto rows = static_cast<double>(index < body_count ? tokens : outputs);
    const DeviceName& device = placement.devices[device_index].name;
    if (const int before = placement.units[index == 0 ? 0 : index - 1].device_for(phase);
        before != device_index) {
      const double link = hardware_.link_bytes_per_second(placement.devices[before].name, device);
      seconds += unit.carried_count * kCopyLatency + rows * unit.carried_bytes / link;
    }
    const DeviceSpeed& speed = device_states[device_index].speed;
    const bool is_substituted = phase == Phase::draft && unit.substitute_bytes > 0 &&
                                config.substitutes_for(unit_placement);
    const bool is_fetched = unit_placement.stored_on() != device_index && !is_substituted;
    const double bytes =
        unit.bytes_for(rows) * (is_substituted ? unit.substitute_bytes / unit.bytes : 1);
    const double work =
        bytes / speed.read_bytes_per_second + 2 * rows * unit.parameters / speed.flops;
    double fetch = 0;
    if (is_fetched && unit.experts > 0) {
      const double missed = bytes * device_states[device_index].miss_rate;
      fetch = fetch_seconds(placement, unit_placement, device_index, missed,
                            missed / unit.expert_bytes * unit.experts);
      // The host must first read which experts the router chose.
      seconds += kCopyLatency;
    } else if (is_fetched) {
      fetch = fetch_seconds(placement, unit_placement, device_index, bytes,
                            unit.is_embedding ? rows : std::ceil(bytes / piece_bytes));
    }
    seconds += unit.comm_latency + rows * unit.comm_seconds;
    seconds += device.is_host() ? work + fetch : std::max(work, fetch);
  }
  return seconds;
}

int64_t CostModel::least_prefill_tokens(const Placement& placement) const {
  return bisect<int64_t>(1, placement.config.chunk_tokens + 1, [&](int64_t tokens) {
    return forward_seconds(placement, Phase::prefill, tokens, 1) <
           forward_seconds(placement, Phase::decode, tokens, 1);
  });
}

double CostModel::seconds_in_chunks(const Placement& placement, int64_t tokens,
                                    int64_t outputs) const {
  const auto seconds = [&](int64_t calls, int64_t tokens_each, int64_t outputs_each) {
    if (calls == 0) return 0.0;
    const Phase phase = placement.config.phase_of(tokens_each);
    return static_cast<double>(calls) *
           forward_seconds(placement, phase, tokens_each, outputs_each);
  };
  const int64_t chunk = std::min(placement.config.chunk_tokens, tokens);
  const int64_t calls = ceil_div(tokens, chunk);
  const int64_t calls_with_logits = std::min(calls, outputs);
  const int64_t last = tokens - (calls - 1) * chunk;
  const int64_t wanted = std::min(chunk, ceil_div(outputs, calls_with_logits));
  return seconds(calls - calls_with_logits, chunk, 0) +
         seconds(calls_with_logits - 1, chunk, wanted) + seconds(1, last, std::min(last, wanted));
}

double CostModel::extra_token_seconds(const Placement& placement) const {
  constexpr int64_t kTokens = 5;
  return (forward_seconds(placement, placement.config.phase_of(kTokens), kTokens, kTokens) -
          forward_seconds(placement, Phase::decode, 1, 1)) /
         (kTokens - 1);
}

// Returns the time in which every sequence of the batch gains one token.
double CostModel::drafted_step_seconds(const Placement& placement) const {
  const RuntimeConfig& config = placement.config;
  const double step = seconds_in_chunks(placement, config.batch, config.batch);
  if (config.substitutes == Substitutes::none) return step;
  const double per_draft = forward_seconds(placement, Phase::draft, config.batch, config.batch) +
                           static_cast<double>(config.batch) * extra_token_seconds(placement);
  return time_per_drafted_token(
      step, per_draft, kSubstituteAcceptance,
      std::min(config.max_draft_tokens, config.logit_rows / config.batch - 1));
}

double CostModel::substitute_load_seconds(const Placement& placement) const {
  double bytes = 0;
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    if (placement.config.substitutes_for(placement.units[unit]))
      bytes += std::max(units_[unit].bytes, units_[unit].expert_bytes);
  }
  return bytes / hardware_.disk_bytes_per_second() +
         bytes / (kQuantizedBytesPerThread * placement.config.threads);
}

double CostModel::training_seconds(const Placement& placement) const {
  const RuntimeConfig& config = placement.config;
  const int64_t tokens = config.chunk_tokens;
  const double passes =
      2 + (config.training.value().gradient_checkpointing ? 1 : 0) + (is_full_finetune_ ? 1 : 0);
  // The LM head's weight is read again for each window of logits.
  const DeviceName& last = placement.devices[placement.units.back().device].name;
  const double reading =
      units_.back().bytes / hardware_.speed(last, config.threads).read_bytes_per_second;
  return passes * (forward_seconds(placement, Phase::prefill, tokens, tokens) +
                   static_cast<double>(ceil_div(tokens, config.logit_rows) - 1) * reading);
}

double CostModel::request_seconds(const Placement& placement) const {
  const RuntimeConfig& config = placement.config;
  if (config.training) return training_seconds(placement);
  const auto [prompt, answer] = typical_request(config.context);
  return seconds_in_chunks(placement, prompt * config.batch, config.batch) +
         static_cast<double>(answer) * drafted_step_seconds(placement);
}

Timing CostModel::timing(const Placement& placement) const {
  const RuntimeConfig& config = placement.config;
  const auto [prompt, answer] = typical_request(config.context);
  const double request = request_seconds(placement);
  const double tokens_per_second =
      config.training ? static_cast<double>(config.chunk_tokens) / request
                      : static_cast<double>(config.batch) /
                            seconds_in_chunks(placement, config.batch, config.batch);
  return {.request = request / static_cast<double>((prompt + answer) * config.batch),
          .token = 1 / tokens_per_second,
          .drafted_token = drafted_step_seconds(placement) / static_cast<double>(config.batch),
          .step = forward_seconds(placement, Phase::decode, 1, 1),
          .extra_token = extra_token_seconds(placement),
          .draft_step = forward_seconds(placement, Phase::draft, 1, 1),
          .load = substitute_load_seconds(placement)};
}

}  // namespace shardfit
