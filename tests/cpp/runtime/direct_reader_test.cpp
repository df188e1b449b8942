// Tests that `DirectReader` gives the bytes of any range, in any order of requests.

#include "runtime/direct_reader.h"

#include <gmock/gmock.h>

#include <random>

#include "base/limits.h"
#include "runtime/spill_file.h"
#include "shardfit/error.h"

namespace shardfit {
namespace {

class DirectReaderTest : public testing::Test {
 protected:
  void SetUp() override {
    for (std::byte& byte : contents_) byte = static_cast<std::byte>(random_() >> 8);
    write_at(file_, 0, contents_);
    try {
      reader_.emplace(std::span(&file_, 1), 2 * kMiB);
    } catch (const Error& error) {
      GTEST_SKIP() << "this file system has no direct I/O: " << error.what();
    }
  }

  std::optional<std::vector<std::byte>> take(const StoredRange& range) {
    std::vector<std::byte> found(range.bytes);
    const auto keep = [&](uint64_t offset, std::span<const std::byte> bytes) {
      std::ranges::copy(bytes, found.data() + offset);
    };
    return reader().take(range, keep) ? std::optional(found) : std::nullopt;
  }
  bool is_read(const StoredRange& range) {
    const auto found = take(range);
    return found &&
           std::ranges::equal(*found, std::span(contents_).subspan(range.offset, range.bytes));
  }
  DirectReader& reader() { return reader_.value(); }
  uint64_t size() const { return contents_.size(); }
  uint64_t below(uint64_t limit) { return random_() % limit; }

 private:
  std::minstd_rand random_{1};
  std::vector<std::byte> contents_ = std::vector<std::byte>(3 * kMiB + 777);
  File file_ = open_spill_file(contents_.size());
  std::optional<DirectReader> reader_;
};

TEST_F(DirectReaderTest, GivesUnalignedRangesAndSkipsThoseThatAreNotTaken) {
  for (int round = 0; round < 8; ++round) {
    std::vector<StoredRange> ranges = {{0, 1, size() - 1}};
    while (ranges.size() < 6) {
      const uint64_t offset = below(size());
      ranges.push_back({0, offset, 1 + below(std::min(size() - offset, below(2) * kMiB + 100))});
    }
    for (const StoredRange& range : ranges) reader().request(range);
    for (const StoredRange& range : ranges) ASSERT_TRUE(below(3) == 0 || is_read(range));
  }
  EXPECT_FALSE(take({0, 5, 5}));
}

TEST_F(DirectReaderTest, ARangePastTheEndIsAnErrorAndLaterRangesStillWork) {
  const StoredRange past{0, size() - kMiB, 2 * kMiB};
  reader().request(past);
  reader().request({0, 3, kMiB});
  EXPECT_THROW(take(past), IoError);
  EXPECT_TRUE(is_read({0, 3, kMiB}));
}

}  // namespace
}  // namespace shardfit
