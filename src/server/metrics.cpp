#include "server/metrics.h"

#include <fmt/core.h>

namespace shardfit::server {

void Metrics::count_response(int status) {
  const std::lock_guard lock(mutex_);
  ++responses_[status];
}

void Metrics::add(Histogram& histogram, Clock::time_point arrival) {
  const double seconds = std::chrono::duration<double>(Clock::now() - arrival).count();
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < histogram.counts.size(); ++i) {
    if (i == kSeconds.size() || seconds <= kSeconds[i]) ++histogram.counts[i];
  }
  histogram.sum += seconds;
}

std::string Metrics::text() const {
  std::string text;
  const auto declare = [&](std::string_view name, std::string_view type, std::string_view help) {
    text += fmt::format("# HELP shardfit_{0} {1}\n# TYPE shardfit_{0} {2}\n", name, help, type);
  };
  const auto single = [&](std::string_view name, int64_t value, std::string_view help) {
    declare(name, name.ends_with("_total") ? "counter" : "gauge", help);
    text += fmt::format("shardfit_{} {}\n", name, value);
  };
  const auto histogram = [&](std::string_view name, const Histogram& values,
                             std::string_view help) {
    declare(name, "histogram", help);
    for (size_t i = 0; i < values.counts.size(); ++i) {
      text += fmt::format("shardfit_{}_bucket{{le=\"{}\"}} {}\n", name,
                          i < kSeconds.size() ? fmt::format("{}", kSeconds[i]) : "+Inf",
                          values.counts[i]);
    }
    text += fmt::format("shardfit_{0}_sum {1}\nshardfit_{0}_count {2}\n", name, values.sum,
                        values.counts.back());
  };
  single("prompt_tokens_total", prompt_tokens, "Tokens of the prompts that have started.");
  single("cached_prompt_tokens_total", cached_tokens,
         "Prompt tokens that were found in the KV cache.");
  single("generated_tokens_total", generated_tokens, "Tokens generated for finished requests.");
  single("drafted_tokens_total", drafted_tokens, "Tokens drafted for finished requests.");
  single("accepted_tokens_total", accepted_tokens, "Drafted tokens that the model accepted.");
  single("cancelled_requests_total", cancelled, "Requests whose clients left.");
  single("recoveries_total", recoveries, "Device faults that were recovered from.");
  single("running_sequences", running, "Sequences in the batch.");
  single("waiting_requests", waiting, "Requests with a choice that has not started.");
  const std::lock_guard lock(mutex_);
  declare("responses_total", "counter", "Responses by HTTP status.");
  for (const auto& [status, count] : responses_)
    text += fmt::format("shardfit_responses_total{{status=\"{}\"}} {}\n", status, count);
  histogram("time_to_first_token_seconds", first_token_,
            "From a request's arrival to its first output.");
  histogram("request_seconds", request_, "From a request's arrival to its end.");
  return text;
}

}  // namespace shardfit::server
