// Copies the files that accompany a model's weights, such as the tokenizer and the licence.
#pragma once

#include "checkpoint/model_source.h"
#include "checkpoint/writer/file_names.h"

namespace shardfit {

/// Copies one file. The copy gives group and others no more access than the original does. The
/// owner can always write to the copy.
void copy_model_file(const fs::path& from, const fs::path& to);

/// Copies the tokenizer, chat templates, processor configs, code, model card and licence. No other
/// file is copied, because users keep private files in model folders. A hub repository's files are
/// never listed. A hub file is therefore copied only if it has a standard name, is named in
/// `auto_map` or is already cached.
void copy_side_files(const ModelSource& model, const fs::path& folder);

/// Copies an adapter's own tokenizer and chat templates, which replace those of the model.
void copy_adapter_side_files(hub::Source& adapter, const fs::path& folder);

}  // namespace shardfit
