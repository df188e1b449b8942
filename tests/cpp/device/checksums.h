// A check, for any device, that its checksums equal those computed on the host.
#pragma once

#include <gtest/gtest.h>

#include <random>

#include "device/blocking.h"
#include "device/checksum.h"
#include "regions.h"

namespace shardfit::test {

inline void expect_checksums_match_host(Device& device) {
  std::vector<std::byte> bytes(100'003);
  std::mt19937 random(1);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  const Region all = filled(device, bytes);
  const Region total = filled(device, std::vector<uint64_t>{7});
  uint64_t expected = 7;
  for (const Range part : {Range{0, 0}, {0, 3}, {4, 260}, {1, 1030}, {2, 70'001}, {0, 100'003}}) {
    device.add_checksum(all.part(part.begin, part.size()), 5, total);
    expected += 5 * checksum(std::span(bytes).subspan(part.begin, part.size()));
    uint64_t found = 0;
    download_sync(device, total, std::span(&found, 1));
    EXPECT_EQ(found, expected) << part.begin << " to " << part.end;
  }
}

}  // namespace shardfit::test
