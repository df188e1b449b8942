#include "runtime/executor.h"

#include <algorithm>

#include "base/error.h"

namespace shardfit {
namespace {

template <typename T>
void upload(Device& device, const std::vector<T>& values, const Region& to) {
  device.upload(std::as_bytes(std::span(values)), to.part(0, values.size() * sizeof(T)));
}

void download(Device& device, const Operand& from, int64_t first_row, std::span<float> to) {
  device.download(from.region.part(first_row * from.width * sizeof(float), to.size_bytes()),
                  std::as_writable_bytes(to));
  device.record(Queue::compute).wait();
}

}  // namespace

Executor::Executor(std::shared_ptr<const Description> model, const Placement& placement,
                   std::vector<std::unique_ptr<Device>> devices, std::vector<File> shards,
                   const Reporter& reporter, const Taps& taps)
    : model_(std::move(model)),
      sizing_(placement.sizing),
      shards_(std::move(shards)),
      devices_(std::move(devices)),
      arenas_(devices_.size()),
      sequences_(sizing_.batch, sizing_.context),
      per_sequence_(sizing_.batch),
      logits_row_(model_->spec.vocabulary) {
  records_.reserve(sizing_.chunk_tokens);
  outputs_.reserve(sizing_.chunk_tokens);
  angles_.reserve(sizing_.chunk_tokens * model_->spec.head_dim);
  page_tables_.reserve(sizing_.pages());

  std::set<ValueId> tapped;
  for (const Unit& unit : model_->units) {
    for (const Step& step : unit.steps) {
      const auto tap = taps.find(model_->values[step.output].name);
      if (tap == taps.end()) continue;
      tapped.insert(step.output);
      taps_[step.output] = tap->second;
    }
  }
  if (taps_.size() != taps.size()) fail<Error>("a tap names no value that the model computes");

  const Footprint footprint(*model_, sizing_);
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (devices_[i])
      arenas_[i] = Arena(*devices_[i], static_cast<int>(i), *model_, placement, footprint);
    slots_freed_.emplace_back(arenas_[i].slots.size());
  }
  prepare(lower(*model_, placement, footprint, arenas_, tapped));
  logits_ = operand_of(model_->units.back().output(), *model_, footprint,
                       arenas_[placement.homes.back().device]);
  try {
    load_weights(reporter);
  } catch (...) {
    settle_quietly();
    throw;
  }
}

Executor::~Executor() {
  settle_quietly();
}

void Executor::prepare(std::vector<Stage> stages) {
  std::vector<StoredRange> cycle;
  for (Stage& stage : stages) {
    const size_t first_read = cycle.size();
    for (const Stage::Read& read : stage.reads) {
      if (!stage.gathers) cycle.push_back(read.from);
    }
    std::unique_ptr<Program> program;
    if (!stage.ops.empty()) {
      program = devices_[stage.device]->prepare(std::move(stage.ops), arenas_[stage.device].call);
    }
    auto& part = stage.rows == Rows::logits ? head_ : body_;
    part.push_back({std::move(stage), std::move(program), first_read});
  }
  read_ahead_ = ReadAhead(shards_, std::move(cycle));
}

void Executor::load_weights(const Reporter& reporter) {
  Progress progress{"Loading"};
  for (const Arena& arena : arenas_) {
    for (const auto& entry : arena.weights) progress.total += entry.second.bytes;
  }
  for (size_t i = 0; i < devices_.size(); ++i) {
    for (const auto& [id, region] : arenas_[i].weights) {
      const StoredRange& source = model_->parameters[id].source;
      devices_[i]->read(shards_[source.shard], source.offset, region);
      devices_[i]->record(Queue::copy).wait();
      progress.done += region.bytes;
      reporter.progress(progress);
    }
  }
}

void Executor::check(std::span<const BatchToken> tokens) {
  if (tokens.empty() || std::ssize(tokens) > sizing_.chunk_tokens) {
    fail<Error>("a forward call takes 1 to {} tokens, not {}", sizing_.chunk_tokens, tokens.size());
  }
  for (SequenceId id = 0; id < sequences_.count(); ++id) per_sequence_[id] = sequences_.length(id);
  for (const BatchToken& token : tokens) {
    const bool sound = token.id >= 0 && token.id < model_->spec.vocabulary && token.sequence >= 0 &&
                       token.sequence < sequences_.count() && token.position < sizing_.context &&
                       token.position == per_sequence_[token.sequence]++;
    if (sound) continue;
    fail<Error>("token {} cannot take position {} of sequence {}", token.id, token.position,
                token.sequence);
  }
}

void Executor::send_inputs(std::span<const BatchToken> tokens) {
  const Spec& spec = model_->spec;
  for (const BatchToken& token : tokens) {
    sequences_.append(token.sequence, token.id, !spec.rotary.depends_on_length(token.known_length));
  }
  records_.clear();
  outputs_.clear();
  page_tables_.clear();
  angles_.resize(tokens.size() * spec.head_dim);
  std::ranges::fill(per_sequence_, -1);
  for (const BatchToken& token : tokens) {
    int64_t& table = per_sequence_[token.sequence];
    if (table < 0) {
      table = std::ssize(page_tables_);
      const std::span<const int32_t> pages = sequences_.pages(token.sequence);
      page_tables_.insert(page_tables_.end(), pages.begin(), pages.end());
    }
    const size_t row = records_.size();
    if (token.wants_logits) outputs_.push_back(static_cast<int32_t>(row));
    records_.push_back(
        {token.id, static_cast<int32_t>(token.position), static_cast<int32_t>(table)});
    spec.rotary.angles(token.position, token.known_length,
                       std::span(angles_).subspan(row * spec.head_dim, spec.head_dim));
  }

  for (size_t i = 0; i < devices_.size(); ++i) {
    if (!devices_[i]) continue;
    const CallRegions& call = arenas_[i].call;
    upload(*devices_[i], records_, call.tokens);
    upload(*devices_[i], outputs_, call.outputs);
    upload(*devices_[i], angles_, call.angles);
    upload(*devices_[i], page_tables_, call.page_tables);
  }
}

void Executor::forward(std::span<const BatchToken> tokens) {
  settle();
  check(tokens);
  send_inputs(tokens);
  launch_ = {std::ssize(records_), std::ssize(outputs_)};
  read_ahead_.begin_call();
  for (PreparedStage& stage : body_) run(stage);
}

std::span<float> Executor::logits(int64_t output) {
  if (output < 0 || output >= launch_.outputs) {
    fail<Error>("the last call has {} outputs, and none numbered {}", launch_.outputs, output);
  }
  if (output < launch_.logits.begin || output >= launch_.logits.end) {
    launch_.logits = {output, std::min(output + sizing_.logit_rows, launch_.outputs)};
    for (PreparedStage& stage : head_) run(stage);
  }
  download(*devices_[head_.back().stage.device], logits_, output - launch_.logits.begin,
           logits_row_);
  return logits_row_;
}

void Executor::run(PreparedStage& prepared) {
  const Stage& stage = prepared.stage;
  const int64_t rows = launch_.count(stage.rows);
  if (rows == 0) return;
  Device& device = *devices_[stage.device];

  if (const auto& transfer = stage.transfer) {
    Device& source = *devices_[transfer->source];
    const uint64_t bytes = rows * transfer->from.width * sizeof(float);
    device.await(Queue::copy, source.record(Queue::compute));
    device.copy(source, transfer->from.region.part(0, bytes), transfer->to.region.part(0, bytes));
  }
  if (!stage.reads.empty()) queue_reads(prepared);
  if (stage.transfer || !stage.reads.empty())
    device.await(Queue::compute, device.record(Queue::copy));

  if (prepared.program) device.run(*prepared.program, launch_);
  if (!stage.reads.empty()) slots_freed_[stage.device][stage.slot] = device.record(Queue::compute);

  if (stage.tapped) {
    std::vector<float> values(rows * stage.tapped->second.width);
    download(device, stage.tapped->second, 0, values);
    taps_[stage.tapped->first](values);
  }
}

void Executor::queue_reads(const PreparedStage& prepared) {
  const Stage& stage = prepared.stage;
  Device& device = *devices_[stage.device];
  device.await(Queue::copy, slots_freed_[stage.device][stage.slot]);
  if (stage.gathers) {
    const auto& [row, to] = stage.reads.front();
    for (size_t i = 0; i < records_.size(); ++i) {
      device.read(shards_[row.shard], row.offset + records_[i].id * row.bytes,
                  to.part(i * row.bytes, row.bytes));
    }
    return;
  }
  for (size_t i = 0; i < stage.reads.size(); ++i) {
    const auto& [from, to] = stage.reads[i];
    read_ahead_.reach(prepared.first_read + i);
    device.read(shards_[from.shard], from.offset, to);
  }
}

uint64_t Executor::scan_weights() {
  uint64_t bytes = 0;
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (!devices_[i]) continue;
    devices_[i]->scan(arenas_[i].all_weights);
    devices_[i]->record(Queue::compute).wait();
    bytes += arenas_[i].all_weights.bytes;
  }
  for (const auto* part : {&body_, &head_}) {
    for (const PreparedStage& prepared : *part) {
      if (prepared.stage.reads.empty() || prepared.stage.gathers) continue;
      queue_reads(prepared);
      devices_[prepared.stage.device]->record(Queue::copy).wait();
      for (const Stage::Read& read : prepared.stage.reads) bytes += read.from.bytes;
    }
  }
  return bytes;
}

// Every copy is awaited by its device's compute queue, so that queue speaks for both.
void Executor::settle() {
  for (const auto& device : devices_) {
    if (device) device->record(Queue::compute).wait();
  }
}

// Queued work points into this object and into other devices, so all of it must end first.
void Executor::settle_quietly() noexcept {
  for (const auto& device : devices_) {
    for (const Queue queue : {Queue::copy, Queue::compute}) {
      try {
        if (device) device->record(queue).wait();
      } catch (const std::exception&) {
        continue;  // It has been reported at an earlier wait, or no longer matters.
      }
    }
  }
}

}  // namespace shardfit
