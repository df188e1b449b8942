// Results of `ModelFiles::inspect`, which counts a checkpoint's parameters, bytes and zeros.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardfit {

/// Quantization scales and buffers count toward `bytes`, but not as parameters. The parameters of
/// tied weights are counted once.
struct Counts {
  int64_t parameters = 0;
  int64_t quantized_parameters = 0;
  int64_t zero_parameters = 0;
  uint64_t bytes = 0;  ///< Size of the stored tensors, excluding file headers.

  Counts& operator+=(const Counts& other) {
    parameters += other.parameters;
    quantized_parameters += other.quantized_parameters;
    zero_parameters += other.zero_parameters;
    bytes += other.bytes;
    return *this;
  }
};

struct InspectedModule {
  std::string name;
  /// Format of the module's largest weight, such as "bf16", "int4_g128", "fp8_channel" or "mxfp4".
  std::string encoding;
  Counts counts;
};

struct Inspection {
  Counts total;
  std::vector<InspectedModule> modules;  ///< Sorted by name, with layers in numeric order.
};

}  // namespace shardfit
