#include "plan/parallelism.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "plan/seats.h"
#include "plan/solve.h"
#include "plan/team_search.h"

namespace shardfit {
namespace {

// A smaller speedup is within the cost model's error, and not worth the extra memory of ranks.
constexpr double kNotableGain = 1.1;

std::string flags_of(int tp, int pp) {
  if (pp == 1) return tp == 1 ? "a layer split" : fmt::format("--tp {}", tp);
  return tp == 1 ? fmt::format("--pp {}", pp) : fmt::format("--tp {} --pp {}", tp, pp);
}

class GridChooser : Question {
 public:
  explicit GridChooser(const Question& question) : Question(question) {
    check_in_range("--tp", options.tp.value_or(1), 1, limits::kRanks);
    check_in_range("--pp", options.pp, 1, limits::kRanks);
    check_in_range("--tp times --pp", int64_t{options.tp.value_or(1)} * options.pp, 1,
                   limits::kRanks);
  }

  Plan run() const {
    const std::vector<RankGrid> grids = options.tp ? std::vector{given()} : candidates();
    std::vector<Solution> solutions;
    solutions.reserve(grids.size());
    for (const RankGrid& grid : grids) solutions.push_back(solve_as(grid));
    const Solution* best = &solutions.front();
    for (const Solution& other : solutions) {
      if (is_better(other, *best)) best = &other;
    }
    Plan plan = best->plan;
    if (!options.tp) plan.notes.push_back(reason(solutions, *best));
    if (options.tp && plan.ranks.empty()) mention_tp(*best, plan);
    if (options.tp == 1 && options.tp_plan != "auto") {
      resolve_tp_plan(choose_tp_plan(options.tp_plan, model()), model(), reporter);
      plan.notes.emplace_back("--tp-plan has no effect without --tp");
    }
    return plan;
  }

 private:
  const Graph& model() const { return *problem.model; }

  /// Returns why tensor and pipeline parallelism cannot be used, or null if they can.
  const char* obstacle() const {
    if (problem.for_transformers) return "--export-device-map describes a layer split";
    if (problem.strategy != Strategy::automatic) return "--device-map describes a layer split";
    return model().is_generic ? "shardfit cannot run this family" : nullptr;
  }

  std::vector<DeviceBudget> devices() const {
    return select_devices(options, machine, program_bytes, mapped_devices);
  }

  RankGrid given() const {
    const RankGrid grid{options.tp.value_or(1), options.pp};
    if (machine.processes == 1 || grid.ranks() == machine.processes) return grid;
    fail(
        "the launcher has started {0} processes, but --tp and --pp make {1} {2}; their product "
        "must be {0}, or pass --tp auto",
        machine.processes, grid.ranks(), grid.ranks() == 1 ? "rank" : "ranks");
  }

  // Returns the meshes for `--tp auto`, from the least communication to the most.
  std::vector<RankGrid> candidates() const {
    const bool has_launcher = machine.processes > 1;
    const int ranks =
        has_launcher ? machine.processes : static_cast<int>(possible_ranks(devices()).size());
    if (options.pp > 1) {
      if (ranks == 1) return {{1, options.pp}};
      if (ranks % options.pp == 0) return {{ranks / options.pp, options.pp}};
      fail("--pp {} does not divide the {} {}", options.pp, ranks,
           has_launcher ? "processes" : "devices");
    }
    if (!has_launcher) {
      return ranks == 1 || obstacle() != nullptr ? std::vector{RankGrid()}
                                                 : std::vector{RankGrid(), RankGrid{ranks, 1}};
    }
    std::vector<RankGrid> grids;
    for (int tp = 1; tp <= ranks; ++tp) {
      const bool has_layers = tp == ranks || ranks / tp <= std::ssize(model().config.layers);
      if (ranks % tp == 0 && has_layers) grids.push_back({tp, ranks / tp});
    }
    return grids;
  }

  Team team_for(const RankGrid& grid, const Reporter& told) const {
    if (const char* reason = obstacle()) fail("--tp and --pp cannot be used: {}", reason);
    TpPlan cuts = grid.tp > 1 ? choose_tp_plan(options.tp_plan, model()) : TpPlan();
    return {model(), grid, std::move(cuts),
            machine.processes > 1 ? machine.seats_of_processes()
                                  : seat_threads(options, machine, program_bytes, grid.ranks()),
            told};
  }

  Problem problem_for(const Team& team) const {
    Problem posed = problem;
    posed.team = &team;
    for (const Seat& seat : team.seats) posed.devices.push_back(seat.device);
    return posed;
  }

  Solution solve_as(const RankGrid& grid) const {
    if (grid.ranks() == 1) {
      Problem posed = problem;
      posed.devices = devices();
      return solve(posed, options, workload, program_bytes);
    }
    const Team team = team_for(grid, reporter);
    Solution solution = solve(problem_for(team), options, workload, program_bytes);
    const bool passes_over_gpus = options.devices.empty() && options.max_memory.empty() &&
                                  team.seats.front().device.name.is_host() &&
                                  machine.gpu_count() > 0;
    if (passes_over_gpus) {
      solution.plan.notes.emplace_back("there are fewer GPUs than ranks, so the ranks use the CPU");
    }
    return solution;
  }

  static bool is_better(const Solution& one, const Solution& other) {
    if (one.plan.fits != other.plan.fits) return one.plan.fits;
    if (!one.plan.fits) return one.plan.shortfall_bytes < other.plan.shortfall_bytes;
    return one.timing.request * kNotableGain <= other.timing.request;
  }

  std::string reason(const std::vector<Solution>& solutions, const Solution& best) const {
    const std::string chosen = "--tp auto chose " + flags_of(best.plan.tp, best.plan.pp);
    if (solutions.size() == 1) {
      return fmt::format("{}: {}", chosen,
                         best.plan.ranks.empty() && obstacle() != nullptr ? obstacle()
                         : best.plan.ranks.empty() ? "there is only one device to divide it among"
                                                   : "no other division has that many ranks");
    }
    std::vector<std::string> others;
    for (const Solution& other : solutions) {
      if (&other == &best) continue;
      const std::string name = flags_of(other.plan.tp, other.plan.pp);
      others.push_back(other.plan.fits ? fmt::format("{} would take {:.2f} times as long", name,
                                                     other.timing.request / best.timing.request)
                                       : name + " does not fit");
    }
    return fmt::format("{}: by the speeds of the devices and their links, {}", chosen,
                       join(others, ", and "));
  }

  // Ranks that share one CPU are no faster together, unless `--hardware` says so.
  void mention_tp(const Solution& split, Plan& plan) const {
    if (!plan.fits || obstacle() != nullptr || plan.devices.size() < 2) return;
    const std::vector<DeviceBudget> ranks = possible_ranks(devices());
    const DeviceName first = ranks.front().name;
    if (ranks.size() < 2 || (first.is_host() && !problem.hardware->has_speed_of(first))) return;
    try {
      const Team team = team_for({static_cast<int>(ranks.size()), 1}, {});
      Problem posed = problem_for(team);
      posed.sizing.context = plan.context;
      posed.sizing.batch = plan.batch;
      // Trying every chunk size on every rank would take longer than the plan itself.
      posed.least_chunk_tokens = posed.most_chunk_tokens = plan.chunk_tokens;
      const std::optional<TeamPlacement> placed = search_team(posed);
      if (!placed) return;
      const double gain = split.timing.request / time_team(*placed, *problem.hardware).request;
      if (gain < kNotableGain) return;
      plan.notes.push_back(
          fmt::format("--tp {} is predicted to be {:.1f} times as fast", ranks.size(), gain));
    } catch (const InputError&) {
      // The tensor-parallel plan in the model's config is invalid, which matters only with --tp.
      return;
    }
  }
};

}  // namespace

Plan plan_best_grid(const Question& question) {
  return GridChooser(question).run();
}

}  // namespace shardfit
