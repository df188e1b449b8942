#pragma once

#include <optional>

#include "base/file.h"
#include "base/json.h"
#include "train/learned.h"

/// A checkpoint is a folder `checkpoint-STEP` in the output. It holds the model or the adapter as
/// it then was, and the state from which training goes on, which does not depend on the placement.
namespace shardfit::train {

fs::path checkpoint_path(const fs::path& output, int64_t step);
/// The steps of those in the output, in rising order.
std::vector<int64_t> checkpoint_steps(const fs::path& output);

uint64_t state_bytes(const Description& model);
/// On rank 0, inside `Learned::while_served`. Each key of `identity` says what a run has whose
/// value differs.
void write_state(const fs::path& folder, const Description& model, Learned& learned,
                 const Json::Object& identity);
/// Refuses a state that is damaged, or that another run has saved.
void check_state(const fs::path& folder, const Json::Object& identity);
/// On all ranks. Only rank 0 reads the folder.
void read_state(const fs::path& folder, const Description& model, Learned& learned,
                Transport& ranks);

/// As PEFT saves one. It is on rank 0, like `write_state`.
void write_adapter(const fs::path& folder, const Description& model, Learned& learned,
                   const Json& config);

}  // namespace shardfit::train
