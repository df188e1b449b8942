// Serializes `Verification` and `Checkup` to JSON.

#include "base/faults.h"
#include "base/strings.h"
#include "shardfit/diagnosis.h"

namespace shardfit {
namespace {

Json block_json(const BlockError& block) {
  return Json::Object{{"module", block.module}, {"device", block.device}, {"error", block.error}};
}

Json verdict(const std::vector<Fault>& faults, const std::vector<std::string>& symptoms) {
  Json fields = Json::Object{{"ok", symptoms.empty()}, {"faults", faults_json(faults)}};
  if (!symptoms.empty()) fields.set("error", join(symptoms, "; "));
  return fields;
}

}  // namespace

std::string Verification::to_json() const {
  Json::Array listed;
  for (const BlockError& block : blocks) listed.push_back(block_json(block));
  Json fields = verdict(faults, symptoms);
  fields.set("max_logit_error", Json::or_null(max_logit_error));
  fields.set("first_divergence", first_divergence ? block_json(*first_divergence) : Json());
  fields.set("tokens", tokens);
  fields.set("blocks", std::move(listed));
  return fields.dump();
}

std::string Checkup::to_json() const {
  Json::Array device_list;
  for (const DeviceReport& device : devices) {
    device_list.emplace_back(
        Json::Object{{"name", device.name},
                     {"ok", device.ok},
                     {"budget_bytes", device.budget_bytes},
                     {"shares_cores", device.shares_cores},
                     {"read_bytes_per_second", Json::or_null(device.read_bytes_per_second)},
                     {"flops", Json::or_null(device.flops)}});
  }
  Json::Array link_list;
  for (const LinkReport& link : links) {
    link_list.emplace_back(
        Json::Object{{"from", link.from},
                     {"to", link.to},
                     {"ok", link.ok},
                     {"bytes_per_second", Json::or_null(link.bytes_per_second)}});
  }
  Json fields = verdict(faults, symptoms);
  fields.set("devices", std::move(device_list));
  fields.set("links", std::move(link_list));
  fields.set("disk", disk ? Json::Object{{"folder", disk->folder},
                                         {"read_bytes_per_second", disk->read_bytes_per_second},
                                         {"direct_io", disk->is_direct}}
                          : Json());
  fields.set("limits", Json::Object{{"memory_bytes", limits.memory_bytes},
                                    {"memory_source", limits.memory_source},
                                    {"cores", limits.cores},
                                    {"cgroup_cpu_quota", Json::or_null(limits.cpu_quota)},
                                    {"numa_nodes", limits.numa_nodes},
                                    {"instruction_set", limits.instruction_set},
                                    {"driver", limits.driver},
                                    {"nccl", limits.nccl},
                                    {"mpi", limits.mpi},
                                    {"blas", limits.blas}});
  return fields.dump();
}

}  // namespace shardfit
