#include "runtime/executor.h"

#include <algorithm>

#include "base/error.h"
#include "device/blocking.h"
#include "device/host_call.h"
#include "device/local_index.h"
#include "quant/gpu_workspace.h"
#include "runtime/loader.h"

namespace shardfit {

Sequences sequences_for(const Graph& model, const RuntimeConfig& sizing) {
  std::vector<WindowRing> rings;
  for (const LayerState& state : model.states) {
    const int64_t pages = ring_pages(state, sizing);
    if (pages == 0) continue;
    rings.push_back(state.recurrent_floats > 0 ? kFixedState
                                               : WindowRing{state.window, pages * kPageTokens});
  }
  return {sizing.batch, sizing.context, std::move(rings)};
}

void check_output(int64_t output, int64_t outputs) {
  if (output >= 0 && output < outputs) return;
  fail<Error>("the last call has {} outputs, and none numbered {}", outputs, output);
}

Executor::Executor(std::shared_ptr<const Graph> model, const Placement& placement, Devices devices,
                   std::vector<File> shards, const Reporter& reporter,
                   const Precautions& precautions, const Taps& taps)
    : model_(std::move(model)),
      sizing_(placement.config),
      files_(*model_, placement.units, std::move(shards)),
      devices_(std::move(devices.all)),
      link_(std::move(devices.link)),
      courier_(devices_, placement.devices, Courier::ways_of(placement), precautions),
      arenas_(devices_.size()),
      sequences_(sequences_for(*model_, sizing_)),
      experts_(*model_, placement, files_, devices_, arenas_, courier_, reporter),
      inputs_(model_->config, sizing_) {
  set_taps(taps);
  if (precautions.traces) tap_blocks();
  std::set<ActivationId> tapped;
  for (const auto& [value, tap] : taps_) tapped.insert(value);
  const MemoryProfile footprint(*model_, sizing_);
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (devices_[i])
      arenas_[i] = Arena(*devices_[i], static_cast<int>(i), *model_, placement, footprint);
    slots_freed_.emplace_back(arenas_[i].slots.size());
  }
  for (const Phase phase : {Phase::decode, Phase::prefill}) {
    if (phase == Phase::prefill && !placement.has_separate_prefill()) break;
    Route& route = routes_.emplace_back(
        prepare(lower(*model_, placement, phase, footprint, arenas_, files_, tapped),
                placement.uses_disk()));
    if (route.head.empty()) continue;
    route.logits =
        operand_of(model_->units.back().output(), *model_, footprint, arenas_[route.head_device()]);
  }
  route_ = &routes_.front();
  logits_row_.resize(route_->logits.width);
  if (footprint.has_experts())
    choices_.reserve(sizing_.chunk_tokens * model_->config.routing.top_k);
  try {
    courier_.test_links();  // A bad link found here avoids loading the weights twice.
    Loader(*model_, sizing_.threads, files_, reporter).load(devices_, arenas_);
    pin_lenders(placement, reporter);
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
    for (const Node& step : unit.nodes) {
      const auto tap = taps.find(model_->activations[step.output].name);
      if (tap == taps.end()) continue;
      taps_[step.output] = [take = tap->second](int /*device*/, const std::vector<float>& values) {
        take(values);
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
      trace_.push_back({module, courier_.name(device).text(), has_experts, std::move(values)});
    };
  }
}

Executor::Route Executor::prepare(std::vector<Stage> stages, bool uses_disk) {
  Route route;
  std::vector<StoredRange> cycle;
  for (Stage& stage : stages) {
    const size_t first_read = cycle.size();
    for (const Stage::Read& read : stage.reads) {
      if (stage.store == UnitPlacement::kOnDisk && stage.gathers == nullptr)
        cycle.push_back(read.from);
    }
    std::unique_ptr<Program> program;
    if (!stage.ops.empty()) {
      program = devices_[stage.device]->prepare(std::move(stage.ops), arenas_[stage.device].call);
    }
    auto& part = stage.rows == RowKind::logits ? route.head : route.body;
    part.push_back({std::move(stage), std::move(program), first_read});
  }
  if (uses_disk) route.read_ahead = ReadAhead(files_.files(), std::move(cycle));
  return route;
}

void Executor::pin_lenders(const Placement& placement, const Reporter& reporter) {
  // Memory that is pinned for one GPU is pinned for all, and GPUs have the lowest indices.
  std::map<int, int> borrowers;
  for (const UnitPlacement& home : placement.units) {
    const int lender =
        home.storage_device != UnitPlacement::kSame ? home.storage_device : home.device;
    const int borrower = home.device_for(Phase::prefill);
    if (borrower == lender) continue;
    int& first = borrowers.try_emplace(lender, borrower).first->second;
    first = std::min(first, borrower);
  }
  for (const auto& [lender, borrower] : borrowers) {
    if (pins_.emplace_back(devices_[borrower]->pin(host_bytes(arenas_[lender].all)))) continue;
    reporter.warn(fmt::format("the driver would not pin the memory of {}, so {} reads it slowly",
                              placement.devices[lender].name.text(),
                              placement.devices[borrower].name.text()));
  }
}

void Executor::forward(std::span<const BatchToken> tokens) {
  next_inputs().set(tokens, sequences_);
  try {
    run_inputs();
  } catch (...) {
    // The KV cache of these slots lacks the later layers, so it must not be reused.
    for (const BatchToken& token : tokens) sequences_.truncate(token.sequence, 0);
    throw;
  }
}

CallInputs& Executor::next_inputs() {
  settle();
  return inputs_;
}

void Executor::run_inputs() {
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (devices_[i]) inputs_.send(*devices_[i], arenas_[i]);
  }
  launch_ = inputs_.launch();
  route_ = sizing_.phase_of(launch_.tokens) == Phase::prefill ? &routes_.back() : &routes_.front();
  route_->read_ahead.begin_call();
  for (PreparedStage& stage : route_->body) run(stage);
}

Region Executor::compute_logits(int64_t output) {
  check_output(output, launch_.outputs);
  if (output < launch_.logits.begin || output >= launch_.logits.end) {
    launch_.logits = {output, std::min(output + sizing_.logit_rows, launch_.outputs)};
    is_vouched_for_ = false;
    for (PreparedStage& stage : route_->head) run(stage);
  }
  const uint64_t row_bytes = route_->logits.width * sizeof(float);
  return route_->logits.region.part((output - launch_.logits.begin) * row_bytes, row_bytes);
}

// Verifies once after each run of the LM head, because a fault may start at any time.
void Executor::vouch() {
  if (!is_vouched_for_) courier_.check();
  is_vouched_for_ = true;
}

std::span<float> Executor::logits(int64_t output) {
  if (route_->head.empty()) return {};
  download_sync(*devices_[route_->head_device()], compute_logits(output), std::span(logits_row_));
  vouch();
  return logits_row_;
}

bool Executor::can_pick() const {
  const int device = route_->head_device();
  return devices_[device]->sampler() != nullptr &&
         arenas_[device].call.workspace.bytes >=
             gpu::sampling_workspace_bytes(std::min(sizing_.context, model_->config.vocabulary));
}

SampleResult Executor::pick(int64_t output, const Sampling& sampling,
                            std::span<const TokenId> penalized, double uniform) {
  const int device = route_->head_device();
  const SampleResult picked = devices_[device]->sampler()->sample(
      compute_logits(output), arenas_[device].call.workspace, sampling, penalized, uniform);
  vouch();
  return picked;
}

void Executor::run(PreparedStage& prepared) {
  const Stage& stage = prepared.stage;
  const int64_t rows = launch_.count(stage.rows);
  if (rows == 0) return;
  Device& device = *devices_[stage.device];

  if (stage.transfer) transfer(*stage.transfer, stage.device, rows);
  if (const auto& loan = stage.cache_loan) {
    for (const Range pages : inputs_.pages_held(loan->ring_pages)) {
      device.upload(host_bytes(loan->pages_of(loan->home, pages)),
                    loan->pages_of(loan->borrowed, pages));
    }
  }
  if (!stage.reads.empty()) queue_reads(prepared);

  if (const auto& experts = stage.experts) {
    experts_.run({stage.device, experts->first, experts->second, *prepared.program, launch_,
                  route_->read_ahead});
  } else if (prepared.program) {
    device.run(*prepared.program, launch_);
  }
  if (!stage.reads.empty()) slots_freed_[stage.device][stage.slot] = device.record(Queue::compute);

  if (const auto& loan = stage.cache_loan) {
    for (const Range pages : inputs_.pages_written(loan->ring_pages)) {
      device.download(loan->pages_of(loan->borrowed, pages),
                      host_bytes(loan->pages_of(loan->home, pages)));
    }
  }
  if (stage.exchange) exchange(*stage.exchange, rows);
  if (stage.tapped) {
    std::vector<float> values(rows * stage.tapped->second.width);
    download_sync(device, stage.tapped->second.region, std::span(values));
    taps_[stage.tapped->first](stage.device, std::move(values));
  }
}

void Executor::transfer(const Stage::Transfer& what, int device, int64_t rows) {
  const uint64_t bytes = rows * what.from.width * sizeof(float);
  courier_.transfer({what.source, device}, what.from.region.part(0, bytes),
                    what.to.region.part(0, bytes));
  if (what.experts == 0) return;
  // Kernels use the routed experts as indices, so corruption must be caught before the checksums
  // are compared.
  choices_.resize(bytes / sizeof(RoutedExpert));
  download_sync(*devices_[device], what.to.region, std::span(choices_));
  if (are_possible(choices_, std::ssize(choices_) / rows, what.experts)) return;
  courier_.check();
  FaultCollector findings;
  add_bad_link(findings, courier_.name(what.source), courier_.name(device),
               "the choices of experts");
  findings.throw_if_any();
}

void Executor::exchange(const Stage::Exchange& what, int64_t rows) {
  const auto filled = [&](const Operand& operand) {
    return operand.region.part(0, rows * operand.width * sizeof(float));
  };
  if (!what.peer) return link_->all_reduce(filled(*what.given), filled(*what.taken));
  what.given ? link_->send(*what.peer, filled(*what.given))
             : link_->receive(*what.peer, filled(*what.taken));
}

void Executor::queue_reads(const PreparedStage& prepared) {
  const Stage& stage = prepared.stage;
  Device& device = *devices_[stage.device];
  const auto fetch = [&](const StoredRange& from, uint64_t skipped, const Region& to) {
    if (stage.store == UnitPlacement::kOnDisk) {
      disk_bytes_ += to.bytes;
      return device.read(files_.files()[from.shard], from.offset + skipped, to);
    }
    courier_.lend({stage.store, stage.device},
                  arenas_[stage.store].all.part(from.offset + skipped, to.bytes), to);
  };
  device.await(Queue::copy, slots_freed_[stage.device][stage.slot]);
  for (size_t i = 0; i < stage.reads.size(); ++i) {
    const auto& [from, to, ids_per_run, skipped_ids] = stage.reads[i];
    if (stage.store == UnitPlacement::kOnDisk && stage.gathers == nullptr) {
      route_->read_ahead.reach(prepared.first_read + i);
    }
    if (ids_per_run == 0) {
      fetch(from, 0, to);
      continue;
    }
    uint64_t filled = 0;
    for (const TokenRecord& token : inputs_.records()) {
      if (const int64_t row = local_index(stage.held, token.*stage.gathers); row >= 0) {
        fetch(from, (skipped_ids + row) / ids_per_run * from.bytes, to.part(filled, from.bytes));
      }
      filled += from.bytes;
    }
  }
  device.await(Queue::compute, device.record(Queue::copy));
}

void Executor::check_weights() const {
  check_plain_weights(*model_, files_);
}

uint64_t Executor::scan_weights() {
  settle();
  uint64_t bytes = 0;
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (!devices_[i]) continue;
    devices_[i]->scan(arenas_[i].own_weights);
    devices_[i]->record(Queue::compute).wait();
    bytes += arenas_[i].own_weights.bytes;
  }
  route_ = &routes_.front();
  launch_ = {};
  for (const auto* part : {&route_->body, &route_->head}) {
    for (const PreparedStage& prepared : *part) {
      if (prepared.stage.reads.empty() || prepared.stage.gathers != nullptr) continue;
      queue_reads(prepared);
      devices_[prepared.stage.device]->record(Queue::compute).wait();
      for (const Stage::Read& read : prepared.stage.reads) bytes += read.from.bytes;
    }
  }
  return bytes;
}

// The compute queue waits for every copy on its device, so waiting for that queue is enough.
void Executor::settle() {
  for (const auto& device : devices_) {
    if (device) device->record(Queue::compute).wait();
  }
}

}  // namespace shardfit
