#pragma once

#include "calibrate/needs.h"
#include "calibrate/whole_runs.h"
#include "checkpoint/output_folder.h"
#include "compress/method.h"

namespace shardfit {

/// Compression that runs the model on data.
class OneShot {
 public:
  /// All must outlive the job.
  struct Order {
    const AnyModel& files;
    const Method& method;
    Subject original;
    text::Codec& codec;
    Workplace place;
    const Reporter& reporter;
  };

  /// Refuses, from the headers and the data set, all that can be. With `ranks`, all of them make
  /// one together, and rank 0 reads the data. Without, it can only plan.
  OneShot(Order order, Transport* ranks);

  const Needs& needs() const { return needs_; }
  int64_t context() const { return context_; }
  /// The memory for all samples, and the libraries that only this needs.
  uint64_t overhead_bytes() const;

  /// The report is rank 0's alone.
  CompressReport run(const Rig& rig);

 private:
  Json::Object identity(std::span<const File> shards) const;
  void write_text(const Crew& crew);
  Json fit(const Crew& crew, std::span<const File> shards, const OutputFolder* folder) const;
  Calibrator::Settings settings(bool stretches) const;

  Order order_;
  Transport* ranks_;
  Selection selection_;
  TextWanted wanted_;
  Text text_;
  int64_t tokens_ = 0;
  int64_t context_ = 0;
  Needs needs_;
};

}  // namespace shardfit
