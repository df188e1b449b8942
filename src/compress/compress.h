// Compresses a model by round-to-nearest (RTN). Calibrated compression reuses the helpers here.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/writer/output_folder.h"
#include "compress/compression_spec.h"
#include "compress/output/compressed_writer.h"

namespace shardfit {

/// Sends the warnings for a selection to the reporter, and returns them.
std::vector<std::string> report_warnings(const ModelSource& model, const CompressionSpec& spec,
                                         const WeightSelection& selection,
                                         const Reporter& reporter);
OutputFolder::Options output_options_for(const ModelSource& model, const CompressOptions& options);
/// Saves a recipe in a model's folder, with no wider permissions than the file `origin` has.
void write_recipe(const Json& document, const fs::path& origin, const fs::path& folder);
/// Copies the tokenizer, the recipe and the other accompanying files into the output folder.
void add_side_files(const ModelSource& model, const CompressionSpec& spec,
                    const OutputFolder& folder);

/// Quantizes a model by RTN and publishes it. This needs no calibration data, so it works for any
/// architecture.
CompressReport compress_rtn(const ModelSource& model, const CompressionSpec& spec,
                            const WeightSelection& selection, int threads,
                            const Reporter& reporter);

}  // namespace shardfit
