#include "train/teacher.h"

#include <algorithm>

namespace shardfit::train {

std::span<const float> TeacherLogits::next() {
  while (outputs_.empty()) {
    if (remaining_tokens_.empty()) {
      remaining_tokens_ = tokens_ = examples_.front().inputs(0);
      examples_ = examples_.subspan(1);
      teacher_.kv_slots().truncate(0, 0);
    }
    const auto chunk = remaining_tokens_.first(
        std::min(std::ssize(remaining_tokens_), teacher_.runtime_config().chunk_tokens));
    remaining_tokens_ = remaining_tokens_.subspan(chunk.size());
    teacher_.forward(chunk);
    outputs_ = {0, std::ranges::count(chunk, true, &BatchToken::wants_logits)};
  }
  return teacher_.logits(outputs_.begin++);
}

}  // namespace shardfit::train
