// Tests the allocations and the resident memory of a loaded `Model`.

#include <atomic>
#include <cstdlib>
#include <fstream>

#include "base/limits.h"
#include "shardfit/shardfit.h"
#include "support/tiny_model.h"

namespace {
std::atomic<int64_t> allocations = 0;
}

void* operator new(size_t bytes) {
  ++allocations;
  void* memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept {
  std::free(memory);
}
void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace shardfit::test {
namespace {

int64_t status_field(const std::string& key) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != key;) {
  }
  int64_t value = 0;
  status >> value;
  return value;
}

int64_t resident_mib() {
  return status_field("RssAnon:") / 1024;
}

TEST(Memory, ADecodeStepAllocatesNothing) {
  for (const auto& [experts, ranks] : {std::pair(0, 1), {4, 1}, {0, 2}, {4, 2}}) {
    const TinyModel folder({.experts = experts});
    Model model(
        ModelFiles(folder.path()),
        {.max_memory = {{"cpu:0", 250'000}, {"cpu:1", 250'000}}, .context = 100, .tp = ranks});
    ASSERT_GT(model.plan().offloaded_bytes, 0);
    const auto count = [&](int64_t new_tokens) {
      const int64_t before = allocations;
      model.generate(Input::token_ids({1}),
                     {.max_new_tokens = new_tokens, .repetition_penalty = 1.1, .seed = 1});
      return allocations - before;
    };
    count(90);  // Each expert is checked when it is first read.
    EXPECT_EQ(count(90), count(2)) << experts << " " << ranks;
  }
}

TEST(Memory, AnUnusedCacheStaysUntouchedAndUnloadingReturnsEverything) {
  const TinyModel folder({.hidden = 512, .ffn = 2048, .zeros = true});
  const ModelFiles files(folder.path());
  const int64_t before = resident_mib();
  const int64_t threads = status_field("Threads:");
  Model model(files, {.max_memory = {{"cpu", 2 * kGiB}}, .context = 200'000, .threads = 3});
  const DevicePlan device = model.plan().devices[0];
  ASSERT_GT(device.kv_cache_bytes, 700 * kMiB);
  model.generate(Input::token_ids({1, 2, 3}), {.max_new_tokens = 3});
  EXPECT_NEAR(resident_mib() - before, static_cast<double>(device.weights_bytes) / kMiB, 3);
  model.unload();
  EXPECT_LE(resident_mib() - before, 1);
  EXPECT_EQ(status_field("Threads:"), threads);
}

}  // namespace
}  // namespace shardfit::test
