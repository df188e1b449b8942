#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardfit {

/// Scales and buffers have bytes, but are no parameters. Tied weights are parameters once.
struct Counts {
  int64_t parameters = 0;
  int64_t quantized_parameters = 0;
  int64_t zero_parameters = 0;
  uint64_t bytes = 0;  ///< Of the stored tensors, without the files' headers.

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
  std::string encoding;  ///< Of its largest weight: "bf16", "int4_g128", "fp8_channel", "mxfp4".
  Counts counts;
};

struct Inspection {
  Counts total;
  std::vector<InspectedModule> modules;  ///< By name, with layers in the order of their numbers.
};

}  // namespace shardfit
