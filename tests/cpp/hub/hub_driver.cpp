// Lets pytest use a Source: `hub_driver MODEL REVISION [STEP...]`, where a step is `size FILE`,
// `fetch FILE LIMIT`, `cancel FILE` or `read FILE OFFSET BYTES`. It prints one JSON object.

#include <fmt/core.h>

#include <csignal>
#include <deque>
#include <utility>

#include "base/json.h"
#include "hub/source.h"
#include "shardfit/error.h"

namespace {

using namespace shardfit;

class Driver {
 public:
  explicit Driver(std::deque<std::string> words) : words_(std::move(words)) {}

  int run() {
    int status = 0;
    try {
      const std::string model = word();
      const auto source = hub::open_source(model, word(), reporter());
      report_.set("folder", source->folder().string());
      if (const auto commit = source->commit()) report_.set("commit", *commit);
      while (!words_.empty()) results_.push_back(step(*source));
      report_.set("hint", source->missing_file_hint());
    } catch (const Error& error) {
      report_.set("error", error.what());
      fmt::print(stderr, "{}\n", error.what());
      status = dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
    }
    report_.set("results", results_);
    report_.set("warnings", warnings_);
    report_.set("progress", progress_);
    fmt::print("{}\n", report_.dump());
    return status;
  }

 private:
  std::string word() {
    std::string first = words_.at(0);
    words_.pop_front();
    return first;
  }

  Reporter reporter() {
    return {[this](std::string_view text) { warnings_.emplace_back(std::string(text)); },
            [this](const Progress& at) {
              if (cancels_ && at.done > 0) throw Error("cancelled");
              progress_.emplace_back(Json::Array{std::string(at.task), at.done, at.total});
            }};
  }

  Json step(hub::Source& source) {
    const std::string verb = word();
    const std::string file = word();
    if (verb == "size") {
      const auto size = source.size(file);
      return size ? Json(*size) : Json();
    }
    if (verb == "read") {
      const uint64_t offset = std::stoull(word());
      std::string hex;
      for (const unsigned char byte : source.read(file, offset, std::stoull(word()))) {
        hex += fmt::format("{:02x}", byte);
      }
      return hex;
    }
    cancels_ = verb == "cancel";
    const auto path = source.fetch(file, cancels_ ? UINT64_MAX : std::stoull(word()));
    return path ? Json(path->string()) : Json();
  }

  std::deque<std::string> words_;
  bool cancels_ = false;
  Json report_ = Json::Object();
  Json::Array results_;
  Json::Array warnings_;
  Json::Array progress_;
};

}  // namespace

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);
  return Driver({argv + 1, argv + argc}).run();
}
