// Lets pytest read rows and data sets. Prints each one's ids as a line of JSON.
//   data_driver MODEL_FOLDER rows FILE
//   data_driver MODEL_FOLDER samples FILE MAX_LENGTH MAX_SAMPLES
//   data_driver MODEL_FOLDER targets FILE
// The last prints a line for each row: its error, or the ids and answers of its samples.
// The last line of standard error is the peak resident memory in KiB.

#include <iostream>

#include "base/file.h"
#include "base/limits.h"
#include "shardfit/error.h"
#include "text/dataset.h"

namespace shardfit::text {
namespace {

void print(const std::vector<TokenId>& ids) {
  std::cout << Json::array_of(ids).dump() << '\n';
}

Json targets_of(const Row& row, PromptEncoder& prompt_encoder) {
  Json::Array found;
  try {
    for (const Sample& sample : prompt_encoder.samples(row, RowUse::train, SIZE_MAX)) {
      Json::Array loss_mask;
      for (const bool is_target : sample.loss_mask) loss_mask.emplace_back(is_target);
      found.emplace_back(Json::Object{{"ids", Json::array_of(sample.ids)},
                                      {"answers", loss_mask},
                                      {"end_tokens", Json::array_of(sample.end_tokens)}});
    }
  } catch (const InputError& error) {
    return error.what();
  }
  return found;
}

// The peak that getrusage gives includes that of the parent, which has loaded transformers.
int64_t peak_resident_kib() {
  const std::string status = read_file("/proc/self/status", kMiB);
  constexpr std::string_view kKey = "VmHWM:";
  return std::stoll(status.substr(status.find(kKey) + kKey.size()));
}

void drive(const std::vector<std::string>& args) {
  const Reporter reporter{.warn = [](std::string_view text) { std::cerr << text << '\n'; }};
  PromptEncoder prompt_encoder({[&](const std::string& name, uint64_t /*limit*/) {
                                 const fs::path path = fs::path(args.at(0)) / name;
                                 return fs::exists(path) ? std::optional(path) : std::nullopt;
                               }},
                               reporter);
  if (args.at(1) == "rows") {
    const auto rows = open_json_lines(args.at(2));
    while (const auto row = rows->next()) print(prompt_encoder.encode(*row));
  } else if (args.at(1) == "targets") {
    const auto rows = open_json_lines(args.at(2));
    while (const auto row = rows->next())
      std::cout << targets_of(*row, prompt_encoder).dump() << '\n';
  } else {
    const auto samples = open_dataset(args.at(2), prompt_encoder, std::stoll(args.at(3)), reporter);
    std::optional<Sample> sample;
    for (int64_t left = std::stoll(args.at(4)); left > 0 && (sample = samples->next()); --left) {
      print(sample->ids);
    }
  }
  std::cerr << peak_resident_kib() << '\n';
}

}  // namespace
}  // namespace shardfit::text

int main(int argc, char** argv) {
  try {
    shardfit::text::drive({argv + 1, argv + argc});
  } catch (const shardfit::InputError& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
