// Helpers that load a tiny model into an `Executor` and collect its logits.
#pragma once

#include "device/cpu/isa.h"
#include "device/reference/reference_device.h"
#include "runtime/executor.h"
#include "runtime/open_devices.h"
#include "support/tiny_model.h"

namespace shardfit::test {

using Logits = std::vector<float>;

const TinyShape kShape{.hidden = 24, .ffn = 70, .layers = 3, .vocabulary = 90, .biases = true};
constexpr int64_t kContext = 40;

inline Placement one_device(const Graph& model, DeviceKind kind = DeviceKind::cpu) {
  return {{.context = kContext, .batch = 3, .threads = 2, .chunk_tokens = 24, .logit_rows = 24},
          {{{kind}}},
          Assignment(model.units.size(), UnitPlacement{0})};
}

/// Reference devices run with stalling queues and poisoned memory.
inline std::unique_ptr<Executor> load(const TinyModel& files, const Graph& model,
                                      const Placement& placement, const Reporter& reporter = {},
                                      const CheckConfig& checks = {}) {
  static uint32_t seed = 0;
  auto devices = open_devices(model, placement, {&cpu::choose_kernels({})});
  for (size_t i = 0; i < devices.size(); ++i) {
    if (devices[i] && placement.devices[i].name.kind == DeviceKind::reference)
      devices[i] = make_reference_device(++seed);
  }
  return std::make_unique<Executor>(std::make_shared<Graph>(model), placement, std::move(devices),
                                    files.checkpoint().fetch(), reporter, checks);
}

inline BatchToken token_at(SlotId slot, int64_t position, bool wants_logits = true,
                           int variant = 0) {
  return {static_cast<TokenId>((position * 7 + variant * 13) % 90), slot, position, position + 1,
          wants_logits};
}

inline void append_logits(Executor& executor, int64_t output, Logits& logits) {
  const std::span<float> row = executor.logits(output);
  logits.insert(logits.end(), row.begin(), row.end());
}

/// Runs `tokens` tokens in slot 0, and returns the logits from position `first_wanted` on.
inline Logits run(Executor& executor, int64_t tokens, int64_t first_wanted = 0, int variant = 0) {
  executor.kv_pool().free(0);
  Logits logits;
  for (int64_t position = 0; position < tokens;) {
    std::vector<BatchToken> batch;
    for (; position < tokens && std::ssize(batch) < executor.runtime_config().chunk_tokens;
         ++position) {
      batch.push_back(token_at(0, position, position >= first_wanted, variant));
    }
    executor.forward(batch);
    for (int64_t i = 0; i < std::ranges::count_if(batch, &BatchToken::wants_logits); ++i)
      append_logits(executor, i, logits);
  }
  return logits;
}

inline auto matches(const Logits& expected) {
  return testing::Pointwise(testing::FloatNear(1e-4F), expected);
}

}  // namespace shardfit::test
