#include "plan/cost.h"

#include <algorithm>
#include <cmath>

namespace shardfit {
namespace {

constexpr double kReadLatency = 2e-6;  // A system call: read-ahead hides the disk's own.
constexpr double kCopyLatency = 10e-6;
constexpr int64_t kPromptTokens = 512;
constexpr int64_t kAnswerTokens = 256;

}  // namespace

CostModel::CostModel(const Description& model, const Hardware& hardware)
    : hardware_(hardware), hidden_bytes_(static_cast<double>(model.spec.hidden * sizeof(float))) {
  for (const Unit& unit : model.units) {
    UnitWork& work = units_.emplace_back();
    for (const Step& step : unit.steps) {
      for (const ParameterId id : step.parameters) {
        const Matrix& matrix = model.parameters[id].matrix;
        work.bytes += static_cast<double>(matrix.bytes());
        work.parameters += static_cast<double>(matrix.rows * matrix.columns);
      }
    }
  }
  embedding_row_bytes_ = units_.front().bytes / static_cast<double>(model.spec.vocabulary);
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
  const size_t unit_count = units_.size() - (outputs == 0 ? 2 : 0);
  double seconds = 0;
  Speed speed;
  for (size_t unit = 0; unit < unit_count; ++unit) {
    const Home home = placement.homes[unit];
    const int runner = home.runner(phase);
    const auto rows = static_cast<double>(unit + 2 < units_.size() ? tokens : outputs);
    const DeviceName& device = placement.devices[runner].name;
    if (unit == 0) {
      speed = hardware_.speed(device, sizing.threads);
    } else if (const int before = placement.homes[unit - 1].runner(phase); before != runner) {
      speed = hardware_.speed(device, sizing.threads);
      const double link = hardware_.link_bytes_per_second(placement.devices[before].name, device);
      seconds += kCopyLatency + rows * hidden_bytes_ / link;
    }
    // An embedding reads only the rows of its tokens.
    const double bytes = unit == 0 ? rows * embedding_row_bytes_ : units_[unit].bytes;
    const double reads = unit == 0 ? rows : std::ceil(bytes / piece_bytes);
    const double work = bytes / speed.read_bytes_per_second +
                        (unit == 0 ? 0 : 2 * rows * units_[unit].parameters / speed.flops);
    const double fetch =
        home.store() == runner ? 0 : fetch_seconds(placement, home, runner, bytes, reads);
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

double CostModel::request_seconds(const Placement& placement) const {
  const Sizing& sizing = placement.sizing;
  const int64_t answer = std::clamp<int64_t>(sizing.context / 3, 1, kAnswerTokens);
  const int64_t prompt = std::clamp<int64_t>(sizing.context - answer, 1, kPromptTokens);
  return seconds_in_chunks(placement, prompt * sizing.batch, sizing.batch) +
         static_cast<double>(answer) * seconds_in_chunks(placement, sizing.batch, sizing.batch);
}

double CostModel::decoded_tokens_per_second(const Placement& placement) const {
  const int64_t batch = placement.sizing.batch;
  return static_cast<double>(batch) / seconds_in_chunks(placement, batch, batch);
}

}  // namespace shardfit
