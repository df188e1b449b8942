#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace shardfit {

enum class CompressedFormat {
  compressed_tensors,
  fp8,    ///< transformers' fine-grained FP8, for the scheme FP8_BLOCK.
  mxfp4,  ///< The experts of gpt-oss, for the scheme MXFP4A16.
};

enum class CompressMethod { rtn, gptq };
enum class PruneMethod { sparsegpt, wanda };

/// Each member is the command-line flag of the same name.
struct CompressOptions {
  std::filesystem::path output;
  std::string scheme;  ///< May be empty where the format takes only one.
  CompressedFormat format = CompressedFormat::compressed_tensors;
  std::string quantize_head;
  std::optional<int64_t> group_size;  ///< -1 is a whole row.
  std::vector<std::string> ignore;
  uint64_t max_shard_size = 5'000'000'000;
  bool overwrite = false;

  std::optional<CompressMethod> method;  ///< By default `gptq` if there is a data set.
  std::optional<double> dampening;
  std::optional<double> smoothing;  ///< The strength of SmoothQuant.
  std::string sparsity;             ///< "0.5" or "2:4".
  std::optional<PruneMethod> prune_method;
  std::filesystem::path recipe;
  std::optional<uint64_t> fit;

  std::filesystem::path dataset;  ///< Without one, the model writes what text is needed.
  std::optional<int64_t> num_calibration_samples;
  std::optional<int64_t> max_seq_length;
  bool shuffle = true;
  uint64_t seed = 0;
  bool resume = false;
  bool force = false;  ///< Writes an output that would be refused as harmful.
};

struct CompressedModule {
  std::string name;
  std::string encoding;
  int64_t parameters = 0;
  uint64_t bytes = 0;
  float error = 0;  ///< The norm of the change to its weight, over the weight's own.
};

/// A module with a matrix that was copied as it is.
struct KeptModule {
  std::string name;
  std::string reason;
};

/// Where calibration had to do something other than what was asked.
struct Fallback {
  std::string name;
  std::string reason;
};

struct Calibration {
  int64_t samples = 0;
  int64_t tokens = 0;
  std::vector<Fallback> fallbacks;
  /// Of the output as it was saved, from the original, in nats a token.
  double kl_divergence = 0;
  int64_t held_out_tokens = 0;
};

struct IgnoreMatches {
  std::string pattern;
  std::vector<std::string> modules;
};

struct CompressReport {
  uint64_t source_bytes = 0;  ///< Of the tensors, without the files' headers.
  uint64_t bytes = 0;         ///< Likewise.
  std::vector<CompressedModule> modules;
  std::vector<KeptModule> kept;
  std::vector<IgnoreMatches> ignored;
  std::vector<std::string> warnings;  ///< Each has gone to the reporter too.
  std::optional<Calibration> calibration;
};

}  // namespace shardfit
