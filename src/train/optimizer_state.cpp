#include "train/optimizer_state.h"

#include <cmath>
#include <numeric>
#include <random>

#include "base/error.h"
#include "engine/sampler.h"
#include "train/float_weight_reader.h"

namespace shardfit::train {

OptimizerState::OptimizerState(Executor& executor, Transport& ranks)
    : executor_(executor),
      devices_(executor.devices()),
      ranks_(ranks),
      fsdp_world_size_(executor.runtime_config().training.value().fsdp_world_size),
      staging_(Transport::kFragmentFloats),
      addend_(Transport::kFragmentFloats) {
  std::map<int, BumpAllocator> allocators;
  for (const int device : devices_.used()) {
    allocators.emplace(device, devices_.arena(device).optimizer_state);
    devices_.fill(device, devices_.arena(device).optimizer_state, 0);
  }
  for (int unit = 0; unit <= executor.model().lm_head(); ++unit) {
    const int device = executor.device_of(unit);
    for (const ParameterId id : ids_in(unit)) {
      const OptimizerStateLayout shape(executor.model().parameters[id], fsdp_world_size_);
      const auto [found, is_new] = entries_.try_emplace(
          id, Entry{device, shape, shape.shard_range(ranks.rank() % fsdp_world_size_)});
      Entry& entry = found->second;
      if (entry.device != device) fail("--full needs the tied embedding and LM head on one device");
      if (!is_new) continue;
      for (Region& array : entry.arrays)
        array = allocators.at(device).allocate(shape.array_bytes());
      entry.sums = allocators.at(device).allocate(shape.sum_bytes());
      entry.full_weights = entry.local(Array::weights);
      entry.full_gradients = entry.local(Array::gradients);
    }
  }
  for (const auto& [device, allocator] : allocators) allocator.check_fully_used();
}

std::vector<ParameterId> OptimizerState::ids() const {
  std::vector<ParameterId> all;
  all.reserve(entries_.size());
  for (const auto& [id, entry] : entries_) all.push_back(id);
  return all;
}

std::vector<ParameterId> OptimizerState::ids_in(int unit) const {
  std::vector<ParameterId> all = parameters_of(executor_.model().units[unit].nodes);
  std::erase_if(all,
                [&](ParameterId id) { return !executor_.model().parameters[id].requires_grad; });
  return all;
}

int64_t OptimizerState::initialize(uint64_t seed) {
  std::mt19937_64 random(seed);
  for (auto& [id, entry] : entries_) {
    const Parameter& parameter = executor_.model().parameters[id];
    if (!parameter.is_lora() || executor_.model().adapter) {
      entry.is_masked = is_pruned(parameter, executor_.files());
      load(id);
    } else if (parameter.dimensions.front().axis == Axis::lora_rank) {
      std::vector<float> values(parameter.elements());
      const double bound = 1 / std::sqrt(static_cast<double>(parameter.matrix.columns));
      for (float& value : values)
        value = static_cast<float>(bound * (2 * draw_uniform(random) - 1));
      write(Array::weights, id, 0, values);
    }
  }
  return std::ranges::count_if(entries_, [](const auto& entry) { return entry.second.is_masked; });
}

void OptimizerState::load(ParameterId id) {
  const Parameter& parameter = executor_.model().parameters[id];
  const Matrix& matrix = parameter.matrix;
  const Range shard = entries_.at(id).shard;
  const Range rows{shard.begin / matrix.columns, ceil_div(shard.end, matrix.columns)};
  for (int64_t expert = 0; expert < parameter.count() && !shard.empty(); ++expert) {
    const int64_t first = expert * matrix.rows;
    FloatWeightReader stored(parameter.source(expert), executor_.files());
    for_each_row_block(matrix, rows.shifted(-first).intersect({0, matrix.rows}), [&](Range some) {
      write(Array::weights, id, (first + some.begin) * matrix.columns, stored.read(some));
    });
  }
}

void OptimizerState::write(Array array, ParameterId id, int64_t first,
                           std::span<const float> values) {
  const Entry& entry = entries_.at(id);
  const Range overlap = entry.shard.intersect({first, first + std::ssize(values)});
  if (overlap.empty()) return;
  devices_.upload(entry.device, values.subspan(overlap.begin - first, overlap.size()),
                  entry.local(array, overlap));
}

void OptimizerState::for_each_chunk(const Region& region,
                                    const std::function<void(Range, std::span<float>)>& visit) {
  for_each_fragment(region.word_count(), staging_.size(), [&](int64_t first, int64_t count) {
    visit({first, first + count}, std::span(staging_).first(count));
  });
}

void OptimizerState::send(int device, const Region& from, int rank) {
  for_each_chunk(from, [&](Range some, std::span<float> values) {
    devices_.download(device, from.words(some), values);
    ranks_.send(rank, std::as_bytes(values));
  });
}

// In each round the ranks form pairs, and the lower of a pair sends first.
void OptimizerState::exchange(int device, const std::function<Region(int)>& outgoing,
                              const std::function<Region(int)>& incoming, bool adds) {
  const int self = ranks_.rank();
  for (int round = 0; round < fsdp_world_size_; ++round) {
    const int partner = (round + fsdp_world_size_ - self) % fsdp_world_size_;
    if (self < partner) send(device, outgoing(partner), partner);
    for_each_chunk(incoming(partner), [&](Range some, std::span<float> values) {
      partner == self ? devices_.download(device, outgoing(self).words(some), values)
                      : ranks_.receive(partner, std::as_writable_bytes(values));
      const Region to = incoming(partner).words(some);
      if (adds) {
        devices_.download(device, to, std::span(addend_).first(values.size()));
        add_floats(addend_.data(), values.data(), values);
      }
      devices_.upload(device, values, to);
    });
    if (self > partner) send(device, outgoing(partner), partner);
  }
}

void OptimizerState::all_gather_unit(int unit, bool with_gradients) {
  if (fsdp_world_size_ == 1) return;
  BumpAllocator gathered(devices_.arena(executor_.device_of(unit)).all_gathered);
  for (const ParameterId id : ids_in(unit)) {
    Entry& entry = entries_.at(id);
    entry.full_weights = gathered.allocate(entry.shape.elements * sizeof(float));
    entry.full_gradients = gathered.allocate(entry.full_weights.bytes);
    exchange(
        entry.device, [&](int /*rank*/) { return entry.local(Array::weights); },
        [&](int rank) { return entry.full_weights.words(entry.shape.shard_range(rank)); }, false);
    if (with_gradients) devices_.fill(entry.device, entry.full_gradients, 0);
  }
}

void OptimizerState::reduce_scatter_unit(int unit) {
  if (fsdp_world_size_ == 1) return;
  for (const ParameterId id : ids_in(unit)) {
    const Entry& entry = entries_.at(id);
    exchange(
        entry.device,
        [&](int rank) { return entry.full_gradients.words(entry.shape.shard_range(rank)); },
        [&](int /*rank*/) { return entry.local(Array::gradients); }, true);
  }
}

bool OptimizerState::on_any_shard(bool condition) {
  return fsdp_world_size_ == 1 ? condition : ranks_.all_reduce_scalar(condition ? 1 : 0) > 0;
}

double OptimizerState::reduce_gradients() {
  for (const auto& [id, entry] : entries_) {
    const Region gradients = entry.local(Array::gradients);
    if (fsdp_world_size_ < ranks_.size()) {
      for_each_chunk(gradients, [&, device = entry.device](Range some, std::span<float> values) {
        devices_.download(device, gradients.words(some), values);
        ranks_.all_reduce({0, ranks_.size()}, values, values);
        devices_.upload(device, values, gradients.words(some));
      });
    }
    devices_.enqueue(entry.device,
                     rowwise::SumOfSquares{{entry.shard.size()},
                                           gradients,
                                           entry.is_masked ? entry.local(Array::weights) : Region(),
                                           entry.sums});
  }
  double total = 0;
  for (const auto& [id, entry] : entries_) {
    std::vector<float> sums(rowwise::FlatShape{entry.shard.size()}.rows());
    if (!sums.empty()) devices_.download(entry.device, entry.sums, std::span(sums));
    total = std::accumulate(sums.begin(), sums.end(), total);
  }
  return std::sqrt(fsdp_world_size_ > 1 ? ranks_.all_reduce_scalar(total) : total);
}

void OptimizerState::update(rowwise::AdamW settings) {
  for (const auto& [id, entry] : entries_) {
    settings.count = entry.shard.size();
    settings.weights = entry.local(Array::weights);
    settings.gradients = entry.local(Array::gradients);
    settings.exp_avg = entry.local(Array::exp_avg);
    settings.exp_avg_sq = entry.local(Array::exp_avg_sq);
    devices_.enqueue(entry.device, settings);
  }
  devices_.synchronize();
}

void OptimizerState::with_full_state(const std::function<void()>& work) {
  Request request;
  const auto broadcast_request = [&] {
    ranks_.broadcast(std::as_writable_bytes(std::span(&request, 1)));
  };
  if (ranks_.rank() == 0) work();
  for (broadcast_request(); request.id >= 0; broadcast_request()) {
    const Entry& entry = entries_.at(request.id);
    const Range overlap = entry.shard.intersect(request.values);
    if (!overlap.empty()) send(entry.device, entry.local(request.array, overlap), 0);
  }
}

void OptimizerState::read(Array array, ParameterId id, int64_t first, std::span<float> values) {
  Request request{array, id, {first, first + std::ssize(values)}};
  if (fsdp_world_size_ > 1) ranks_.broadcast(std::as_writable_bytes(std::span(&request, 1)));
  const Entry& entry = entries_.at(id);
  for (int rank = 0; rank < fsdp_world_size_; ++rank) {
    const Range shard = entry.shape.shard_range(rank).intersect(request.values);
    if (shard.empty()) continue;
    const std::span<float> destination = values.subspan(shard.begin - first, shard.size());
    rank == 0 ? devices_.download(entry.device, entry.local(array, shard), destination)
              : ranks_.receive(rank, std::as_writable_bytes(destination));
  }
}

}  // namespace shardfit::train
