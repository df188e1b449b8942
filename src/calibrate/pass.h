#pragma once

#include <optional>
#include <vector>

#include "calibrate/block.h"
#include "checkpoint/output_folder.h"

namespace shardfit {

/// How far a run has come. Rank 0 saves it after each block, with that block's outputs.
struct PassState {
  /// Nothing if the folder has none. `identity` maps what may differ, in words, to a value; one
  /// that is not the saved run's is an InputError.
  static std::optional<PassState> saved_in(const OutputFolder& folder,
                                           const Json::Object& identity);
  Json to_json() const;
  /// The key of `identity` that holds the digest of the samples.
  static constexpr const char* kSamplesKey = "other calibration samples from the data set";

  Json::Object identity;
  int64_t blocks = 0;
  ModelWriter::Done done;
  std::map<size_t, std::string> digests;  ///< Of those.
  std::string hidden_digest;
  std::vector<Fallback> fallbacks;
  Json fitted;  ///< What `--fit` chose.
  /// The state is from a release that made other tokens of the same data set.
  bool has_other_tokens = false;
};

/// One pass over all blocks, by all ranks together.
struct Pass {
  /// Goes on from `state`, which counts on rank 0 only.
  void run(PassState& state) const;

  /// Refuses files that no longer hold what the state says.
  void check_files(const PassState& state, const File& hidden) const;
  void save(PassState& state, File& hidden) const;
  /// The file with the outputs of that many blocks.
  fs::path hidden_path(int64_t blocks) const;

  Calibrator::Settings settings;
  const Selection& selection;
  std::span<const File> shards;
  const Samples& samples;  ///< Of all ranks.
  const Crew& crew;
  const Reporter& reporter;
  // Only rank 0 has these. Without a folder nothing is saved.
  ModelWriter* writer = nullptr;
  OutputFolder* folder = nullptr;
};

}  // namespace shardfit
