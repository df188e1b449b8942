// A tiny random model, for tests that compare shardfit's code paths with each other.

#pragma once

#include <memory>
#include <vector>

#include "model/graph/graph.h"
#include "support/scratch.h"

namespace shardfit::test {

/// The default is a Llama with 147,968 bytes a layer, and 65,536 each for the embedding and LM
/// head.
struct TinyShape {
  int64_t hidden = 64;
  int64_t ffn = 128;
  int64_t layers = 4;
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t vocabulary = 256;
  bool tied = false;
  bool biases = false;
  /// Writes all-zero weights as a sparse file, so a model of any size can be planned.
  bool zeros = false;
  Json::Object more_config;
  /// If not 0, the model is a Mixtral. Each expert is `ffn` wide and has its own tensors.
  int64_t experts = 0;
  int64_t top_k = 2;
};

/// A checkpoint of random f32 weights in a temporary folder.
class TinyModel {
 public:
  explicit TinyModel(const TinyShape& shape = {});

  const fs::path& path() const { return folder_.path(); }
  const Checkpoint& checkpoint() const { return *checkpoint_; }
  Graph unfused() const;
  Graph fused() const;

 private:
  ScratchFolder folder_;
  Json config_;
  std::unique_ptr<Checkpoint> checkpoint_;
};

}  // namespace shardfit::test
