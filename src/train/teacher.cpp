#include "train/teacher.h"

#include <algorithm>

namespace shardfit::train {

std::span<const float> Lesson::next() {
  while (outputs_.empty()) {
    if (unfed_.empty()) {
      unfed_ = tokens_ = examples_.front().inputs(0);
      examples_ = examples_.subspan(1);
      teacher_.kv_slots().truncate(0, 0);
    }
    const auto chunk =
        unfed_.first(std::min(std::ssize(unfed_), teacher_.runtime_config().chunk_tokens));
    unfed_ = unfed_.subspan(chunk.size());
    teacher_.forward(chunk);
    outputs_ = {0, std::ranges::count(chunk, true, &BatchToken::wants_logits)};
  }
  return teacher_.logits(outputs_.begin++);
}

}  // namespace shardfit::train
