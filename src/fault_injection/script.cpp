#include "fault_injection/script.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit::fault_injection {
namespace {

// In the order of `FaultSpec::Kind`.
constexpr std::array<std::string_view, 6> kKindNames = {"zeros", "nan",        "bitflip",
                                                        "stale", "miscompute", "lost"};

FaultSpec parse_fault(std::string_view text) {
  std::map<std::string, std::string_view> given;
  for (const std::string_view entry : split(text, ',')) {
    const std::vector<std::string_view> sides = split(entry, '=');
    if (sides.size() != 2) {
      fail("{}: {} must be KEY=VALUE, as in kind=zeros,from=cpu:0,to=cpu:1", kFaultVariable,
           quote(entry));
    }
    if (given.emplace(ascii_lower(trim(sides[0])), trim(sides[1])).second) continue;
    fail("{} gives {} twice; put a semicolon between two faults", kFaultVariable, quote(sides[0]));
  }
  const auto take = [&](const char* key) {
    const auto entry = given.extract(key);
    if (entry.empty()) fail("{}: {} lacks {}=", kFaultVariable, quote(text), key);
    return entry.mapped();
  };

  const std::string kind = ascii_lower(take("kind"));
  const auto* found = std::ranges::find(kKindNames, kind);
  if (found == kKindNames.end()) {
    fail("{}: the kind {} is not one of {}", kFaultVariable, quote(kind),
         join({kKindNames.begin(), kKindNames.end()}, ", "));
  }
  FaultSpec fault{static_cast<FaultSpec::Kind>(found - kKindNames.begin())};
  if (fault.is_link_fault()) fault.from = DeviceName::parse(take("from"), kFaultVariable);
  fault.device = DeviceName::parse(take(fault.is_link_fault() ? "to" : "device"), kFaultVariable);
  if (fault.is_link_fault() && fault.from == fault.device) {
    fail("{}: a link joins two devices, but both ends are {}", kFaultVariable, fault.from.text());
  }
  if (given.contains("after_tokens")) {
    const std::string_view count = take("after_tokens");
    fault.after_tokens = parse_integer(count).value_or(-1);
    if (fault.after_tokens < 0) {
      fail("{}: after_tokens is {}, but must be a whole number from 0 up", kFaultVariable,
           quote(count));
    }
  }
  if (!given.empty())
    fail("{}: kind={} takes no {}", kFaultVariable, kind, quote(given.begin()->first));
  return fault;
}

}  // namespace

std::vector<FaultSpec> parse_script(std::string_view text) {
  std::vector<FaultSpec> faults;
  for (const std::string_view fault : split(text, ';')) {
    if (!trim(fault).empty()) faults.push_back(parse_fault(fault));
  }
  return faults;
}

void Corruptor::apply(std::span<std::byte> payload) {
  std::vector<std::byte> earlier;
  if (trigger_.fault.kind == FaultSpec::Kind::stale) {
    earlier = std::exchange(previous_, {payload.begin(), payload.end()});
  }
  if (!trigger_.has_fired() || payload.empty()) return;
  if (trigger_.fault.kind == FaultSpec::Kind::bitflip) {
    // Flips a float's top mantissa bit. The value changes by up to a half and stays finite.
    payload[std::min(payload.size() / 8 * 4 + 2, payload.size() - 1)] ^= std::byte{0x40};
    return;
  }
  earlier.resize(payload.size(),
                 trigger_.fault.kind == FaultSpec::Kind::nan ? std::byte{0xff} : std::byte{0});
  std::ranges::copy(earlier, payload.begin());
}

}  // namespace shardfit::fault_injection
