#include "runtime/executor.h"

#include <algorithm>

#include "base/error.h"
#include "device/blocking.h"
#include "device/host_call.h"
#include "device/local_index.h"
#include "quant/gpu_workspace.h"
#include "runtime/weight_loader.h"

namespace shardfit {

KvSlots make_kv_slots(const Graph& model, const RuntimeConfig& config) {
  std::vector<WindowRing> rings;
  for (const LayerState& state : model.states) {
    const int64_t pages = ring_pages(state, config);
    if (pages == 0) continue;
    rings.push_back(state.recurrent_floats > 0 ? kRecurrentState
                                               : WindowRing{state.window, pages * kPageTokens});
  }
  return {config.batch, config.context, std::move(rings)};
}

void check_output_index(int64_t output, int64_t outputs) {
  if (output >= 0 && output < outputs) return;
  fail<Error>("the last call has {} outputs, and none numbered {}", outputs, output);
}

Executor::Executor(std::shared_ptr<const Graph> model, const Placement& placement, Devices devices,
                   std::vector<File> shards, const Reporter& reporter, const CheckConfig& checks,
                   const Taps& taps)
    : model_(std::move(model)),
      config_(placement.config),
      files_(*model_, placement.units, std::move(shards)),
      devices_(std::move(devices.all)),
      communicator_(std::move(devices.communicator)),
      copier_(devices_, placement.devices, CheckedCopier::pairs_of(placement), checks),
      arenas_(devices_.size()),
      kv_slots_(make_kv_slots(*model_, config_)),
      experts_(*model_, placement, files_, devices_, arenas_, copier_, reporter),
      batch_(model_->config, config_) {
  set_taps(taps);
  if (checks.record_traces) tap_blocks();
  std::set<ActivationId> tapped;
  for (const auto& [value, tap] : taps_) tapped.insert(value);
  const MemoryProfile profile(*model_, config_);
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (devices_[i])
      arenas_[i] = Arena(*devices_[i], static_cast<int>(i), *model_, placement, profile);
    stream_slots_freed_.emplace_back(arenas_[i].stream_slots.size());
  }
  for (const Phase phase : {Phase::decode, Phase::prefill}) {
    if (phase == Phase::prefill && !placement.has_separate_prefill()) break;
    PhaseSchedule& schedule = schedules_.emplace_back(prepare(
        lower(*model_, placement, phase, profile, arenas_, files_, tapped), placement.uses_disk()));
    if (schedule.lm_head.empty()) continue;
    schedule.logits = operand_of(model_->units.back().output(), *model_, profile,
                                 arenas_[schedule.lm_head_device()]);
  }
  schedule_ = &schedules_.front();
  logits_row_.resize(schedule_->logits.width);
  if (profile.has_experts())
    routed_experts_.reserve(config_.chunk_tokens * model_->config.routing.top_k);
  try {
    copier_.test_links();  // A bad link found here avoids loading the weights twice.
    WeightLoader(*model_, config_.threads, files_, reporter).load(devices_, arenas_);
    pin_offloaded_memory(placement, reporter);
  } catch (...) {
    drain(devices_);
    throw;
  }
}

Executor::~Executor() {
  drain(devices_);
}

void Executor::set_taps(const Taps& taps) {
  for (const PlacementUnit& unit : model_->units) {
    for (const Node& node : unit.nodes) {
      const auto tap = taps.find(model_->activations[node.output].name);
      if (tap == taps.end()) continue;
      taps_[node.output] = [callback = tap->second](int /*device*/,
                                                    const std::vector<float>& values) {
        callback(values);
      };
    }
  }
  if (taps_.size() != taps.size()) fail<Error>("a tap names no value that the model computes");
}

void Executor::tap_blocks() {
  const std::vector<PlacementUnit>& units = model_->units;
  for (int index = 0; index < model_->lm_head(); ++index) {
    const PlacementUnit& unit = units[index];
    // An MoE block ends in its second unit, and a rank may have only a shard of the embedding.
    if (unit.module.empty() || unit.nodes.empty() || !unit.children.empty() ||
        unit.precedes_blocks || model_->activations[unit.output()].width != model_->config.hidden) {
      continue;
    }
    const bool has_experts = index > 0 && !units[index - 1].children.empty();
    const std::string& module = units[has_experts ? index - 1 : index].module;
    taps_[unit.output()] = [this, &module, has_experts](int device, std::vector<float> values) {
      trace_.push_back({module, copier_.name(device).text(), has_experts, std::move(values)});
    };
  }
}

Executor::PhaseSchedule Executor::prepare(std::vector<Segment> segments, bool uses_disk) {
  PhaseSchedule schedule;
  std::vector<StoredRange> cycle;
  for (Segment& segment : segments) {
    const size_t first_read = cycle.size();
    for (const Segment::Read& read : segment.reads) {
      if (segment.storage_device == UnitPlacement::kOnDisk && segment.gather_by == nullptr)
        cycle.push_back(read.from);
    }
    std::unique_ptr<Program> program;
    if (!segment.ops.empty()) {
      program =
          devices_[segment.device]->prepare(std::move(segment.ops), arenas_[segment.device].call);
    }
    auto& part = segment.rows == RowKind::logits ? schedule.lm_head : schedule.body;
    part.push_back({std::move(segment), std::move(program), first_read});
  }
  if (uses_disk) schedule.read_ahead = ReadAhead(files_.files(), std::move(cycle));
  return schedule;
}

void Executor::pin_offloaded_memory(const Placement& placement, const Reporter& reporter) {
  // Memory that is pinned for one GPU is pinned for all, and GPUs have the lowest indices.
  std::map<int, int> readers;
  for (const UnitPlacement& unit_placement : placement.units) {
    const int owner = unit_placement.storage_device != UnitPlacement::kSame
                          ? unit_placement.storage_device
                          : unit_placement.device;
    const int reader = unit_placement.device_for(Phase::prefill);
    if (reader == owner) continue;
    int& first = readers.try_emplace(owner, reader).first->second;
    first = std::min(first, reader);
  }
  for (const auto& [owner, reader] : readers) {
    if (pins_.emplace_back(devices_[reader]->pin(host_bytes(arenas_[owner].all)))) continue;
    reporter.warn(fmt::format("the driver would not pin the memory of {}, so {} reads it slowly",
                              placement.devices[owner].name.text(),
                              placement.devices[reader].name.text()));
  }
}

void Executor::forward(std::span<const BatchToken> tokens) {
  next_batch().set(tokens, kv_slots_);
  try {
    run_batch();
  } catch (...) {
    // The KV cache of these slots lacks the later layers, so it must not be reused.
    for (const BatchToken& token : tokens) kv_slots_.truncate(token.slot, 0);
    throw;
  }
}

ForwardBatch& Executor::next_batch() {
  synchronize();
  return batch_;
}

void Executor::run_batch() {
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (devices_[i]) batch_.copy_to(*devices_[i], arenas_[i]);
  }
  launch_ = batch_.launch();
  schedule_ =
      config_.phase_of(launch_.tokens) == Phase::prefill ? &schedules_.back() : &schedules_.front();
  schedule_->read_ahead.begin_call();
  for (PreparedSegment& segment : schedule_->body) run(segment);
}

Region Executor::compute_logits(int64_t output) {
  check_output_index(output, launch_.outputs);
  if (output < launch_.logits.begin || output >= launch_.logits.end) {
    launch_.logits = {output, std::min(output + config_.logit_rows, launch_.outputs)};
    is_verified_ = false;
    for (PreparedSegment& segment : schedule_->lm_head) run(segment);
  }
  const uint64_t row_bytes = schedule_->logits.width * sizeof(float);
  return schedule_->logits.region.part((output - launch_.logits.begin) * row_bytes, row_bytes);
}

// Verifies once after each run of the LM head, because a fault may start at any time.
void Executor::verify() {
  if (!is_verified_) copier_.verify();
  is_verified_ = true;
}

std::span<float> Executor::logits(int64_t output) {
  if (schedule_->lm_head.empty()) return {};
  download_sync(*devices_[schedule_->lm_head_device()], compute_logits(output),
                std::span(logits_row_));
  verify();
  return logits_row_;
}

bool Executor::can_sample() const {
  const int device = schedule_->lm_head_device();
  return devices_[device]->sampler() != nullptr &&
         arenas_[device].call.workspace.bytes >=
             gpu::sampling_workspace_bytes(std::min(config_.context, model_->config.vocabulary));
}

SampleResult Executor::sample(int64_t output, const Sampling& sampling,
                              std::span<const TokenId> penalized, double uniform) {
  const int device = schedule_->lm_head_device();
  const SampleResult sampled = devices_[device]->sampler()->sample(
      compute_logits(output), arenas_[device].call.workspace, sampling, penalized, uniform);
  verify();
  return sampled;
}

void Executor::run(PreparedSegment& prepared) {
  const Segment& segment = prepared.segment;
  const int64_t rows = launch_.count(segment.rows);
  if (rows == 0) return;
  Device& device = *devices_[segment.device];

  if (segment.transfer) transfer(*segment.transfer, segment.device, rows);
  if (const auto& offload = segment.kv_offload) {
    for (const Range pages : batch_.pages_held(offload->ring_pages)) {
      device.upload(host_bytes(offload->pages_of(offload->host_copy, pages)),
                    offload->pages_of(offload->device_copy, pages));
    }
  }
  if (!segment.reads.empty()) queue_reads(prepared);

  if (const auto& experts = segment.streamed_experts) {
    experts_.run({segment.device, experts->first, experts->second, *prepared.program, launch_,
                  schedule_->read_ahead});
  } else if (prepared.program) {
    device.run(*prepared.program, launch_);
  }
  if (!segment.reads.empty())
    stream_slots_freed_[segment.device][segment.stream_slot] = device.record(Queue::compute);

  if (const auto& offload = segment.kv_offload) {
    for (const Range pages : batch_.pages_written(offload->ring_pages)) {
      device.download(offload->pages_of(offload->device_copy, pages),
                      host_bytes(offload->pages_of(offload->host_copy, pages)));
    }
  }
  if (segment.communication) communicate(*segment.communication, rows);
  if (segment.tapped) {
    std::vector<float> values(rows * segment.tapped->second.width);
    download_sync(device, segment.tapped->second.region, std::span(values));
    taps_[segment.tapped->first](segment.device, std::move(values));
  }
}

void Executor::transfer(const Segment::Transfer& request, int device, int64_t rows) {
  const uint64_t bytes = rows * request.from.width * sizeof(float);
  copier_.transfer({request.source, device}, request.from.region.part(0, bytes),
                   request.to.region.part(0, bytes));
  if (request.expert_count == 0) return;
  // Kernels use the routed experts as indices, so corruption must be caught before the checksums
  // are compared.
  routed_experts_.resize(bytes / sizeof(RoutedExpert));
  download_sync(*devices_[device], request.to.region, std::span(routed_experts_));
  if (is_valid_routing(routed_experts_, std::ssize(routed_experts_) / rows, request.expert_count))
    return;
  copier_.verify();
  FaultCollector findings;
  add_bad_link(findings, copier_.name(request.source), copier_.name(device),
               "the choices of experts");
  findings.throw_if_any();
}

void Executor::communicate(const Segment::Communication& request, int64_t rows) {
  const auto filled = [&](const Operand& operand) {
    return operand.region.part(0, rows * operand.width * sizeof(float));
  };
  if (!request.peer)
    return communicator_->all_reduce(filled(*request.input), filled(*request.output));
  request.input ? communicator_->send(*request.peer, filled(*request.input))
                : communicator_->receive(*request.peer, filled(*request.output));
}

void Executor::queue_reads(const PreparedSegment& prepared) {
  const Segment& segment = prepared.segment;
  Device& device = *devices_[segment.device];
  const auto fetch = [&](const StoredRange& from, uint64_t skipped, const Region& to) {
    if (segment.storage_device == UnitPlacement::kOnDisk) {
      disk_bytes_ += to.bytes;
      return device.read(files_.files()[from.shard], from.offset + skipped, to);
    }
    copier_.stream_weights(
        {segment.storage_device, segment.device},
        arenas_[segment.storage_device].all.part(from.offset + skipped, to.bytes), to);
  };
  device.await(Queue::copy, stream_slots_freed_[segment.device][segment.stream_slot]);
  for (size_t i = 0; i < segment.reads.size(); ++i) {
    const auto& [from, to, ids_per_run, skipped_ids] = segment.reads[i];
    if (segment.storage_device == UnitPlacement::kOnDisk && segment.gather_by == nullptr) {
      schedule_->read_ahead.begin_read(prepared.first_read + i);
    }
    if (ids_per_run == 0) {
      fetch(from, 0, to);
      continue;
    }
    uint64_t filled = 0;
    for (const TokenRecord& token : batch_.records()) {
      if (const int64_t row = local_index(segment.local_rows, token.*segment.gather_by); row >= 0) {
        fetch(from, (skipped_ids + row) / ids_per_run * from.bytes, to.part(filled, from.bytes));
      }
      filled += from.bytes;
    }
  }
  device.await(Queue::compute, device.record(Queue::copy));
}

void Executor::check_weights() const {
  check_unquantized_weights(*model_, files_);
}

uint64_t Executor::scan_weights() {
  synchronize();
  uint64_t bytes = 0;
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (!devices_[i]) continue;
    devices_[i]->scan(arenas_[i].own_weights);
    devices_[i]->record(Queue::compute).wait();
    bytes += arenas_[i].own_weights.bytes;
  }
  schedule_ = &schedules_.front();
  launch_ = {};
  for (const auto* part : {&schedule_->body, &schedule_->lm_head}) {
    for (const PreparedSegment& prepared : *part) {
      if (prepared.segment.reads.empty() || prepared.segment.gather_by != nullptr) continue;
      queue_reads(prepared);
      devices_[prepared.segment.device]->record(Queue::compute).wait();
      for (const Segment::Read& read : prepared.segment.reads) bytes += read.from.bytes;
    }
  }
  return bytes;
}

// The compute queue waits for every copy on its device, so waiting for that queue is enough.
void Executor::synchronize() {
  for (const auto& device : devices_) {
    if (device) device->record(Queue::compute).wait();
  }
}

}  // namespace shardfit
