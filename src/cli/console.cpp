#include "cli/console.h"

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/strings.h"
#include "base/warn_once.h"
#include "shardfit/size.h"

namespace shardfit::cli {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr const char* kEventVariable = "SHARDFIT_EVENT_FD";

// The Python package names a pipe in SHARDFIT_EVENT_FD. Each message then goes there, as one line
// of JSON, and not to standard error. Returns false if there is no such pipe.
bool send_event(const char* kind, std::string_view message) {
  static std::FILE* const pipe = [] {
    const std::optional<std::string> number = environment(kEventVariable);
    return number ? ::fdopen(static_cast<int>(std::strtol(number->c_str(), nullptr, 10)), "w")
                  : nullptr;
  }();
  if (pipe == nullptr) return false;
  const Json event = Json::Object{{"kind", kind}, {"message", std::string(message)}};
  std::fputs((event.dump() + "\n").c_str(), pipe);
  std::fflush(pipe);
  return true;
}

/// Shows progress. On a terminal it rewrites one line, and in a log it appends a line every 5 s.
class ProgressLine {
 public:
  void update(const Progress& progress) {
    const Clock::time_point now = Clock::now();
    if (progress.task != task_) {
      task_ = progress.task;
      first_ = progress.done;
      started_ = now;
      next_ = now + 500ms;
      shown_ = false;
    }
    const bool finished = progress.total > 0 && progress.done == progress.total;
    if (finished ? shown_ : now >= next_) {
      const std::string line =
          describe(progress, std::chrono::duration<double>(now - started_).count());
      print_stderr(terminal_ ? line : line + "\n");
      open_ = terminal_;
      shown_ = true;
      next_ = now + (terminal_ ? 100ms : 5000ms);
    }
    if (finished) {
      task_.clear();
      clear();
    }
  }

  void clear() {
    if (std::exchange(open_, false)) std::fputs("\r\033[K", stderr);
  }

 private:
  std::string describe(const Progress& progress, double seconds) const {
    const auto amount = [&](uint64_t count) {
      return progress.unit == Progress::Unit::bytes ? format_size(count)
                                                    : fmt::format("{} tokens", count);
    };
    std::string line = fmt::format("{}: {}", printable(task_), amount(progress.done));
    if (progress.total > 0) line += " of " + amount(progress.total);
    if (progress.done <= first_) return line;
    const double rate = static_cast<double>(progress.done - first_) / seconds;
    line += fmt::format(", {}/s", amount(static_cast<uint64_t>(rate)));
    if (progress.total <= progress.done) return line;
    return line + fmt::format(", {:.0f} s left",
                              static_cast<double>(progress.total - progress.done) / rate);
  }

  bool terminal_ = ::isatty(STDERR_FILENO) != 0 && !environment(kEventVariable);
  bool open_ = false;
  bool shown_ = false;
  std::string task_;
  uint64_t first_ = 0;
  Clock::time_point started_;
  Clock::time_point next_;
};

ProgressLine& progress_line() {
  static ProgressLine line;
  return line;
}

}  // namespace

void print(std::string_view text) {
  progress_line().clear();
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail_on_file("write to", "standard output");
  }
}

void print_stderr(std::string_view text) {
  progress_line().clear();
  if (!send_event("log", text)) std::fwrite(text.data(), 1, text.size(), stderr);
}

void print_message(const char* kind, std::string_view message) {
  if (!send_event(kind, message)) print_stderr(fmt::format("{}: {}\n", kind, message));
}

Reporter console_reporter() {
  static const Reporter console =
      deduplicate_warnings({[](std::string_view message) { print_message("warning", message); },
                            [](const Progress& progress) { progress_line().update(progress); }});
  return console;
}

}  // namespace shardfit::cli
