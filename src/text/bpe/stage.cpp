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
  if (ends_piece && buffer_.empty()) {
    scan(part, 0, true);
    return;
  }
  buffer_ += part;
  if (ends_piece) {
    scan(buffer_, from_, true);
    buffer_.clear();
    from_ = unconsumed_ = 0;
    return;
  }
  // Rescanning only after the unconsumed text has doubled keeps the total time linear in the length
  // of a word.
  const size_t waiting = buffer_.size() - from_;
  if (part.empty() || (waiting < 2 * unconsumed_ && waiting <= limits::kRowBytes)) return;

  const size_t consumed = scan(buffer_, from_, false);
  unconsumed_ = buffer_.size() - consumed;
  if (unconsumed_ > limits::kRowBytes) {
    fail("the text holds a word longer than the limit of {}; break it into lines",
         format_size(limits::kRowBytes));
  }
  const size_t discarded = character_start(buffer_, consumed - std::min(consumed, kContextBytes));
  buffer_.erase(0, discarded);
  from_ = consumed - discarded;
}

Chain::Chain(std::span<const StageFactory> factories, std::unique_ptr<Stage> last) {
  stages_.reserve(factories.size() + 1);
  stages_.push_back(std::move(last));
  for (size_t i = factories.size(); i-- > 0;) stages_.push_back(factories[i](stages_.back().get()));
}

std::unique_ptr<Stage> collect_text(std::string& output) {
  return std::make_unique<Collector>(output);
}

}  // namespace shardfit::text::bpe
