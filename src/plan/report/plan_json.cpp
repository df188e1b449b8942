// Writes and reads the JSON form of the public `Plan`, and exports its device map for transformers.

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/limits.h"
#include "base/strings.h"
#include "plan/devices.h"
#include "plan/memory/memory_profile.h"
#include "plan/options.h"
#include "shardfit/plan.h"

namespace shardfit {
namespace {

constexpr int64_t kFormatVersion = 1;

uint64_t read_bytes(const JsonField& field) {
  return field.integer(0, 8 * limits::kMemoryBytes);
}

// Reads a field that early plans of this format version lack.
uint64_t read_optional_bytes(const JsonField& field) {
  return field.given() ? read_bytes(field) : 0;
}

std::vector<std::string> read_strings(const JsonField& list) {
  std::vector<std::string> strings;
  if (!list.given()) return strings;
  for (const JsonField& item : list.items()) strings.push_back(item.string());
  return strings;
}

Json range_json(const IndexRange& range) {
  return Json::Array{range.from, range.to};
}

IndexRange read_range(const JsonField& field) {
  const std::vector<JsonField> ends = field.items();
  if (ends.size() != 2) field.reject("must be [from, to]");
  return {ends[0].integer(0, INT32_MAX), ends[1].integer(0, INT32_MAX)};
}

std::vector<JsonField> exactly(int count, const JsonField& list) {
  std::vector<JsonField> items = list.items();
  if (std::ssize(items) != count) list.reject(fmt::format("must have {} entries", count));
  return items;
}

int read_size(const JsonField& parallel) {
  return parallel.given() ? static_cast<int>(parallel["size"].integer(2, limits::kRanks)) : 1;
}

Json tensor_parallel_json(const Plan& plan) {
  if (plan.tp == 1) return nullptr;
  Json::Array ranks;
  for (const RankPlan& rank : plan.ranks) {
    const DevicePlan& device = plan.devices.at(ranks.size());
    ranks.emplace_back(Json::Object{{"rank", ranks.size()},
                                    {"device", device.name},
                                    {"weights_bytes", device.weights_bytes},
                                    {"query_heads", range_json(rank.query_heads)},
                                    {"kv_heads", range_json(rank.kv_heads)},
                                    {"ffn", range_json(rank.ffn)},
                                    {"experts", range_json(rank.experts)}});
  }
  return Json::Object{{"size", plan.tp},
                      {"source", plan.tp_source},
                      {"rules", Json::Object(plan.tp_rules.begin(), plan.tp_rules.end())},
                      {"ranks", std::move(ranks)}};
}

Json pipeline_parallel_json(const Plan& plan) {
  if (plan.pp == 1) return nullptr;
  Json::Array stages;
  for (int64_t stage = 0; stage < plan.pp; ++stage) {
    const IndexRange ranks{stage * plan.tp, (stage + 1) * plan.tp};
    stages.emplace_back(Json::Object{{"stage", stage},
                                     {"ranks", range_json(ranks)},
                                     {"layers", range_json(plan.ranks.at(ranks.from).layers)}});
  }
  return Json::Object{{"size", plan.pp}, {"stages", std::move(stages)}};
}

void read_ranks(const JsonField& root, Plan& plan) {
  const JsonField tensor = root["tensor_parallel"];
  const JsonField pipeline = root["pipeline_parallel"];
  plan.tp = read_size(tensor);
  plan.pp = read_size(pipeline);
  const int count = plan.tp * plan.pp;
  if (count == 1) return;

  for (const JsonField& device : exactly(count, root["devices"])) {
    RankPlan& rank = plan.ranks.emplace_back();
    rank.host = device["host"].string_or("");
    rank.threads = static_cast<int>(device["threads"].integer(1, limits::kThreads));
    rank.share = device["share"].positive_number();
    rank.layers = read_range(device["layers"]);
    rank.piece_bytes = device["piece_bytes"].integer(0, limits::kMemoryBytes);
    rank.gpu_workspace_bytes = device["gpu_workspace_bytes"].integer(0, limits::kMemoryBytes);
    for (const JsonField& item : device["streamed"].items()) rank.streamed.push_back(item.string());
  }
  // These fields repeat `devices`. An edit of only one copy must not be silently ignored.
  if (pipeline.given()) {
    size_t first = 0;
    for (const JsonField& stage : exactly(plan.pp, pipeline["stages"])) {
      if (read_range(stage["layers"]) != plan.ranks[first].layers) {
        stage["layers"].reject("is not what the stage's entries of 'devices' have");
      }
      first += plan.tp;
    }
  }
  if (!tensor.given()) return;
  plan.tp_source = tensor["source"].string();
  for (const auto& [module, style] : tensor["rules"].members()) {
    plan.tp_rules.emplace_back(module, style.string());
  }
  size_t index = 0;
  for (const JsonField& entry : exactly(count, tensor["ranks"])) {
    if (entry["device"].string() != plan.devices[index].name) {
      entry["device"].reject("is not the name of the same entry of 'devices'");
    }
    RankPlan& rank = plan.ranks[index++];
    rank.query_heads = read_range(entry["query_heads"]);
    rank.kv_heads = read_range(entry["kv_heads"]);
    rank.ffn = read_range(entry["ffn"]);
    rank.experts = read_range(entry["experts"]);
  }
}

Json devices_json(const Plan& plan) {
  Json::Array devices;
  for (const DevicePlan& device : plan.devices) {
    Json& entry =
        devices.emplace_back(Json::Object{{"name", device.name},
                                          {"budget_bytes", device.budget_bytes},
                                          {"budget_source", device.budget_source},
                                          {"weights_bytes", device.weights_bytes},
                                          {"kv_cache_bytes", device.kv_cache_bytes},
                                          {"scratch_bytes", device.scratch_bytes},
                                          {"total_bytes", device.total_bytes()},
                                          {"driver_reserve_bytes", device.driver_reserve_bytes},
                                          {"expert_cache_bytes", device.expert_cache_bytes}});
    if (plan.trains) {
      entry.set("optimizer_bytes", device.optimizer_bytes);
      entry.set("kept_activation_bytes", device.kept_activation_bytes);
    }
    if (devices.size() > plan.ranks.size()) continue;
    const RankPlan& rank = plan.ranks[devices.size() - 1];
    entry.set("host", rank.host.empty() ? Json() : Json(rank.host));
    entry.set("threads", rank.threads);
    entry.set("share", rank.share);
    entry.set("layers", range_json(rank.layers));
    entry.set("piece_bytes", rank.piece_bytes);
    entry.set("gpu_workspace_bytes", rank.gpu_workspace_bytes);
    entry.set("streamed", Json::array_of(rank.streamed));
  }
  return devices;
}

// `device_map` repeats `placements`. An edit of only one of them must not be silently ignored.
void check_device_map(const JsonField& map, const Plan& plan) {
  const auto members = map.members();
  std::map<std::string_view, std::string_view> stored;
  for (const auto& [module, device] : members) stored[module] = device.string();
  for (const ModulePlacement& entry : plan.placements) {
    if (stored[entry.module] == entry.stored) continue;
    map.reject(
        fmt::format("and 'placements' disagree on {}; to place modules by hand, use --device-map",
                    quote(entry.module)));
  }
}

Json speculation_json(const std::optional<SpeculationPlan>& speculation) {
  if (!speculation) return nullptr;
  const std::shared_ptr<const Plan>& draft = speculation->draft_plan;
  return Json::Object{{"method", kDraftMethodNames[static_cast<size_t>(speculation->method)]},
                      {"draft_cost", speculation->draft_cost},
                      {"verify_cost", speculation->verify_cost},
                      {"draft_plan", draft ? Json::parse(draft->to_json(), "the plan") : Json()}};
}

void read_speculation(const JsonField& root, Plan& plan) {
  plan.max_draft_tokens = root["max_draft_tokens"].integer_or(0, 0, kMaxDraftTokens);
  if (root["substitutes"].given())
    read_choice(root["substitutes"], kSubstitutesNames, plan.substitutes);
  const JsonField field = root["speculation"];
  if (!field.given()) return;
  SpeculationPlan& speculation = plan.speculation.emplace();
  read_choice(field["method"], kDraftMethodNames, speculation.method);
  speculation.draft_cost = field["draft_cost"].number();
  speculation.verify_cost = field["verify_cost"].number();
  if (const JsonField draft = field["draft_plan"]; draft.given()) {
    speculation.draft_plan =
        std::make_shared<const Plan>(Plan::from_json(draft.json().dump(), draft.where()));
  }
}

}  // namespace

std::string Plan::to_json() const {
  Json::Object map;
  Json::Array placed;
  for (const ModulePlacement& entry : placements) {
    map.emplace_back(entry.module, entry.stored);
    placed.emplace_back(Json::Object{{"module", entry.module},
                                     {"stored", entry.stored},
                                     {"prefill", entry.prefill},
                                     {"decode", entry.decode}});
  }
  Json::Array offered;
  for (const Suggestion& suggestion : suggestions) {
    offered.emplace_back(
        Json::Object{{"flags", Json::array_of(suggestion.flags)}, {"reason", suggestion.reason}});
  }
  Json::Object fields = {{"format_version", kFormatVersion},
                         {"model", model},
                         {"commit", Json::or_null(commit)},
                         {"fingerprint", fingerprint},
                         {"fits", fits}};
  std::ranges::move(options_json(*this), std::back_inserter(fields));
  fields.insert(fields.end(), {{"trains", trains},
                               {"recomputes", recomputes},
                               {"spare_host_bytes", spare_host_bytes},
                               {"chunk_tokens", chunk_tokens},
                               {"logit_rows", logit_rows},
                               {"piece_bytes", piece_bytes},
                               {"least_prefill_tokens", least_prefill_tokens},
                               {"gpu_workspace_bytes", gpu_workspace_bytes},
                               {"prompt_snapshots", prompt_snapshots},
                               {"max_draft_tokens", max_draft_tokens},
                               {"substitutes", kSubstitutesNames[static_cast<size_t>(substitutes)]},
                               {"speculation", speculation_json(speculation)},
                               {"devices", devices_json(*this)},
                               {"device_map", std::move(map)},
                               {"placements", std::move(placed)},
                               {"offloaded_bytes", offloaded_bytes},
                               {"host_overhead_bytes", host_overhead_bytes},
                               {"predicted_peak_rss_bytes", predicted_peak_rss_bytes},
                               {"predicted_tokens_per_second", predicted_tokens_per_second},
                               {"tensor_parallel", tensor_parallel_json(*this)},
                               {"pipeline_parallel", pipeline_parallel_json(*this)},
                               {"shortfall_bytes", shortfall_bytes},
                               {"suggestions", std::move(offered)},
                               {"notes", Json::array_of(notes)},
                               {"idle_modules", Json::array_of(idle_modules)},
                               {"runnable", runnable},
                               {"estimated", Json::array_of(estimated)},
                               {"unknown", Json::array_of(unknown)}});
  return Json(std::move(fields)).dump(2);
}

Plan Plan::from_json(std::string_view json, std::string_view where) {
  const Json document = Json::parse(json, where);
  const JsonField root(document, std::string(where));
  const JsonField version = root["format_version"];
  if (!version.given()) version.reject("is missing; a plan is what `shardfit plan --json` prints");
  if (version.integer(1, INT64_MAX) > kFormatVersion) {
    version.reject(
        fmt::format("is newer than {}, the last that this program reads", kFormatVersion));
  }

  Plan plan;
  plan.model = root["model"].string();
  plan.fingerprint = root["fingerprint"].string();
  read_options(root, plan);
  plan.trains = root["trains"].boolean_or(false);
  plan.recomputes = root["recomputes"].boolean_or(false);
  plan.spare_host_bytes = read_optional_bytes(root["spare_host_bytes"]);
  plan.chunk_tokens = root["chunk_tokens"].integer(1, limits::kChunkTokens);
  plan.logit_rows = root["logit_rows"].integer(1, limits::kChunkTokens);
  plan.piece_bytes = read_bytes(root["piece_bytes"]);
  plan.least_prefill_tokens =
      root["least_prefill_tokens"].integer_or(plan.least_prefill_tokens, 1, limits::kChunkTokens);
  plan.gpu_workspace_bytes = read_optional_bytes(root["gpu_workspace_bytes"]);
  plan.offloaded_bytes = read_bytes(root["offloaded_bytes"]);
  plan.host_overhead_bytes = read_bytes(root["host_overhead_bytes"]);
  plan.predicted_peak_rss_bytes = read_bytes(root["predicted_peak_rss_bytes"]);
  plan.predicted_tokens_per_second = root["predicted_tokens_per_second"].number();
  plan.fits = root["fits"].boolean();
  plan.shortfall_bytes = read_bytes(root["shortfall_bytes"]);
  plan.notes = read_strings(root["notes"]);
  plan.idle_modules = read_strings(root["idle_modules"]);
  plan.runnable = root["runnable"].boolean_or(true);
  plan.estimated = read_strings(root["estimated"]);
  plan.unknown = read_strings(root["unknown"]);
  if (root["commit"].given()) plan.commit = root["commit"].string();
  for (const JsonField& device : root["devices"].items()) {
    plan.devices.push_back({device["name"].string(), read_bytes(device["budget_bytes"]),
                            device["budget_source"].string(), read_bytes(device["weights_bytes"]),
                            read_bytes(device["kv_cache_bytes"]),
                            read_bytes(device["scratch_bytes"]),
                            read_optional_bytes(device["driver_reserve_bytes"]),
                            read_optional_bytes(device["expert_cache_bytes"]),
                            read_optional_bytes(device["optimizer_bytes"]),
                            read_optional_bytes(device["kept_activation_bytes"])});
  }
  for (const JsonField& entry : root["placements"].items()) {
    plan.placements.push_back({entry["module"].string(), entry["stored"].string(),
                               entry["prefill"].string(), entry["decode"].string()});
  }
  for (const JsonField& entry : root["suggestions"].items()) {
    plan.suggestions.push_back({read_strings(entry["flags"]), entry["reason"].string()});
  }
  check_device_map(root["device_map"], plan);
  plan.prompt_snapshots = root["prompt_snapshots"].boolean_or(false);
  read_speculation(root, plan);
  read_ranks(root, plan);
  return plan;
}

Plan Plan::read(const fs::path& path) {
  return from_json(read_file(path, limits::kConfigBytes), printable(path.string()));
}

std::string Plan::exported_device_map() const {
  if (!ranks.empty()) fail("a plan with --tp or --pp is no device map; plan without them");
  if (!quantize.empty() || !quantize_head.empty()) {
    fail(
        "transformers does not --quantize as it loads, so this device map would not hold; plan "
        "what compress writes instead");
  }
  Json::Object map;
  for (const ModulePlacement& entry : placements) {
    Json device = kDisk;
    if (entry.stored != kDisk) {
      const DeviceName name = DeviceName::parse(entry.stored, "the plan");
      device = name.is_host() ? Json("cpu") : Json(name.index);
    }
    map.emplace_back(entry.module, std::move(device));
  }
  for (const std::string& module : idle_modules) map.emplace_back(module, "cpu");
  return Json(std::move(map)).dump(2);
}

}  // namespace shardfit
