#pragma once

#include <memory>
#include <vector>

#include "model/description.h"
#include "support/scratch.h"

namespace shardfit::test {

/// By default a Llama of 147,968 bytes a layer, and 65,536 each for embedding and head.
struct TinyShape {
  int64_t hidden = 64;
  int64_t ffn = 128;
  int64_t layers = 4;
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t vocabulary = 256;
  bool tied = false;
  bool biases = false;
  /// Zero weights take no space on disk, so any shape will do for a plan.
  bool zeros = false;
  Json::Object more_config;
  /// With any, it is a Mixtral whose experts are stored one by one, each `ffn` wide.
  int64_t experts = 0;
  int64_t chosen_experts = 2;
};

/// A checkpoint of random f32 weights, for tests that compare our paths with each other.
class TinyModel {
 public:
  explicit TinyModel(const TinyShape& shape = {});

  const fs::path& path() const { return folder_.path(); }
  const Checkpoint& checkpoint() const { return *checkpoint_; }
  Description unfused() const;
  Description fused() const;

 private:
  ScratchFolder folder_;
  Json config_;
  std::unique_ptr<Checkpoint> checkpoint_;
};

}  // namespace shardfit::test
