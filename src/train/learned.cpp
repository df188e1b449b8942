#include "train/learned.h"

#include <cmath>
#include <numeric>
#include <random>

#include "base/error.h"
#include "engine/sampler.h"
#include "train/stored_floats.h"

namespace shardfit::train {
namespace {

void in_word_parcels(const Region& region, const std::function<void(Range)>& visit) {
  for_each_fragment(region.word_count(), Transport::kFragmentFloats,
                    [&](uint64_t first, uint64_t count) {
                      visit({static_cast<int64_t>(first), static_cast<int64_t>(first + count)});
                    });
}

}  // namespace

Learned::Learned(Site& site, Transport& ranks)
    : site_(site),
      ranks_(ranks),
      sharers_(site.sizing().training.value().fsdp_world_size),
      parcel_(Transport::kFragmentFloats),
      earlier_(Transport::kFragmentFloats) {
  std::map<int, BumpAllocator> memory;
  for (const int device : site.runners()) {
    memory.emplace(device, site.arena(device).optimizer_state);
    site.fill(device, site.arena(device).optimizer_state, 0);
  }
  for (int unit = 0; unit <= site.model().lm_head(); ++unit) {
    const int device = site.device_of(unit);
    for (const ParameterId id : ids_in(unit)) {
      const OptimizerStateLayout shape(site.model().parameters[id], sharers_);
      const auto [found, is_new] = entries_.try_emplace(
          id, Entry{device, shape, shape.shard_range(ranks.rank() % sharers_)});
      Entry& entry = found->second;
      if (entry.device != device) fail("--full needs the tied embedding and head on one device");
      if (!is_new) continue;
      for (Region& array : entry.arrays) array = memory.at(device).allocate(shape.array_bytes());
      entry.sums = memory.at(device).allocate(shape.sum_bytes());
      entry.whole_weights = entry.held(Array::weights);
      entry.whole_gradients = entry.held(Array::gradients);
    }
  }
  for (const auto& [device, cutter] : memory) cutter.check_fully_used();
}

std::vector<ParameterId> Learned::ids() const {
  std::vector<ParameterId> all;
  all.reserve(entries_.size());
  for (const auto& [id, entry] : entries_) all.push_back(id);
  return all;
}

std::vector<ParameterId> Learned::ids_in(int unit) const {
  std::vector<ParameterId> all = parameters_of(site_.model().units[unit].nodes);
  std::erase_if(all, [&](ParameterId id) { return !site_.model().parameters[id].requires_grad; });
  return all;
}

int64_t Learned::initialize(uint64_t seed) {
  std::mt19937_64 random(seed);
  for (auto& [id, entry] : entries_) {
    const Parameter& parameter = site_.model().parameters[id];
    if (!parameter.is_lora() || site_.model().adapter) {
      entry.is_masked = is_pruned(parameter, site_.files());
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

void Learned::load(ParameterId id) {
  const Parameter& parameter = site_.model().parameters[id];
  const Matrix& matrix = parameter.matrix;
  const Range part = entries_.at(id).part;
  const Range rows{part.begin / matrix.columns, ceil_div(part.end, matrix.columns)};
  for (int64_t expert = 0; expert < parameter.count() && !part.empty(); ++expert) {
    const int64_t first = expert * matrix.rows;
    StoredFloats stored(parameter.source(expert), site_.files());
    for_each_piece(matrix, rows.shifted(-first).intersect({0, matrix.rows}), [&](Range some) {
      write(Array::weights, id, (first + some.begin) * matrix.columns, stored.read(some));
    });
  }
}

void Learned::write(Array array, ParameterId id, int64_t first, std::span<const float> values) {
  const Entry& entry = entries_.at(id);
  const Range mine = entry.part.intersect({first, first + std::ssize(values)});
  if (mine.empty()) return;
  site_.upload(entry.device, values.subspan(mine.begin - first, mine.size()),
               entry.held(array, mine));
}

void Learned::send(int device, const Region& from, int rank) {
  in_word_parcels(from, [&](Range some) {
    const std::span<float> values = std::span(parcel_).first(some.size());
    site_.download(device, from.words(some), values);
    ranks_.send(rank, std::as_bytes(values));
  });
}

void Learned::take(int device, std::span<float> values, const Region& to, bool adds) {
  if (adds) {
    site_.download(device, to, std::span(earlier_).first(values.size()));
    add_floats(earlier_.data(), values.data(), values);
  }
  site_.upload(device, values, to);
}

// In each round the ranks form pairs, and the lower of a pair sends first.
void Learned::exchange(int device, const std::function<Region(int)>& outgoing,
                       const std::function<Region(int)>& incoming, bool adds) {
  const int self = ranks_.rank();
  for (int round = 0; round < sharers_; ++round) {
    const int partner = (round + sharers_ - self) % sharers_;
    if (self < partner) send(device, outgoing(partner), partner);
    in_word_parcels(incoming(partner), [&](Range some) {
      const std::span<float> values = std::span(parcel_).first(some.size());
      partner == self ? site_.download(device, outgoing(self).words(some), values)
                      : ranks_.receive(partner, std::as_writable_bytes(values));
      take(device, values, incoming(partner).words(some), adds);
    });
    if (self > partner) send(device, outgoing(partner), partner);
  }
}

void Learned::enter(int unit, bool with_gradients) {
  if (sharers_ == 1) return;
  BumpAllocator gathered(site_.arena(site_.device_of(unit)).all_gathered);
  for (const ParameterId id : ids_in(unit)) {
    Entry& entry = entries_.at(id);
    entry.whole_weights = gathered.allocate(entry.shape.elements * sizeof(float));
    entry.whole_gradients = gathered.allocate(entry.whole_weights.bytes);
    exchange(
        entry.device, [&](int /*rank*/) { return entry.held(Array::weights); },
        [&](int rank) { return entry.whole_weights.words(entry.shape.shard_range(rank)); }, false);
    if (with_gradients) site_.fill(entry.device, entry.whole_gradients, 0);
  }
}

void Learned::leave(int unit) {
  if (sharers_ == 1) return;
  for (const ParameterId id : ids_in(unit)) {
    const Entry& entry = entries_.at(id);
    exchange(
        entry.device,
        [&](int rank) { return entry.whole_gradients.words(entry.shape.shard_range(rank)); },
        [&](int /*rank*/) { return entry.held(Array::gradients); }, true);
  }
}

double Learned::reduce_gradients() {
  for (const auto& [id, entry] : entries_) {
    const Region gradients = entry.held(Array::gradients);
    if (sharers_ < ranks_.size()) {
      in_word_parcels(gradients, [&, device = entry.device](Range some) {
        const std::span<float> values = std::span(parcel_).first(some.size());
        site_.download(device, gradients.words(some), values);
        ranks_.all_reduce({0, ranks_.size()}, values, values);
        site_.upload(device, values, gradients.words(some));
      });
    }
    site_.issue(entry.device,
                rowwise::SumOfSquares{{entry.part.size()},
                                      gradients,
                                      entry.is_masked ? entry.held(Array::weights) : Region(),
                                      entry.sums});
  }
  double total = 0;
  for (const auto& [id, entry] : entries_) {
    std::vector<float> sums(rowwise::FlatShape{entry.part.size()}.rows());
    if (!sums.empty()) site_.download(entry.device, entry.sums, std::span(sums));
    total = std::accumulate(sums.begin(), sums.end(), total);
  }
  return std::sqrt(sharers_ > 1 ? ranks_.all_reduce_scalar(total) : total);
}

void Learned::update(rowwise::AdamW settings) {
  for (const auto& [id, entry] : entries_) {
    settings.count = entry.part.size();
    settings.weights = entry.held(Array::weights);
    settings.gradients = entry.held(Array::gradients);
    settings.exp_avg = entry.held(Array::means);
    settings.exp_avg_sq = entry.held(Array::squares);
    site_.issue(entry.device, settings);
  }
  site_.settle();
}

void Learned::while_served(const std::function<void()>& work) {
  Request request;
  const auto hear = [&] { ranks_.broadcast(std::as_writable_bytes(std::span(&request, 1))); };
  if (ranks_.rank() == 0) work();
  for (hear(); request.id >= 0; hear()) {
    const Entry& entry = entries_.at(request.id);
    const Range mine = entry.part.intersect(request.values);
    if (!mine.empty()) send(entry.device, entry.held(request.array, mine), 0);
  }
}

void Learned::read(Array array, ParameterId id, int64_t first, std::span<float> values) {
  Request request{array, id, {first, first + std::ssize(values)}};
  if (sharers_ > 1) ranks_.broadcast(std::as_writable_bytes(std::span(&request, 1)));
  const Entry& entry = entries_.at(id);
  for (int rank = 0; rank < sharers_; ++rank) {
    const Range part = entry.shape.shard_range(rank).intersect(request.values);
    if (part.empty()) continue;
    const std::span<float> place = values.subspan(part.begin - first, part.size());
    rank == 0 ? site_.download(entry.device, entry.held(array, part), place)
              : ranks_.receive(rank, std::as_writable_bytes(place));
  }
}

}  // namespace shardfit::train
