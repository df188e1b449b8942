#pragma once

#include <optional>

#include "base/file.h"
#include "base/json.h"
#include "checkpoint/adapter_files.h"
#include "train/examples.h"
#include "train/learned.h"

/// A checkpoint is a folder `checkpoint-STEP` in the output. It holds the model or the adapter as
/// it then was, and the state from which training goes on, which does not depend on the placement.
namespace shardfit::train {

std::string checkpoint_name(int64_t step);
std::optional<int64_t> checkpoint_step(const std::string& name);
fs::path checkpoint_path(const fs::path& output, int64_t step);
/// The steps of those in the output, in rising order.
std::vector<int64_t> checkpoint_steps(const fs::path& output);

/// Whether a checkpoint's folder holds files that no run has put there. It is then never removed.
bool has_foreign_files(const fs::path& folder);

/// Whether the adapter that a model is trained from lies in that folder.
bool starts_from(const Description& model, const fs::path& folder);

/// What a run has to share with the one that it resumes.
struct RunIdentity {
  /// Each key says what a run has whose value differs.
  Json::Object settings;
  const Examples& examples;
  bool has_default_steps = false;
};

struct StateMatch {
  std::string difference;  ///< From the run that saved the state. It is empty if there is none.
  /// The state is from a release that made other tokens of the same rows, so rows cannot be
  /// compared.
  bool has_other_tokens = false;
  bool is_temporary = false;
  bool is_of_first_release = false;
};

uint64_t state_bytes(const Description& model);
/// On rank 0, inside `Learned::while_served`. A temporary state is one that the user did not ask
/// for, which goes once its run is finished.
void write_state(const fs::path& folder, const Description& model, Learned& learned,
                 const RunIdentity& identity, bool is_temporary);
StateMatch match_state(const fs::path& folder, const RunIdentity& identity);
/// Refuses a state that is damaged.
void check_state(const fs::path& folder);
/// On all ranks. Only rank 0 reads the folder.
void read_state(const fs::path& folder, const Description& model, Learned& learned,
                Transport& ranks);

/// As PEFT saves one. It is on rank 0, like `write_state`. `adapter` gives the config, and the
/// tensors that do not train.
void write_adapter(const fs::path& folder, const Description& model, Learned& learned,
                   const AdapterFiles& adapter, const AdapterBase& base);

}  // namespace shardfit::train
