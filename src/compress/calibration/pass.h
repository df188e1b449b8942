// The calibration loop over all blocks, and the state that it saves for `--resume`.
#pragma once

#include <optional>
#include <vector>

#include "checkpoint/writer/output_folder.h"
#include "checkpoint/writer/resume_state.h"
#include "compress/calibration/calibrator.h"

namespace shardfit {

/// The progress of a run. Rank 0 saves it after each block, together with the block's outputs.
struct CalibrationState {
  /// Returns the saved state of this run, or nullopt if there is none. Throws InputError if
  /// `identity` differs from the saved run's.
  std::optional<CalibrationState> load(const OutputFolder& folder) const;
  /// Marks the identity of a compression method as that of a run with float activations.
  static Json with_float_activations(const Json& method) { return Json::Array{method, "float"}; }
  Json to_json() const;
  /// The key of `identity` that holds the digest of the samples.
  static constexpr const char* kSamplesKey = "calibration_samples";

  ResumeState::Identity identity;
  /// The settings with which the model generated the samples, or null if they are from a data set.
  Json generation;
  int64_t finished_blocks = 0;
  CompressedWriter::Completed done;
  std::map<size_t, std::string> digests;  ///< Digest of each conversion in `done`.
  std::string hidden_digest;
  std::vector<Fallback> fallbacks;
  Json fit_choices;  ///< The schemes that `--fit` chose.
  /// Whether the same command gave the saved run other samples. Release 0.1.0 tokenized some data
  /// sets differently, and generated text depends on the kernels.
  bool samples_changed = false;
};

/// One pass over all blocks. All ranks run it together.
struct CalibrationPass {
  /// Runs the blocks that `state` has not finished. Only rank 0's state is used.
  void run(CalibrationState& state) const;

  /// Throws if the output files or the saved hidden states do not match the state's digests.
  void check_files(const CalibrationState& state, const File& hidden) const;
  void save(CalibrationState& state, File& hidden) const;
  /// Returns the path of the hidden states that are saved after the first `blocks` blocks.
  fs::path hidden_path(int64_t blocks) const;

  Calibrator::Settings settings;
  const WeightSelection& selection;
  std::span<const File> shards;
  const Samples& samples;  ///< The samples of all ranks.
  const CalibrationContext& ctx;
  const Reporter& reporter;
  // These are null except on rank 0. Without a folder, no state is saved.
  CompressedWriter* writer = nullptr;
  OutputFolder* folder = nullptr;
};

}  // namespace shardfit
