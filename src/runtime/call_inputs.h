#pragma once

#include <span>
#include <vector>

#include "comm/transport.h"
#include "runtime/arena.h"
#include "runtime/sequences.h"

namespace shardfit {

struct BatchToken {
  TokenId id = 0;
  SequenceId sequence = 0;
  int64_t position = 0;  ///< Must be the sequence's next.
  /// How long the sequence is known to be, which some RoPE scalings depend on: the whole prompt
  /// while that is fed in chunks, and `position + 1` afterwards.
  int64_t known_length = 0;
  bool wants_logits = false;
};

/// The call in flight, in the form that devices take. They read it until the call has settled.
class CallInputs {
 public:
  CallInputs(const Spec& spec, const Sizing& sizing);

  /// Checks the tokens, and only then appends them to their sequences.
  void set(std::span<const BatchToken> tokens, Sequences& sequences);
  /// Gives every rank those of rank 0.
  void broadcast(Transport& transport);
  void send(Device& device, const Arena& arena) const;

  Launch launch() const { return {std::ssize(records_), std::ssize(outputs_)}; }
  std::span<const TokenRecord> records() const { return records_; }
  std::span<const float> angles(size_t rotary) const { return angles_[rotary]; }
  /// The pages of a layer's cache that the call's sequences hold, and those that it writes, as
  /// runs. `ring` is as in `op::Attention`. Either call ends the life of the last result.
  std::span<const Range> pages_held(int32_t ring);
  std::span<const Range> pages_written(int32_t ring);

 private:
  void check(std::span<const BatchToken> tokens, const Sequences& sequences);

  const Spec& spec_;
  Sizing sizing_;
  std::vector<TokenRecord> records_;
  std::vector<int32_t> outputs_;
  std::vector<std::vector<float>> angles_;
  std::vector<int32_t> page_tables_;
  std::vector<Range> runs_;
  std::vector<int64_t> per_sequence_;
};

}  // namespace shardfit
