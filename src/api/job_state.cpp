#include "api/job_state.h"

#include <array>

#include "api/machine.h"
#include "base/error.h"
#include "base/strings.h"
#include "base/topology.h"
#include "device/cpu/isa.h"
#include "fault_injection/injector.h"
#include "plan/options.h"
#include "runtime/ranks.h"

namespace shardfit {
namespace {

constexpr const char* kSurvey = "survey";
constexpr const char* kFetch = "fetch";
constexpr const char* kLoad = "load";
constexpr const char* kOtherCommand =
    "it was not asked to do what rank 0 was; give all processes the same command";
constexpr const char* kWhere = "a rank's message";

Json::Object identity(ModelFiles::State& files) {
  return {{"another version of shardfit", SHARDFIT_VERSION},
          {"another model: its config or its tensors differ", files.fingerprint()}};
}

// Ranks compare the file's contents, because each host may keep it under another name.
Json tp_rules_in(const std::string& tp_plan) {
  std::error_code unknown;
  const bool is_file = tp_plan != "auto" && tp_plan != "detect" && fs::exists(tp_plan, unknown);
  return is_file ? Json::read(tp_plan, limits::kConfigBytes) : Json(tp_plan);
}

// Rank 0 plans for all ranks, so a different value on another rank would be silently ignored.
Json::Object shared_options(const PlacementOptions& options) {
  Json::Object values;
  for (const Option& option : option_table()) {
    if (!option.has(Option::same_on_all_ranks)) continue;
    values.emplace_back("another " + option.flag, option.flag == "--tp-plan"
                                                      ? tp_rules_in(options.tp_plan)
                                                      : option.value(options));
  }
  return values;
}

// If rank 0 was given a saved plan, it has not compared the ranks' options.
void check_options_match_plan(const PlacementOptions& options, const Plan& plan) {
  const PlacementOptions asked = with_canonical_names(options);
  const PlacementOptions planned = options_of(plan);
  for (const Option& option : option_table()) {
    const bool is_in_plan = !std::holds_alternative<std::monostate>(option.in_plan);
    if (!option.has(Option::same_on_all_ranks) || !is_in_plan || !option.is_given(asked)) continue;
    const Json value = option.value(asked);
    if (!value.is_null() && value != option.value(planned))  // Null is `--tp auto`.
      fail("its {} conflicts with the plan of rank 0", option.flag);
  }
}

bool makes_same_choices(const Plan& one, const Plan& other) {
  return one.fingerprint == other.fingerprint && one.tp_rules == other.tp_rules &&
         one.ranks == other.ranks &&
         shared_options(options_of(one)) == shared_options(options_of(other));
}

// Each process shards the model itself, and two builds might do it differently.
Json::Object shard_sizes_of(const ParallelPlacement& placed) {
  Json::Array sizes;
  for (const RankPlacement& rank : placed.ranks) {
    uint64_t bytes = 0;
    for (const Parameter& parameter : rank.shard->model.parameters) bytes += parameter.bytes();
    sizes.insert(sizes.end(), {bytes, rank.shard->model.activations.size()});
  }
  return {{"another build of shardfit, which shards the model differently", std::move(sizes)}};
}

Json resources_json(const RankResources& resources) {
  return Json::Object{{"device", resources.device.name.text()},
                      {"bytes", resources.device.bytes},
                      {"source", resources.device.source},
                      {"reserve", resources.device.driver_reserve},
                      {"named", resources.flag_name.text()},
                      {"threads", resources.threads},
                      {"host", host_name()}};
}

RankResources read_resources(const JsonField& resources) {
  const auto name = [&](const char* key) {
    return DeviceName::parse(resources[key].string(), kWhere);
  };
  const auto bytes = [&](const char* key) -> uint64_t {
    return resources[key].integer(0, INT64_MAX);
  };
  return {{name("device"), bytes("bytes"), resources["source"].string(), bytes("reserve")},
          name("named"),
          static_cast<int>(resources["threads"].integer(1, limits::kThreads)),
          resources["host"].string()};
}

Json gather_json(Transport& transport, const Json& own) {
  Json::Array all;
  for (const std::string& text : transport.gather_text(own.dump())) {
    all.push_back(Json::parse(text, kWhere));
  }
  return all;
}

}  // namespace

std::shared_ptr<Job::State>& Job::State::current() {
  static std::shared_ptr<State> job;
  return job;
}

void Job::State::send_command(const char* name) {
  if (processes_->rank() != 0)
    fail<Error>("only rank 0 of a job plans and loads; the others follow");
  if (!model_transport_.expired())
    fail("the processes of a job run one model at a time; unload the other");
  processes_->broadcast_text(name);
}

// Fails if any rank's values differ from those of rank 0. Each key is the phrase for the error.
void Job::State::check_ranks_agree(const Json::Object& own) {
  const Json all = gather_json(*processes_, own);
  const Json::Array& ranks = *all.get_if<Json::Array>();
  for (size_t rank = 1; rank < ranks.size(); ++rank) {
    for (const auto& [difference, value] : *ranks.front().get_if<Json::Object>()) {
      const Json* theirs = ranks[rank].find(difference);
      if (theirs != nullptr && *theirs == value) continue;
      processes_->raise(
          {Failure::Kind::input,
           fmt::format("rank {} disagrees with rank 0, as it has {}", rank, difference)});
      processes_->check();
    }
  }
}

void Job::State::begin_work(const char* name) {
  if (processes_->rank() == 0) return send_command(name);
  if (processes_->broadcast_text("") != name) fail("{}", kOtherCommand);
}

LocalRanks Job::State::local_ranks() {
  const Json place = Json::Object{{"host", host_name()},
                                  {"cpus", usable_cpus()},
                                  {"gpus", environment("CUDA_VISIBLE_DEVICES").value_or("")}};
  const Json everyone =
      Json::parse(processes_->broadcast_text(gather_json(*processes_, place).dump()), kWhere);
  const std::vector<JsonField> ranks = JsonField(everyone, kWhere).items();
  const int rank = processes_->rank();
  const auto position_among = [&](const char* same) {
    LocalRanks::Position position{0, 0};
    for (int other = 0; other < std::ssize(ranks); ++other) {
      const auto agrees = [&](const char* key) {
        return ranks[other][key].json() == ranks[rank][key].json();
      };
      if (!agrees("host") || !agrees(same)) continue;
      ++position.count;
      if (other < rank) ++position.index;
    }
    return position;
  };
  return {position_among("host"), position_among("gpus"), position_among("cpus").count};
}

std::vector<RankResources> Job::State::gather_resources(ModelFiles::State& files,
                                                        const PlacementOptions& options) {
  check_ranks_agree(identity(files));
  check_ranks_agree(shared_options(options));
  const RankResources own = process_rank_resources(options, observe_machine(files.reporter()),
                                                   files.program_bytes(), local_ranks());
  const Json all = gather_json(*processes_, resources_json(own));
  std::vector<RankResources> all_resources;
  for (const JsonField& resources : JsonField(all, kWhere).items())
    all_resources.push_back(read_resources(resources));
  return all_resources;
}

// A fine-tuned copy has the same fingerprint as its original, so the weights are compared too.
void Job::State::fetch_and_compare_weights(ModelFiles::State& files) {
  check_ranks_agree(identity(files));
  const std::vector<File> shards = files.fetch_weights();
  check_ranks_agree(
      {{"another model: its weights differ", files.checkpoint().sample_digest(shards)}});
}

std::vector<RankResources> Job::State::rank_resources(ModelFiles::State& files,
                                                      const PlacementOptions& options) {
  send_command(kSurvey);
  return run_collective(*processes_, [&] { return gather_resources(files, options); });
}

void Job::State::fetch(ModelFiles::State& files, const Plan& plan) {
  send_command(kFetch);
  run_collective(*processes_, [&] {
    fetch_and_compare_weights(files);
    processes_->broadcast_text(plan.to_json());
  });
}

std::unique_ptr<Runner> Job::State::load(ModelFiles::State& files, const ExecutionPlan& plan,
                                         const RuntimeEnv& env) {
  send_command(kLoad);
  return run_collective(*processes_, [&] {
    processes_->broadcast_text(plan.report.to_json());
    // Rank 0's checks and injected faults apply to all ranks, since the ranks run both together.
    std::array checks = {env.checks.enabled, env.checks.record_traces};
    processes_->broadcast(as_message(checks));
    processes_->broadcast_text(fault_injection::script_from_environment());
    const ParallelPlacement& placed = plan.parallel.value();
    check_ranks_agree(shard_sizes_of(placed));
    const std::shared_ptr<Transport> model_transport(processes_.get(),
                                                     [owner = processes_](Transport*) {});
    model_transport_ = model_transport;
    return make_leader(plan.graph, {placed, model_transport, env, files.fetch_weights()},
                       files.reporter());
  });
}

void Job::State::follow(ModelFiles::State& files, const PlacementOptions& options,
                        const Plan* given) {
  for (;;) {
    const std::string name = processes_->broadcast_text("");
    if (name == kSurvey) {
      gather_resources(files, options);
    } else if (name == kFetch) {
      fetch_and_compare_weights(files);
      const Plan plan = Plan::from_json(processes_->broadcast_text(""));
      check_options_match_plan(options, plan);
      if (given != nullptr && !makes_same_choices(*given, plan))
        fail("its --plan is not that of rank 0");
    } else if (name == kLoad) {
      const Plan plan = Plan::from_json(processes_->broadcast_text(""));
      std::array<bool, 2> checks{};
      processes_->broadcast(as_message(checks));
      const RuntimeEnv env{&cpu::choose_kernels(files.reporter()),
                           {.enabled = checks[0], .record_traces = checks[1]},
                           fault_injection::make_injector(processes_->broadcast_text(""), {}, {})};
      const ParallelPlacement placed = parallel_placement_of(plan, *files.graph(plan));
      check_ranks_agree(shard_sizes_of(placed));
      run_follower({placed, processes_, env, files.fetch_weights()});
    } else {
      fail("{}", kOtherCommand);
    }
  }
}

void Job::State::refuse_commands() {
  try {
    processes_->broadcast_text("");
    fail("{}", kOtherCommand);
  } catch (const Error&) {
    processes_->raise(Failure::of(std::current_exception(), processes_->rank()));
  }
}

}  // namespace shardfit
