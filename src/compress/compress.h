#pragma once

#include <string>
#include <vector>

#include "checkpoint/output_folder.h"
#include "compress/method.h"
#include "compress/model_writer.h"

namespace shardfit {

/// Announces the warnings for a selection, and returns them.
std::vector<std::string> announce_warnings(const AnyModel& model, const Method& method,
                                           const Selection& selection, const Reporter& reporter);
/// The claim of a job that compresses this model.
OutputFolder::Claim claim_for(const AnyModel& model, const CompressOptions& options);
/// Saves a recipe that was read from `origin` in a model's folder.
void write_recipe(const Json& document, const fs::path& origin, const fs::path& folder);
/// Puts the tokenizer, the recipe and all else that is no weights in the folder.
void add_side_files(const AnyModel& model, const Method& method, const OutputFolder& folder);

/// For a method that needs no data, and so takes any architecture.
CompressReport round_model(const AnyModel& model, const Method& method, const Selection& selection,
                           int threads, const Reporter& reporter);

}  // namespace shardfit
