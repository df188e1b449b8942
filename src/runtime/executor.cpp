#include "runtime/executor.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "device/host_call.h"
#include "model/passes/substitute.h"
#include "quant/gpu_workspace.h"
#include "runtime/host_view.h"

namespace shardfit {

KvPool make_kv_pool(const Graph& model, const RuntimeConfig& config) {
  std::vector<WindowRing> rings;
  bool is_recurrent = false;
  for (const LayerState& state : model.states) {
    const int64_t pages = ring_pages(state, config);
    is_recurrent |= state.recurrent_floats > 0;
    if (pages > 0 && state.recurrent_floats == 0)
      rings.push_back({state.window, pages * kPageTokens});
  }
  return KvPool(config, std::move(rings), is_recurrent);
}

void check_output_index(int64_t output, int64_t outputs) {
  if (output >= 0 && output < outputs) return;
  fail<Error>("the last call has {} outputs, and none numbered {}", outputs, output);
}

Executor::Executor(std::shared_ptr<const Graph> model, const Placement& placement,
                   std::vector<std::unique_ptr<Device>> devices, std::vector<File> shards,
                   const Reporter& reporter, const CheckConfig& checks,
                   std::unique_ptr<Communicator> communicator)
    : model_(std::move(model)),
      assignment_(placement.units),
      profile_(*model_, placement.config),
      devices_(*model_, placement, profile_, std::move(devices), std::move(communicator), checks),
      weights_(*model_, placement, devices_, std::move(shards)),
      experts_(*model_, placement, profile_, devices_, weights_, reporter),
      kv_pool_(make_kv_pool(*model_, placement.config)),
      batch_(model_->config, placement.config) {
  if (checks.record_traces) choose_traced_outputs();
  std::set<ActivationId> outputs(model_->outputs.begin(), model_->outputs.end());
  for (const auto& [activation, block] : traced_) outputs.insert(activation);

  for (const Phase phase : {Phase::decode, Phase::prefill, Phase::draft}) {
    if (phase == Phase::prefill && !placement.has_separate_prefill()) continue;
    if (phase == Phase::draft && placement.config.substitutes == Substitutes::none) continue;
    PhaseSchedule& schedule = schedules_[phase] =
        prepare(lower(*model_, placement, phase, profile_, devices_, weights_, outputs));
    schedule.phase = phase;
    if (schedule.lm_head.empty()) continue;
    schedule.logits = operand(model_->units.back().output(), schedule.lm_head_device());
  }
  schedule_ = &schedules_.at(Phase::decode);
  logits_row_.resize(schedule_->logits.width);
  if (profile_.has_experts())
    routed_experts_.reserve(placement.config.chunk_tokens * model_->config.routing.top_k);

  try {
    devices_.copier().test_links();  // A bad link found here avoids loading the weights twice.
    load_weights(placement, reporter);
    devices_.pin_offloaded_memory(placement, reporter);
  } catch (...) {
    devices_.drain();
    throw;
  }
}

void Executor::load_weights(const Placement& placement, const Reporter& reporter) {
  const int threads = placement.config.threads;
  WeightLoader(*model_, threads, weights_, reporter).load(devices_);
  if (schedules_.contains(Phase::draft)) {
    const Graph substitutes = with_substitutes(*model_);
    WeightLoader(substitutes, threads, weights_, reporter).load_substitutes(devices_);
  }
  if (!placement.uses_disk()) return;
  const ReadAhead::Source source = weights_.choose_reads(placement, profile_);
  for (auto& [phase, schedule] : schedules_) schedule.read_ahead.start(source);
}

void Executor::choose_traced_outputs() {
  const std::vector<PlacementUnit>& units = model_->units;
  for (int index = 0; index < model_->lm_head(); ++index) {
    const PlacementUnit& unit = units[index];
    // An MoE block ends in its second unit, and a rank may have only a shard of the embedding.
    if (unit.module.empty() || unit.nodes.empty() || !unit.children.empty() ||
        unit.precedes_blocks || model_->activations[unit.output()].width != model_->config.hidden) {
      continue;
    }
    const bool has_experts = index > 0 && !units[index - 1].children.empty();
    traced_[unit.output()] = {units[has_experts ? index - 1 : index].module, "", has_experts};
  }
}

Executor::PhaseSchedule Executor::prepare(std::vector<Segment> segments) {
  PhaseSchedule schedule;
  std::vector<StoredRange> cycle;
  for (Segment& segment : segments) {
    SlotFill& fill = segment.streamed_weights;
    fill.first_read = cycle.size();
    if (fill.is_read_ahead()) {
      for (const SlotFill::Read& read : fill.reads) cycle.push_back(read.from);
    }
    if (!segment.ops.empty()) {
      segment.program = devices_[segment.device].prepare(std::move(segment.ops),
                                                         devices_.arena(segment.device).call);
    }
    auto& part = segment.rows == RowKind::logits ? schedule.lm_head : schedule.body;
    part.push_back(std::move(segment));
  }
  schedule.read_ahead = ReadAhead(std::move(cycle));
  return schedule;
}

void Executor::forward_with(WeightSet weights, std::span<const BatchToken> tokens) {
  const auto copy_hidden_states = [&](ActivationId /*input*/, std::span<float> rows) {
    std::ranges::fill(rows, 0.0F);
    for (size_t row = 0; row < tokens.size(); ++row)
      std::ranges::copy(tokens[row].hidden_state, &rows[row * model_->config.hidden]);
  };
  forward(tokens, {std::cref(copy_hidden_states)}, weights);  // A reference needs no allocation.
}

void Executor::forward(std::span<const BatchToken> tokens, const ForwardHooks& hooks,
                       WeightSet weights) {
  next_batch().set(tokens, kv_pool_, weights);
  try {
    run_batch(hooks);
  } catch (...) {
    // The KV cache of these slots lacks the later layers, so it must not be reused.
    for (const BatchToken& token : tokens) kv_pool_.free(token.slot);
    throw;
  }
}

ForwardBatch& Executor::next_batch() {
  devices_.synchronize();
  return batch_;
}

void Executor::run_batch(const ForwardHooks& hooks) {
  for (const int device : devices_.used()) batch_.copy_to(devices_[device], devices_.arena(device));
  launch_ = batch_.launch();
  for (const SnapshotCopy& copy : batch_.snapshot_copies()) copy_snapshot(copy);
  const Phase phase = batch_.weights() == WeightSet::substitute ? Phase::draft
                      : schedules_.contains(Phase::prefill)
                          ? profile_.config.phase_of(launch_.tokens)
                          : Phase::decode;
  schedule_ = &schedules_.at(phase);
  schedule_->read_ahead.begin_call();
  for (const Segment& segment : schedule_->body) run(segment, hooks);
}

void Executor::copy_snapshot(const SnapshotCopy& copy) {
  for (const int device : devices_.used()) {
    const Arena& arena = devices_.arena(device);
    for (const auto& [key, snapshot] : arena.snapshots) {
      if (key.second != copy.snapshot) continue;
      const LayerState& state = model_->states[key.first];
      const uint64_t bytes =
          ring_pages(state, profile_.config) * page_bytes(state, profile_.config);
      Region from = arena.caches.at(key.first).part(copy.slot * bytes, bytes);
      Region to = snapshot.part(copy.slot * bytes, bytes);
      if (copy.restores != 0) std::swap(from, to);
      if (devices_.name(device).is_host()) {
        devices_[device].upload(host_bytes(from), to);
        continue;
      }
      const int64_t width = std::gcd(from.word_count(), 1024);
      devices_.enqueue(
          device,
          rowwise::StridedCopy{
              {from.word_count() / width, width}, from, full_slice(width), to, full_slice(width)});
    }
  }
  // A GPU may be about to read a state that the host holds.
  devices_.synchronize();
}

Region Executor::compute_logits(int64_t output) {
  check_output_index(output, launch_.outputs);
  if (output < launch_.logits.begin || output >= launch_.logits.end) {
    launch_.logits = {output, std::min(output + profile_.config.logit_rows, launch_.outputs)};
    is_verified_ = false;
    for (const Segment& segment : schedule_->lm_head) run(segment, {});
  }
  const uint64_t row_bytes = schedule_->logits.width * sizeof(float);
  return schedule_->logits.region.part((output - launch_.logits.begin) * row_bytes, row_bytes);
}

void Executor::verify() {
  devices_.synchronize();
  devices_.copier().verify();
}

// Verifies once after each run of the LM head, because a fault may start at any time.
void Executor::verify_logits() {
  if (!is_verified_) devices_.copier().verify();
  is_verified_ = true;
}

std::span<float> Executor::logits(int64_t output) {
  if (schedule_->lm_head.empty()) return {};
  devices_.download(schedule_->lm_head_device(), compute_logits(output), std::span(logits_row_));
  verify_logits();
  return logits_row_;
}

void Executor::read_hidden_states(Range outputs, std::span<float> to) {
  check_output_index(outputs.end - 1, launch_.outputs);
  const int unit = model_->final_norm();
  const int device = assignment_[unit].device_for(schedule_->phase);
  const Operand states = operand(model_->units[unit].output(), device);
  devices_.download(device, states.region.words(outputs.scaled(states.width)), to);
}

SampleResult Executor::sample(int64_t output, const Sampling& sampling,
                              std::span<const TokenId> penalized, double uniform) {
  const int device = schedule_->lm_head_device();
  const SampleResult sampled = devices_[device].sampler()->sample(
      compute_logits(output), devices_.arena(device).call.workspace, sampling, penalized, uniform);
  verify_logits();
  return sampled;
}

bool Executor::can_sample() const {
  const int device = schedule_->lm_head_device();
  const int64_t max_penalized = std::min(profile_.config.context, model_->config.vocabulary);
  return devices_.has_sampler(device) && devices_.arena(device).call.workspace.bytes >=
                                             gpu::sampling_workspace_bytes(max_penalized);
}

void Executor::run(const Segment& segment, const ForwardHooks& hooks) {
  const int64_t rows = launch_.count(segment.rows);
  if (rows == 0) return;
  Device& device = devices_[segment.device];
  const SlotFill& fill = segment.streamed_weights;

  if (const auto& input = segment.input) {
    HostView view(device, devices_.name(segment.device).is_host());
    hooks.fill_input(input->first,
                     view.write_buffer(input->second.region, rows * input->second.width));
    view.upload(input->second.region);
  }
  if (segment.transfer) transfer(*segment.transfer, segment.device, rows);
  if (const auto& offload = segment.kv_offload) {
    for (const Range pages : batch_.pages_held(offload->ring_pages)) {
      device.upload(host_bytes(offload->pages_of(offload->host_copy, pages)),
                    offload->pages_of(offload->device_copy, pages));
    }
  }
  if (!fill.reads.empty())
    weights_.fill_slot(segment.device, fill, batch_.records(), schedule_->read_ahead);

  if (segment.pass) hooks.run_pass(*segment.pass);
  if (const auto& experts = segment.streamed_experts) {
    experts_.run({segment.device, experts->first, schedule_->read_ahead}, experts->second,
                 *segment.program, launch_);
  } else if (segment.program) {
    devices_[segment.device].run(*segment.program, launch_);  // This submits the pass first.
  }

  if (!fill.reads.empty()) weights_.release_slot(segment.device, fill.slot);
  if (const auto& offload = segment.kv_offload) {
    for (const Range pages : batch_.pages_written(offload->ring_pages)) {
      device.download(offload->pages_of(offload->device_copy, pages),
                      host_bytes(offload->pages_of(offload->host_copy, pages)));
    }
  }
  if (segment.communication) communicate(*segment.communication, rows);
  if (const auto& output = segment.output)
    deliver(output->first, output->second, segment.device, hooks);
}

void Executor::run_node(const UnitPass& pass, const Node& node, const NodeBinding& binding,
                        const Launch& launch) {
  std::vector<Op> ops = lower_node(node, binding, *model_, profile_.config);
  if (!node.is<node::MoeFfn>() || !experts_.streams(pass.unit)) {
    for (const Op& operation : ops) devices_.enqueue(pass.device, operation, launch);
    return;
  }
  Program& program = devices_.prepare_once(pass.device, std::move(ops));
  experts_.run({pass.device, pass.unit, schedule_->read_ahead}, binding.inputs[1], program, launch);
}

void Executor::for_each_expert(const UnitPass& pass, std::span<const int32_t> experts,
                               const ExpertStream::UseExpert& use) {
  if (experts_.streams(pass.unit))
    return experts_.for_each({pass.device, pass.unit, schedule_->read_ahead}, experts, use);
  for (const int32_t expert : experts) use(expert, expert);
}

void Executor::transfer(const Segment::Transfer& request, int device, int64_t rows) {
  const uint64_t bytes = rows * request.from.width * sizeof(float);
  devices_.copier().transfer({request.source, device}, request.from.region.part(0, bytes),
                             request.to.region.part(0, bytes));
  if (request.expert_count == 0) return;
  // Kernels use the routed experts as indices, so corruption must be caught before the checksums
  // are compared.
  routed_experts_.resize(bytes / sizeof(RoutedExpert));
  devices_.download(device, request.to.region, std::span(routed_experts_));
  if (is_valid_routing(routed_experts_, std::ssize(routed_experts_) / rows, request.expert_count))
    return;
  devices_.copier().verify();
  FaultCollector findings;
  add_bad_link(findings, devices_.name(request.source), devices_.name(device), "the MoE routing");
  findings.throw_if_any();
}

void Executor::communicate(const Segment::Communication& request, int64_t rows) {
  const auto filled = [&](const Operand& buffer) {
    return buffer.region.words({0, rows * buffer.width});
  };
  Communicator& communicator = devices_.communicator();
  if (!request.peer)
    return communicator.all_reduce(filled(*request.input), filled(*request.output));
  request.input ? communicator.send(*request.peer, filled(*request.input))
                : communicator.receive(*request.peer, filled(*request.output));
}

void Executor::deliver(ActivationId activation, const Operand& from, int device,
                       const ForwardHooks& hooks) {
  HostView view(devices_[device], devices_.name(device).is_host());
  const std::span<const float> values =
      view.download(from.region, launch_.count(from.rows) * from.width);
  if (const auto traced = traced_.find(activation); traced != traced_.end()) {
    BlockOutput& block = trace_.emplace_back(traced->second);
    block.device = devices_.name(device).text();
    block.values.assign(values.begin(), values.end());
  }
  if (hooks.take_output && std::ranges::count(model_->outputs, activation) > 0)
    hooks.take_output(activation, values);
}

uint64_t Executor::scan_weights() {
  devices_.synchronize();
  uint64_t bytes = 0;
  for (const int device : devices_.used()) {
    devices_[device].scan(devices_.arena(device).own_weights);
    devices_[device].record(Queue::compute).wait();
    bytes += devices_.arena(device).own_weights.bytes;
  }
  schedule_ = &schedules_.at(Phase::decode);
  launch_ = {};
  for (const auto* part : {&schedule_->body, &schedule_->lm_head}) {
    for (const Segment& segment : *part) {
      const SlotFill& fill = segment.streamed_weights;
      if (fill.reads.empty() || fill.gather_by != nullptr) continue;
      weights_.fill_slot(segment.device, fill, {}, schedule_->read_ahead);
      devices_[segment.device].record(Queue::compute).wait();
      for (const SlotFill::Read& read : fill.reads) bytes += read.from.bytes;
    }
  }
  return bytes;
}

}  // namespace shardfit
