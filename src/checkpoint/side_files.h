// Copies the files that belong beside a model's weights.
#pragma once

#include "checkpoint/any_model.h"
#include "checkpoint/file_names.h"

namespace shardfit {

/// The copy is as private as the original, and its owner can write it.
void copy_model_file(const fs::path& from, const fs::path& to);

/// Copies the tokenizer, templates, processor configs, code, model card and licence. No other file
/// is copied, since users keep private ones there. A hub is not asked for a list, so a hub model
/// gives the files with the usual names and those that are cached.
void copy_side_files(const AnyModel& model, const fs::path& folder);

/// Copies the tokenizer and the chat templates that an adapter brings. They replace the model's.
void copy_adapter_side_files(hub::Source& adapter, const fs::path& folder);

}  // namespace shardfit
