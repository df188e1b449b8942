#pragma once

#include <vector>

#include "comm/transport.h"
#include "model/spec.h"
#include "shardfit/compress.h"
#include "text/codec.h"

namespace shardfit {

using Samples = std::vector<std::vector<TokenId>>;

int64_t count_tokens(const Samples& samples);
int64_t longest_of(const Samples& samples);
/// The first ones, cut to `length`, until they have `tokens`.
Samples first_tokens(const Samples& samples, int64_t length, int64_t tokens);

/// How much text the options ask for.
struct TextWanted {
  static constexpr int64_t kHeldOutLength = 256;
  static constexpr int64_t kHeldOutTokens = 768;
  // Where the model must write it. Each of its steps reads all weights.
  static constexpr int64_t kWrittenHeldOutLength = 32;
  static constexpr int64_t kWrittenHeldOutCount = 8;

  TextWanted(const CompressOptions& options, const Spec& spec);

  int64_t count;
  int64_t length;
};

struct Text {
  Samples calibration;
  Samples held_out;  ///< None if the data set has no more.
};

/// With `shuffle` it reads all of the data set, and keeps only what it has drawn.
Text read_text(const CompressOptions& options, const Spec& spec, text::Codec& codec,
               const Reporter& reporter);

/// Gives every rank those of rank 0.
void broadcast(Samples& samples, Transport& ranks);
/// The ranks take them in turn.
Samples share_of(const Samples& samples, int rank, int ranks);

}  // namespace shardfit
