// Options and results of `ModelFiles::compress`, which writes a quantized or pruned model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace shardfit {

enum class CompressedFormat {
  compressed_tensors,
  fp8,    ///< The fine-grained FP8 format of transformers. It needs the scheme FP8_BLOCK.
  mxfp4,  ///< The format of gpt-oss's experts. It needs the scheme MXFP4A16.
};

enum class CompressMethod { rtn, gptq };
enum class PruneMethod { sparsegpt, wanda };

/// Each member corresponds to the command-line flag of the same name.
struct CompressOptions {
  std::filesystem::path output;
  std::string scheme;  ///< May be empty if `format` supports only one scheme.
  CompressedFormat format = CompressedFormat::compressed_tensors;
  std::string quantize_head;
  std::optional<int64_t> group_size;  ///< -1 means one scale per output channel.
  std::vector<std::string> ignore;
  uint64_t max_shard_size = 5'000'000'000;
  bool overwrite = false;

  std::optional<CompressMethod> method;  ///< Defaults to `gptq` with a data set, else `rtn`.
  std::optional<double> dampening;
  std::optional<double> smoothing;  ///< The strength of SmoothQuant.
  std::string sparsity;             ///< A fraction such as "0.5", or a pattern such as "2:4".
  std::optional<PruneMethod> prune_method;
  std::filesystem::path recipe;
  /// Target size of the weight files in bytes. Each layer's bit width is chosen to meet it.
  std::optional<uint64_t> fit;

  /// Calibration data. Without it, the model generates its own calibration text if needed.
  std::filesystem::path dataset;
  std::optional<int64_t> num_calibration_samples;
  std::optional<int64_t> max_seq_length;
  bool shuffle = true;
  uint64_t seed = 0;
  bool resume = false;
  bool force = false;  ///< Writes the output even if a safety check would refuse it.
};

struct CompressedModule {
  std::string name;
  std::string encoding;
  int64_t parameters = 0;
  uint64_t bytes = 0;
  float error = 0;  ///< Relative error of the weight: norm(new - old) / norm(old).
};

/// A module whose weight matrix was copied without compression.
struct KeptModule {
  std::string name;
  std::string reason;
};

/// A module that could not be calibrated exactly as requested.
struct Fallback {
  std::string name;
  std::string reason;
};

struct Calibration {
  int64_t samples = 0;
  int64_t tokens = 0;
  std::vector<Fallback> fallbacks;
  /// KL divergence of the saved model from the original, in nats per token.
  double kl_divergence = 0;
  int64_t held_out_tokens = 0;
};

struct IgnoreMatches {
  std::string pattern;
  std::vector<std::string> modules;
};

struct CompressReport {
  uint64_t source_bytes = 0;  ///< Size of the source's tensors, excluding file headers.
  uint64_t bytes = 0;         ///< Size of the output's tensors, excluding file headers.
  std::vector<CompressedModule> modules;
  std::vector<KeptModule> kept;
  std::vector<IgnoreMatches> ignored;
  std::vector<std::string> warnings;  ///< Each warning was also sent to the `Reporter`.
  std::optional<Calibration> calibration;
};

}  // namespace shardfit
