#include "train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/limits.h"

namespace shardfit::train {

void check_options(const FinetuneOptions& options, bool has_adapter) {
  const bool shapes_adapter =
      options.lora_rank || options.lora_alpha || !options.lora_targets.empty();
  if (options.full && shapes_adapter) fail("--full trains no adapter; leave out the --lora flags");
  if (options.full && has_adapter) fail("--full cannot go with --adapter; merge the adapter first");
  if (!options.full && options.recipe.empty() && options.save_dtype != SaveDtype::automatic &&
      options.save_dtype != SaveDtype::float32)
    fail("--save-dtype needs --full; an adapter is saved in float32");
  check_in_range("--lora-rank", options.lora_rank.value_or(1), 1, limits::kLoraRank);
  check_in_range("--steps", options.steps.value_or(1), 1, INT32_MAX);
  check_in_range("--warmup-steps", options.warmup_steps, 0, INT32_MAX);
  check_in_range("--grad-accum", options.grad_accum, 1, limits::kGradAccum);
  check_in_range("--save-every", options.save_every.value_or(1), 1, INT32_MAX);
  if (options.max_shard_size == 0) fail("--max-shard-size must be above 0");
  for (const auto& [flag, value] : {std::pair{"--learning-rate", options.learning_rate.value_or(0)},
                                    {"--lora-alpha", options.lora_alpha.value_or(0)},
                                    {"--weight-decay", options.weight_decay},
                                    {"--max-grad-norm", options.max_grad_norm}}) {
    if (!(value >= 0 && std::isfinite(value)))
      fail("{} is {}, but must be finite and not negative", flag, value);
  }
}

OptimizerSchedule::OptimizerSchedule(const FinetuneOptions& options, int64_t steps)
    : options_(options),
      steps_(steps),
      peak_learning_rate_(options.learning_rate.value_or(options.full ? 2e-5 : 2e-4)) {}

double OptimizerSchedule::learning_rate(int64_t step) const {
  const auto done = static_cast<double>(step - 1);
  const auto warmup = static_cast<double>(options_.warmup_steps);
  if (done < warmup) return peak_learning_rate_ * done / warmup;
  const double progress = (done - warmup) / std::max(1.0, static_cast<double>(steps_) - warmup);
  if (options_.lr_schedule == LrSchedule::constant) return peak_learning_rate_;
  if (options_.lr_schedule == LrSchedule::linear) return peak_learning_rate_ * (1 - progress);
  return peak_learning_rate_ * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

rowwise::AdamW OptimizerSchedule::adam_step(int64_t step, double gradient_norm) const {
  const double rate = learning_rate(step);
  const auto bias_correction = [&](double decay) { return 1 - std::pow(decay, step); };
  rowwise::AdamW adam;
  if (options_.max_grad_norm > 0) {
    // The epsilon matches PyTorch's clip_grad_norm_.
    adam.clip_scale =
        static_cast<float>(std::min(1.0, options_.max_grad_norm / (gradient_norm + 1e-6)));
  }
  adam.decay_factor = static_cast<float>(1 - rate * options_.weight_decay);
  adam.step_size = static_cast<float>(rate / bias_correction(rowwise::AdamW::kBeta1));
  adam.inv_sqrt_bias_correction2 =
      static_cast<float>(1 / std::sqrt(bias_correction(rowwise::AdamW::kBeta2)));
  return adam;
}

Json OptimizerSchedule::identity() const {
  const bool is_constant = options_.lr_schedule == LrSchedule::constant;
  return Json::Array{peak_learning_rate_,   static_cast<int>(options_.lr_schedule),
                     options_.warmup_steps, is_constant ? 0 : steps_,
                     options_.weight_decay, options_.max_grad_norm};
}

bool OptimizerSchedule::differ_only_in_steps(const Json& identity, const Json& other) {
  constexpr size_t kSteps = 3;
  const auto* first = identity.get_if<Json::Array>();
  Json::Array second = *other.get_if<Json::Array>();
  if (first == nullptr || first->size() != second.size()) return false;
  second[kSteps] = (*first)[kSteps];
  return *first == second;
}

}  // namespace shardfit::train
