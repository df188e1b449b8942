#include "health/supervisor.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/faults.h"
#include "base/strings.h"
#include "health/compare.h"
#include "health/fallback.h"
#include "health/replay.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

std::string describe_placement(const Plan& plan) {
  const std::vector<std::string> names = devices_in_use(plan);
  std::string text = names.size() == 1 ? names.front() + " alone" : join(names, ", ");
  if (plan.tp > 1) text += fmt::format(" as {} ranks", plan.tp);
  if (plan.offloaded_bytes > 0) {
    text += fmt::format(", with {} on disk", format_size(plan.offloaded_bytes));
  }
  return text;
}

}  // namespace

Supervisor::Supervisor(ModelLoader& loader, ExecutionPlan plan, RuntimeEnv env, bool strict)
    : loader_(loader), plan_(std::move(plan)), env_(std::move(env)), strict_(strict) {
  runner();
}

// Each round stages one more link through the host or drops a device, so the loop ends.
Runner& Supervisor::runner() {
  while (!runner_) {
    try {
      runner_ = load_and_probe();
    } catch (const FaultError& error) {
      check_may_recover(error);
      work_around(error);
    }
  }
  return *runner_;
}

void Supervisor::commit_tokens(int64_t tokens) {
  env_.fault_injector->tokens += tokens;
  if (tokens == 0) return;
  is_retrying_ = false;
  failing_since_.reset();
}

// A device whose memory goes bad later corrupts every answer. The devices are therefore examined
// again when no logits have been finite for a while.
bool Supervisor::blames_model() {
  constexpr std::chrono::seconds kDiagnosisLifetime{60};
  const auto now = std::chrono::steady_clock::now();
  if (!failing_since_) failing_since_ = now;
  return !model_fault_.empty() && now - *failing_since_ < kDiagnosisLifetime;
}

ModelNotFiniteError Supervisor::known_fault() const {
  return ModelNotFiniteError(model_fault_ + " (as was found for an earlier input)");
}

void Supervisor::blame_model(std::string message) {
  model_fault_ = std::move(message);
  failing_since_.reset();
  throw ModelNotFiniteError(model_fault_);
}

std::unique_ptr<Runner> Supervisor::load_and_probe() {
  std::unique_ptr<Runner> loaded = loader_.load(plan_, env_);
  if (!env_.checks.enabled || devices_in_use(plan()).size() == 1 || passes_probe(*loaded)) {
    return loaded;
  }
  loaded.reset();
  // A model that fails on synthetic tokens without any hardware fault may still work for the user.
  const Verification result = compare_with_cpu(loader_, plan(), env_);
  if (!result.faults.empty()) throw_fault_error(join(result.symptoms, ", and "), result.faults);
  return loader_.load(plan_, env_);
}

void Supervisor::diagnose(const std::vector<TokenId>& tokens) {
  if (blames_model()) throw known_fault();
  model_fault_.clear();
  try {
    runner_->check_weights();
  } catch (const InputError& cause) {
    blame_model(fmt::format("the logits are not finite: {}", cause.what()));
  }
  runner_.reset();
  // The last token runs alone, so that it uses the kernels and devices of a decode step.
  const ProbeInput input{tokens, std::ssize(tokens) - 1, std::ssize(tokens) - 1};
  std::optional<BlockOutput> bad_block;
  const auto is_all_finite = [&](const TracedCall& call) {
    bad_block = call.first_non_finite();
    return !bad_block;
  };
  replay_on_cpu(loader_, plan_, kernels(), input, is_all_finite);
  if (bad_block) {
    blame_model("the logits are not finite, though the weights are; " +
                overflow_message(bad_block->module));
  }

  try {
    replay_as_planned(loader_, plan_, env_, input, is_all_finite);
  } catch (const FaultError& error) {
    return recover(error);
  }
  const std::string device = bad_block ? bad_block->device : plan().placements.back().decode;
  const std::string symptom =
      bad_block
          ? fmt::format("{} leaves values that are not finite in {}, as the CPU alone does not",
                        device, bad_block->module)
          : fmt::format("{} gave logits that are not finite, but not when asked again", device);
  recover({symptom, {miscompute(device)}},
          bad_block ||
              std::ranges::count(recoveries_, Recovery::Action::reload, &Recovery::action) > 0);
}

void Supervisor::recover(const FaultError& error, bool is_repeatable) {
  runner_.reset();
  check_may_recover(error);
  if (std::exchange(is_retrying_, false)) give_up(error, "this was the retry after a recovery");
  if (is_repeatable) {
    work_around(error);
  } else {
    recoveries_.push_back({error.faults().front(), Recovery::Action::reload});
    loader_.reporter().warn(fmt::format("{}. Recovering: the model is loaded again", error.what()));
  }
  runner();
  is_retrying_ = true;
}

void Supervisor::work_around(const FaultError& error) {
  auto staged_links = env_.checks.staged_links;
  std::set<DeviceName> ruled_out;
  std::vector<Recovery> actions;
  for (const Fault& fault : error.faults()) {
    const bool is_newly_staged =
        fault.kind == Fault::Kind::bad_link &&
        staged_links
            .emplace(DeviceName::parse(fault.from, "a link"), DeviceName::parse(fault.to, "a link"))
            .second;
    if (!is_newly_staged) ruled_out.merge(ruled_out_by(fault, plan()));
    actions.push_back(
        {fault, is_newly_staged ? Recovery::Action::stage_through_host : Recovery::Action::replan});
  }

  std::vector<std::string> remedies;
  if (staged_links != env_.checks.staged_links)
    remedies.emplace_back("its copies go through the host");
  if (!ruled_out.empty()) {
    const auto is_ruled_out = [&](const DevicePlan& device) {
      return ruled_out.contains(budget_of(device).name);
    };
    if (std::ranges::none_of(plan().devices, is_ruled_out)) give_up(error, "no plan avoids that");
    try {
      plan_ = plan_without(ruled_out, plan(), loader_);
    } catch (const CheckError& obstacle) {
      give_up(error, obstacle.what());
    }
    remedies.push_back("the model now runs on " + describe_placement(plan()));
  }
  env_.checks.staged_links = std::move(staged_links);
  recoveries_.insert(recoveries_.end(), actions.begin(), actions.end());
  loader_.reporter().warn(
      fmt::format("{}. Recovering: {}", error.what(), join(remedies, ", and ")));
}

void Supervisor::check_may_recover(const FaultError& error) const {
  if (strict_) give_up(error, "--strict is set");
  if (loader_.is_multi_process()) give_up(error, "the ranks are processes of a launcher");
}

void Supervisor::give_up(const FaultError& error, std::string_view reason) const {
  std::vector<Fault> faults;
  const auto add = [&](const Fault& fault) {
    if (std::ranges::count(faults, fault) == 0) faults.push_back(fault);
  };
  for (const Recovery& earlier : recoveries_) add(earlier.fault);
  std::ranges::for_each(error.faults(), add);
  throw_fault_error(fmt::format("{}. No recovery: {}", error.what(), reason), std::move(faults));
}

}  // namespace shardfit
