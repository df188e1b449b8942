#include "compress/calibration/activation_store.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/limits.h"
#include "base/numeric.h"
#include "runtime/spill_file.h"

namespace shardfit {

ActivationStore::ActivationStore(int64_t tokens, int64_t width, bool is_on_disk)
    : tokens_(tokens), width_(width) {
  if (is_on_disk) {
    file_ = open_spill_file(tokens * width * sizeof(float));
  } else {
    memory_ = std::make_unique_for_overwrite<float[]>(tokens * width);
    // With small pages, the page faults would take as long as computing the rows.
    constexpr uint64_t kHugePage = 2 * kMiB;
    void* start = memory_.get();
    size_t bytes = tokens * width * sizeof(float);
    if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
      ::madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
    }
  }
}

void ActivationStore::write(int64_t first, std::span<const float> rows) {
  if (file_) return write_at(*file_, first * width_ * sizeof(float), std::as_bytes(rows));
  std::ranges::copy(rows, memory_.get() + first * width_);
}

void ActivationStore::divide_by(std::span<const float> divisors) {
  factors_.resize(divisors.size());
  std::ranges::transform(divisors, factors_.begin(), [](float divisor) { return 1 / divisor; });
}

void ActivationStore::read(int64_t first, std::span<float> rows) const {
  if (file_) {
    file_->read_at(first * width_ * sizeof(float), std::as_writable_bytes(rows));
  } else {
    std::copy_n(memory_.get() + first * width_, rows.size(), rows.begin());
  }
  if (factors_.empty()) return;
  for (size_t row = 0; row < rows.size(); row += width_) {
    for (int64_t i = 0; i < width_; ++i) rows[row + i] *= factors_[i];
  }
}

}  // namespace shardfit
