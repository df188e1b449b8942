// Size units, and the upper limits on all input.
#pragma once

#include <cstdint>

namespace shardfit {

constexpr uint64_t kKiB = uint64_t{1} << 10;
constexpr uint64_t kMiB = uint64_t{1} << 20;
constexpr uint64_t kGiB = uint64_t{1} << 30;

/// The documented limits on input. An error about exceeding a limit must state the limit.
namespace limits {

constexpr uint64_t kHeaderBytes = 100'000'000;
constexpr uint64_t kIndexBytes = 256 * kMiB;
constexpr uint64_t kTokenizerBytes = 256 * kMiB;
constexpr uint64_t kConfigBytes = 32 * kMiB;
constexpr int64_t kTensors = 2'000'000;
constexpr int64_t kLayers = 4096;
constexpr int64_t kVocabulary = int64_t{4} << 20;
constexpr int64_t kContext = int64_t{16} << 20;

constexpr int64_t kBatch = 1024;
constexpr int64_t kChunkTokens = 65536;
constexpr int64_t kGradAccum = 65536;
constexpr int64_t kLoraRank = 4096;
constexpr int kThreads = 1024;
constexpr int kRanks = 1024;
/// Maximum size of a memory budget or a cache. The limit is low enough that adding such sizes does
/// not overflow.
constexpr uint64_t kMemoryBytes = uint64_t{1} << 53;

constexpr int kJsonDepth = 128;
constexpr uint64_t kRowBytes = 64 * kMiB;

constexpr int64_t kMessages = 10'000;
constexpr int64_t kPrompts = 2048;
constexpr int64_t kWaitingRequests = 1024;
constexpr int64_t kTopLogprobs = 20;
constexpr int64_t kResponseLogprobs = int64_t{1} << 20;
constexpr int64_t kStopStrings = 64;
constexpr int64_t kStopBytes = 1024;
constexpr int kStalledSeconds = 60;

constexpr uint64_t kTemplateSourceBytes = 1 * kMiB;
constexpr int kTemplateCallDepth = 128;
constexpr int64_t kTemplateSteps = 10'000'000;
constexpr uint64_t kTemplateOutputBytes = 64 * kMiB;

}  // namespace limits
}  // namespace shardfit
