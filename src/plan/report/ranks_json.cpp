#include "plan/report/ranks_json.h"

#include "base/error.h"
#include "base/limits.h"

namespace shardfit {
namespace {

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

}  // namespace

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

void add_rank_json(const RankPlan& rank, Json& device) {
  device.set("host", rank.host.empty() ? Json() : Json(rank.host));
  device.set("threads", rank.threads);
  device.set("share", rank.share);
  device.set("layers", range_json(rank.layers));
  device.set("piece_bytes", rank.piece_bytes);
  device.set("gpu_workspace_bytes", rank.gpu_workspace_bytes);
  device.set("streamed", Json::array_of(rank.streamed));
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

}  // namespace shardfit
