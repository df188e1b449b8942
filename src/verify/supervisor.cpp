#include "verify/supervisor.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/faults.h"
#include "base/strings.h"
#include "shardfit/size.h"
#include "verify/compare.h"
#include "verify/fallback.h"
#include "verify/probe.h"

namespace shardfit {
namespace {

std::string placement_in_words(const Plan& plan) {
  const std::vector<std::string> names = devices_in_use(plan);
  std::string text = names.size() == 1 ? names.front() + " alone" : join(names, ", ");
  if (plan.tp > 1) text += fmt::format(" as {} ranks", plan.tp);
  if (plan.offloaded_bytes > 0) {
    text += fmt::format(", with {} on disk", format_size(plan.offloaded_bytes));
  }
  return text;
}

}  // namespace

Supervisor::Supervisor(ModelSource& source, Plan plan, RuntimeEnv rig, bool strict)
    : source_(source), plan_(std::move(plan)), rig_(std::move(rig)), strict_(strict) {
  runner();
}

// Each round stages one more link through the host or drops a device, so the loop ends.
Runner& Supervisor::runner() {
  while (!runner_) {
    try {
      runner_ = load_and_probe();
    } catch (const FaultError& error) {
      check_may_recover(error);
      avoid(error);
    }
  }
  return *runner_;
}

void Supervisor::release(int64_t tokens) {
  rig_.fault_injector->tokens += tokens;
  if (tokens == 0) return;
  is_retrying_ = false;
  failing_since_.reset();
}

// A device whose memory goes bad later corrupts every answer. The devices are therefore examined
// again when no logits have been finite for a while.
bool Supervisor::blames_model() {
  constexpr std::chrono::seconds kTrust{60};
  const auto now = std::chrono::steady_clock::now();
  const auto since = failing_since_.value_or(now);
  failing_since_ = since;
  return !model_fault_.empty() && now - since < kTrust;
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
  std::unique_ptr<Runner> loaded = source_.load(plan_, rig_);
  if (!rig_.checks.enabled || devices_in_use(plan_).size() == 1 || passes_probe(*loaded)) {
    return loaded;
  }
  loaded.reset();
  // A model that fails on synthetic tokens without any hardware fault may still work for the user.
  const Verification found = compare(source_, plan_, rig_);
  if (!found.faults.empty()) throw_fault_error(join(found.symptoms, ", and "), found.faults);
  return source_.load(plan_, rig_);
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
  const Passage passage{tokens, std::ssize(tokens) - 1, std::ssize(tokens) - 1};
  const auto overflow = first_not_finite(
      [&](const TraceReader& read) { replay_alone(source_, plan_, kernels(), passage, read); });
  if (overflow) {
    blame_model("the logits are not finite, though the weights are; " +
                blame_for_overflow(overflow->module));
  }

  std::optional<BlockOutput> spoilt;
  try {
    spoilt = first_not_finite(
        [&](const TraceReader& read) { replay_placed(source_, plan_, rig_, passage, read); });
  } catch (const FaultError& error) {
    return recover(error);
  }
  const std::string device = spoilt ? spoilt->device : plan_.placements.back().decode;
  const std::string symptom =
      spoilt ? fmt::format("{} leaves values that are not finite in {}, as the CPU alone does not",
                           device, spoilt->module)
             : fmt::format("{} gave logits that are not finite, but not when asked again", device);
  recover(
      {symptom, {miscompute(device)}},
      spoilt || std::ranges::count(recoveries_, Recovery::Action::reload, &Recovery::action) > 0);
}

void Supervisor::recover(const FaultError& error, bool is_repeatable) {
  runner_.reset();
  check_may_recover(error);
  if (std::exchange(is_retrying_, false)) give_up(error, "this was the retry after a recovery");
  if (is_repeatable) {
    avoid(error);
  } else {
    recoveries_.push_back({error.faults().front(), Recovery::Action::reload});
    source_.reporter().warn(fmt::format("{}. Recovering: the model is loaded again", error.what()));
  }
  runner();
  is_retrying_ = true;
}

void Supervisor::avoid(const FaultError& error) {
  auto detours = rig_.checks.staged_links;
  std::set<DeviceName> ruled_out;
  std::vector<Recovery> steps;
  for (const Fault& fault : error.faults()) {
    const bool stages =
        fault.kind == Fault::Kind::bad_link &&
        detours
            .emplace(DeviceName::parse(fault.from, "a link"), DeviceName::parse(fault.to, "a link"))
            .second;
    if (!stages) ruled_out.merge(ruled_out_by(fault, plan_));
    steps.push_back(
        {fault, stages ? Recovery::Action::stage_through_host : Recovery::Action::replan});
  }

  std::vector<std::string> cures;
  if (detours != rig_.checks.staged_links) cures.emplace_back("its copies go through the host");
  if (!ruled_out.empty()) {
    const auto is_ruled_out = [&](const DevicePlan& device) {
      return ruled_out.contains(budget_of(device).name);
    };
    if (std::ranges::none_of(plan_.devices, is_ruled_out)) give_up(error, "no plan avoids that");
    try {
      plan_ = plan_without(ruled_out, plan_, source_);
    } catch (const CheckError& obstacle) {
      give_up(error, obstacle.what());
    }
    cures.push_back("the model now runs on " + placement_in_words(plan_));
  }
  rig_.checks.staged_links = std::move(detours);
  recoveries_.insert(recoveries_.end(), steps.begin(), steps.end());
  source_.reporter().warn(fmt::format("{}. Recovering: {}", error.what(), join(cures, ", and ")));
}

void Supervisor::check_may_recover(const FaultError& error) const {
  if (strict_) give_up(error, "--strict is set");
  if (source_.is_shared()) give_up(error, "the ranks are processes of a launcher");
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
