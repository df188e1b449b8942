#include "train/merge.h"

#include <map>

#include "base/error.h"
#include "train/dense_writer.h"
#include "train/stored_floats.h"

namespace shardfit::train {
namespace {

/// One stored weight, with its adapter if it has one.
class MergedWeight {
 public:
  MergedWeight(const StoredWeight& source, const Description& model, const LowRank* pair,
               std::span<const File> shards)
      : stored_(source, shards), columns_(source.matrix.columns) {
    if (pair == nullptr) return;
    const StoredWeight& down = model.parameters[pair->down].source();
    std::ranges::copy(StoredFloats(down, shards).read({0, down.matrix.rows}),
                      std::back_inserter(down_));
    for (float& value : down_) value *= pair->scale;
    up_.emplace(model.parameters[pair->up].source(), shards);
  }

  std::span<const float> read(Range rows) {
    const std::span<float> values = stored_.read(rows);
    if (!up_) return values;
    const int64_t rank = std::ssize(down_) / columns_;
    const std::span<const float> ups = up_->read(rows);
    for (int64_t i = 0; i < std::ssize(ups); ++i) {
      float* row = &values[i / rank * columns_];
      const float* change = &down_[i % rank * columns_];
      const float factor = ups[i];
      for (int64_t column = 0; column < columns_; ++column) row[column] += factor * change[column];
    }
    return values;
  }

 private:
  StoredFloats stored_;
  int64_t columns_;
  std::vector<float> down_;
  std::optional<StoredFloats> up_;
};

}  // namespace

void merge(const AnyModel& files, const Description& model, const std::vector<LowRank>& pairs,
           const MergeOptions& options, const OutputFolder& folder, const Reporter& reporter) {
  const DenseWriter writer(files, model, options.max_shard_size);
  require_room(folder.path(), writer.bytes());
  std::vector<File> shards = files.checkpoint().fetch();
  shards.push_back(model.adapter->duplicate());
  std::map<ParameterId, const LowRank*> by_weight;
  for (const LowRank& pair : pairs) {
    by_weight[pair.weight] = &pair;
    if (options.fill_zeros || !is_pruned(model.parameters[pair.weight], shards)) continue;
    fail(
        "{} is pruned, and merging would fill its zeros; pass --fill-zeros to allow that, or run "
        "the model with --adapter",
        model.parameters[pair.weight].name);
  }

  writer.prepare(folder, shards);
  Progress progress{"Merging", 0, writer.bytes()};
  std::optional<MergedWeight> weight;
  writer.write(folder, shards, [&](ParameterId id, int64_t expert, Range rows) {
    const StoredWeight& source = model.parameters[id].source(expert);
    if (rows.begin == 0) weight.emplace(source, model, by_weight[id], shards);
    reporter.progress(progress);
    progress.done += 2 * rows.size() * source.matrix.columns;
    return weight.value().read(rows);
  });
  progress.done = progress.total;
  reporter.progress(progress);
}

}  // namespace shardfit::train
