#pragma once

#include <array>
#include <map>

#include "comm/transport.h"
#include "plan/training.h"
#include "train/site.h"

namespace shardfit::train {

/// The weights that train, with their gradients and AdamW's state. Either each rank has all of
/// them, or each has a part of every one and a unit's are gathered for each use. All ranks make
/// each call together, unless it says otherwise.
class Learned {
 public:
  enum class Array { weights, gradients, means, squares };

  Learned(Site& site, Transport& ranks);

  std::vector<ParameterId> ids() const;
  /// From the model's files. A new adapter starts as PEFT's does. It returns how many
  /// weights are pruned.
  int64_t initialize(uint64_t seed);

  // Where the device of the unit that was last entered has all of a weight, and of its gradient.
  void enter(int unit, bool with_gradients);
  Region weights(ParameterId id) const { return entries_.at(id).whole_weights; }
  Region gradients(ParameterId id) const { return entries_.at(id).whole_gradients; }
  /// After a backward pass.
  void leave(int unit);

  /// Adds the ranks' gradients, clears those of pruned weights, and gives the norm of all.
  double reduce_gradients();
  /// `settings` has no arrays.
  void update(rule::Adam settings);

  /// Takes what this rank holds of some values, and needs no other rank.
  void write(Array array, ParameterId id, int64_t first, std::span<const float> values);
  /// Rank 0 calls `work`, which may `read`, while the others send their parts.
  void while_served(const std::function<void()>& work);
  void read(Array array, ParameterId id, int64_t first, std::span<float> values);

 private:
  struct Entry {
    int device = 0;
    LearnedShape shape;
    Range part;
    std::array<Region, LearnedShape::kArrays> arrays;
    Region sums;
    Region whole_weights;
    Region whole_gradients;
    bool is_masked = false;

    /// The values of `some`, which are counted in the whole weight.
    Region held(Array array, Range some) const {
      return arrays[static_cast<size_t>(array)].words(some.shifted(-part.begin));
    }
    Region held(Array array) const { return held(array, part); }
  };
  struct Request {
    Array array = Array::weights;
    ParameterId id = -1;  ///< None ends the service.
    Range values;
  };

  void load(ParameterId id);
  std::vector<ParameterId> ids_in(int unit) const;
  /// With each rank in turn, this one too: sends `outgoing(rank)`, and puts or adds what comes in
  /// `incoming(rank)`.
  void exchange(int device, const std::function<Region(int)>& outgoing,
                const std::function<Region(int)>& incoming, bool adds);
  void send(int device, const Region& from, int rank);
  void take(int device, std::span<float> values, const Region& to, bool adds);

  Site& site_;
  Transport& ranks_;
  int sharers_;
  std::map<ParameterId, Entry> entries_;
  std::vector<float> parcel_;
  std::vector<float> earlier_;
};

}  // namespace shardfit::train
