#include "text/bpe/stage.h"

#include "base/error.h"
#include "base/limits.h"
#include "shardfit/size.h"
#include "text/bpe/unicode.h"

namespace shardfit::text::bpe {
namespace {

class Collector final : public Stage {
 public:
  explicit Collector(std::string& output) : Stage(nullptr), output_(output) {}
  void write(std::string_view part, bool /*ends_piece*/) override { output_ += part; }

 private:
  std::string& output_;
};

}  // namespace

void LookaheadStage::write(std::string_view part, bool ends_piece) {
  if (ends_piece && held_.empty()) {
    scan(part, 0, true);
    return;
  }
  held_ += part;
  if (ends_piece) {
    scan(held_, from_, true);
    held_.clear();
    from_ = unsettled_ = 0;
    return;
  }
  // Rescanning only after the unconsumed text has doubled keeps the total time linear in the length
  // of a word.
  const size_t waiting = held_.size() - from_;
  if (part.empty() || (waiting < 2 * unsettled_ && waiting <= limits::kRowBytes)) return;

  const size_t settled = scan(held_, from_, false);
  unsettled_ = held_.size() - settled;
  if (unsettled_ > limits::kRowBytes) {
    fail("the text holds a word longer than the limit of {}; break it into lines",
         format_size(limits::kRowBytes));
  }
  const size_t spent = character_start(held_, settled - std::min(settled, kContextBytes));
  held_.erase(0, spent);
  from_ = settled - spent;
}

Chain::Chain(std::span<const Step> steps, std::unique_ptr<Stage> last) {
  stages_.reserve(steps.size() + 1);
  stages_.push_back(std::move(last));
  for (size_t i = steps.size(); i-- > 0;) stages_.push_back(steps[i](stages_.back().get()));
}

std::unique_ptr<Stage> collect_text(std::string& output) {
  return std::make_unique<Collector>(output);
}

}  // namespace shardfit::text::bpe
