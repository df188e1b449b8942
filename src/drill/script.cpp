#include "drill/script.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit::drill {
namespace {

// In the order of `FaultSpec::Kind`.
constexpr std::array<std::string_view, 6> kKindNames = {"zeros", "nan",        "bitflip",
                                                        "stale", "miscompute", "lost"};

Act read_act(std::string_view text) {
  std::map<std::string, std::string_view> given;
  for (const std::string_view entry : split(text, ',')) {
    const std::vector<std::string_view> sides = split(entry, '=');
    if (sides.size() != 2) {
      fail("{}: {} must be KEY=VALUE, as in kind=zeros,from=cpu:0,to=cpu:1", kVariable,
           quote(entry));
    }
    if (given.emplace(ascii_lower(trim(sides[0])), trim(sides[1])).second) continue;
    fail("{} gives {} twice; put a semicolon between two faults", kVariable, quote(sides[0]));
  }
  const auto take = [&](const char* key) {
    const auto entry = given.extract(key);
    if (entry.empty()) fail("{}: {} lacks {}=", kVariable, quote(text), key);
    return entry.mapped();
  };

  const std::string kind = ascii_lower(take("kind"));
  const auto* found = std::ranges::find(kKindNames, kind);
  if (found == kKindNames.end()) {
    fail("{}: the kind {} is not one of {}", kVariable, quote(kind),
         join({kKindNames.begin(), kKindNames.end()}, ", "));
  }
  Act act{static_cast<Act::Kind>(found - kKindNames.begin())};
  if (act.is_of_link()) act.from = DeviceName::parse(take("from"), kVariable);
  act.device = DeviceName::parse(take(act.is_of_link() ? "to" : "device"), kVariable);
  if (act.is_of_link() && act.from == act.device) {
    fail("{}: a link joins two devices, but both ends are {}", kVariable, act.from.text());
  }
  if (given.contains("after_tokens")) {
    const std::string_view count = take("after_tokens");
    act.after_tokens = parse_integer(count).value_or(-1);
    if (act.after_tokens < 0) {
      fail("{}: after_tokens is {}, but must be a whole number from 0 up", kVariable, quote(count));
    }
  }
  if (!given.empty()) fail("{}: kind={} takes no {}", kVariable, kind, quote(given.begin()->first));
  return act;
}

}  // namespace

std::vector<Act> read_script(std::string_view text) {
  std::vector<Act> acts;
  for (const std::string_view act : split(text, ';')) {
    if (!trim(act).empty()) acts.push_back(read_act(act));
  }
  return acts;
}

void Spoiler::pass(std::span<std::byte> payload) {
  std::vector<std::byte> earlier;
  if (cue_.act.kind == Act::Kind::stale) {
    earlier = std::exchange(previous_, {payload.begin(), payload.end()});
  }
  if (!cue_.has_come() || payload.empty()) return;
  if (cue_.act.kind == Act::Kind::bitflip) {
    // Flips a float's top mantissa bit. The value changes by up to a half and stays finite.
    payload[std::min(payload.size() / 8 * 4 + 2, payload.size() - 1)] ^= std::byte{0x40};
    return;
  }
  earlier.resize(payload.size(), cue_.act.kind == Act::Kind::nan ? std::byte{0xff} : std::byte{0});
  std::ranges::copy(earlier, payload.begin());
}

}  // namespace shardfit::drill
