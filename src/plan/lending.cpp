#include "plan/lending.h"

namespace shardfit {
namespace {

// The embedding stays on the host, because it only looks up rows. If the GPU takes only prefill,
// the final norm and the LM head stay too, because they see just one token per sequence.
void hand_over(Placement& placement, const Footprint& footprint, Loan loan) {
  const int last = loan.decode_too ? footprint.head() : footprint.head() - 2;
  for (int unit = 1; unit <= last; ++unit) {
    Home& home = placement.homes[unit];
    if (!placement.devices[home.device].name.is_host()) continue;
    if (loan.decode_too) {
      home = {loan.gpu, home.streamed, home.streamed ? Home::kSame : home.device};
    } else {
      home.prefill = loan.gpu;
    }
  }
}

}  // namespace

std::optional<Assignment> lend(const Recipe& recipe, const Footprint& footprint,
                               const std::vector<DeviceBudget>& devices, Loan loan) {
  std::vector<DeviceBudget> lowered = devices;
  while (const std::optional<Packing> packing = recipe(Packing(footprint, lowered))) {
    Placement placement{footprint.sizing, devices, packing->homes()};
    const uint64_t own = placement.uses(footprint)[loan.gpu].total();
    hand_over(placement, footprint, loan);
    const uint64_t needed = placement.uses(footprint)[loan.gpu].total();
    if (needed <= devices[loan.gpu].bytes) return std::move(placement.homes);
    const uint64_t excess = needed - devices[loan.gpu].bytes;
    if (excess > own) break;
    lowered[loan.gpu].bytes = own - excess;
  }
  return std::nullopt;
}

}  // namespace shardfit
