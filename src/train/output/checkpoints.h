// Reads and writes training checkpoints. A checkpoint is a folder `checkpoint-STEP` in the output.
// It holds the model or adapter, and the optimizer state. The saved state does not depend on how
// the run was sharded or which devices it used.
#pragma once

#include <optional>

#include "checkpoint/formats/adapter_files.h"
#include "checkpoint/writer/resume_state.h"
#include "train/dataset.h"
#include "train/optimizer_state.h"

namespace shardfit::train {

std::string checkpoint_name(int64_t step);
std::optional<int64_t> checkpoint_step(const std::string& name);
fs::path checkpoint_path(const fs::path& output, int64_t step);
/// Returns the steps of the checkpoints in `output`, in ascending order.
std::vector<int64_t> checkpoint_steps(const fs::path& output);

/// Whether a checkpoint folder holds files that no run wrote. Such a folder is never removed.
bool has_foreign_files(const fs::path& folder);

/// Whether the adapter from which `model` starts training is in `folder`.
bool starts_from(const Graph& model, const fs::path& folder);

/// The settings and data that must match for a run to resume from a checkpoint.
struct RunIdentity {
  ResumeState::Identity settings;
  const TrainDataset& dataset;
  bool has_default_steps = false;
};

struct StateMatch {
  std::string mismatch;  ///< The error message if the saved run differs from this run.
  /// Whether the state comes from a release that tokenized differently. The data sets then cannot
  /// be compared.
  bool tokenization_changed = false;
  bool is_temporary = false;
  bool is_from_first_release = false;
};

uint64_t state_bytes(const Graph& model);
/// Saves the optimizer state. Call it on rank 0, inside `OptimizerState::with_full_state`. A
/// temporary state is one that the user did not ask for, and is deleted when the run finishes.
void write_state(const fs::path& folder, const Graph& model, OptimizerState& optimizer,
                 const RunIdentity& identity, bool is_temporary);
StateMatch match_state(const fs::path& folder, const RunIdentity& identity);
/// Throws if the saved arrays do not match their checksum.
void check_state(const fs::path& folder);
/// Restores the optimizer state. All ranks must call this, but only rank 0 reads the folder.
void read_state(const fs::path& folder, const Graph& model, OptimizerState& optimizer,
                Transport& ranks);

/// Saves the LoRA adapter in PEFT's format. Call it in the same way as `write_state`. `adapter`
/// supplies the config and the tensors that are not trained.
void write_adapter(const fs::path& folder, const Graph& model, OptimizerState& optimizer,
                   const AdapterFiles& adapter, const AdapterBaseModel& base);

}  // namespace shardfit::train
