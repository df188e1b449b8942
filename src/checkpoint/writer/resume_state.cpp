#include "checkpoint/writer/resume_state.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"

namespace shardfit {
namespace {

constexpr int64_t kResumeFormat = 2;

struct Format1Name {
  std::string_view key;
  std::string_view phrase;
};
/// Format 1 stored a field under the phrase of its error message. This table must never change.
constexpr Format1Name kFormat1Names[] = {
    {"model", "another model"},
    {"compression", "another scheme, recipe or other such option"},
    {"calibration_samples", "other calibration samples from the data set"},
    {"ranks", "another number of ranks"},
    {"quantize", "another --quantize"},
    {"adapter", "another --adapter"},
    {"teacher", "another --teacher"},
    {"trainable", "other weights to train: --full, or the adapter's settings"},
    {"optimizer", "other settings of the optimizer or its schedule"},
    {"global_batch_size", "another number of rows in an update"},
    {"row_order", "another --seed or order of rows"},
    {"steps", "another --steps, --batch or --save-every"},
    {"rows", "other rows or another --max-seq-length"}};

// Calibration named the identity "identity" and training "run". A recipe had it at the top level.
Json::Object format1_identity(const JsonField& root) {
  const JsonField section = root[root["run"].given() ? "run" : "identity"];
  Json::Object identity;
  for (const auto& [name, value] : (section.given() ? section : root).members()) {
    const auto* old = std::ranges::find(kFormat1Names, name, &Format1Name::phrase);
    identity.emplace_back(old == std::end(kFormat1Names) ? name : old->key, value.json());
  }
  return identity;
}

}  // namespace

Json ResumeState::document(const Identity& identity, Json::Object progress) {
  Json::Object values;
  for (const Field& field : identity) values.emplace_back(field.key, field.value);
  progress.insert(progress.begin(), {{"format_version", kResumeFormat}, {"identity", values}});
  return progress;
}

Json::Object ResumeState::by_description(const Identity& identity) {
  Json::Object values;
  for (const Field& field : identity) values.emplace_back(field.description, field.value);
  return values;
}

Json::Object ResumeState::as_job(const Identity& identity) {
  Json::Object values;
  for (const Field& field : identity) {
    const auto* old = std::ranges::find(kFormat1Names, field.key, &Format1Name::key);
    values.emplace_back(old == std::end(kFormat1Names) ? field.key : old->phrase, field.value);
  }
  return values;
}

ResumeState::ResumeState(const fs::path& file)
    : document_(Json::read(file, limits::kIndexBytes)), where_(printable(file.string())) {
  const JsonField root(document_, where_);
  const int64_t format = root["format_version"].integer(1, INT64_MAX);
  if (format > kResumeFormat) {
    root["format_version"].reject(
        fmt::format("is newer than {}, the last that this program reads", kResumeFormat));
  }
  if (format > 1) return;
  // Later releases added the first key to calibration states, and the second to training states.
  is_from_first_release_ = !root["tokens_version"].present() && !root["rows_read"].present();
  document_.set("identity", format1_identity(root));
}

std::string ResumeState::mismatch(const Identity& identity) const {
  for (const Field& field : identity) {
    if (saved_value(field) == field.value) continue;
    return fmt::format(
        "--resume: {} was saved by a run with {}; give that run's flags and files, or pass "
        "--overwrite without --resume to start again",
        where_, field.description);
  }
  return "";
}

void ResumeState::check(const Identity& identity) const {
  if (const std::string message = mismatch(identity); !message.empty()) throw InputError(message);
}

}  // namespace shardfit
