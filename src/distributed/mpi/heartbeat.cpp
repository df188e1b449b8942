#include "distributed/mpi/heartbeat.h"

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "base/strings.h"
#include "distributed/mpi/mpi_transport.h"

namespace shardfit::mpi {
namespace {

constexpr int kTag = 1;
constexpr const char* kTimeoutVariable = "SHARDFIT_RANK_TIMEOUT";
constexpr int64_t kTicksPerSecond = 50;
constexpr auto kTick = std::chrono::milliseconds(1000 / kTicksPerSecond);
constexpr int64_t kTicksPerBeat = kTicksPerSecond / 4;
// How long the main thread has to notice a failure before the fatal handler runs.
constexpr int64_t kGraceTicks = 3 * kTicksPerSecond;
constexpr int64_t kDefaultTimeoutSeconds = 20;

// Returns the timeout for joining and leaving the job. It grows with the job's size, because
// launchers start the processes of a large job far apart.
int64_t startup_timeout_ticks(int64_t timeout_ticks) {
  return std::max(timeout_ticks, kDefaultTimeoutSeconds * kTicksPerSecond) *
         std::min(1 + launched_processes() / 32, 5);
}

int64_t timeout_seconds() {
  const std::optional<std::string> given = environment(kTimeoutVariable);
  if (!given) return kDefaultTimeoutSeconds;
  const std::optional<int64_t> seconds = parse_integer(trim(*given));
  if (!seconds) fail("{} is {}, but must be whole seconds", kTimeoutVariable, quote(*given));
  return check_in_range(kTimeoutVariable, *seconds, 1, INT32_MAX);
}

}  // namespace

Heartbeat::Heartbeat(Library& library, FatalHandler on_fatal)
    : library_(library),
      on_fatal_(std::move(on_fatal)),
      timeout_ticks_(timeout_seconds() * kTicksPerSecond),
      thread_([this] {
        std::unique_lock lock(mutex_);
        while (!changed_.wait_for(lock, kTick, [&] { return phase_ == Phase::ended; })) tick();
      }) {
  if (const char* error_message = library_.start(&rank_, &size_)) {
    stop();
    fail<IoError>("MPI does not start: {}", error_message);
  }
  alive_.value = rank_;
  last_heard_tick_.resize(size_);
  call([&](Library& mpi) {
    return mpi.begin_receive(Library::kAnyRank, kTag, &incoming_, sizeof(incoming_), &listening_);
  });
  enter(Phase::running);
}

void Heartbeat::enter(Phase phase) {
  const std::lock_guard lock(mutex_);
  phase_ = phase;
  ticks_ = 0;
  changed_.notify_all();
}

void Heartbeat::stop() {
  enter(Phase::ended);
  if (thread_.joinable()) thread_.join();
}

void Heartbeat::tick() {
  ++ticks_;
  if (phase_ != Phase::running) {
    if (ticks_ != startup_timeout_ticks(timeout_ticks_)) return;
    on_fatal_({Failure::Kind::io,
               fmt::format("another rank has not {} the job after {} s, so it is dead, frozen or "
                           "cut off; {} raises that time",
                           phase_ == Phase::starting ? "joined" : "left", ticks_ / kTicksPerSecond,
                           kTimeoutVariable)});
    return;
  }
  if (!status_ && ticks_ % kTicksPerBeat == 1) send_signal(alive_);
  listen();
  for (int peer = rank_ == 0 ? 1 : 0; peer < (rank_ == 0 ? size_ : 1); ++peer) {
    if (!status_ && ticks_ - last_heard_tick_[peer] == timeout_ticks_) record_timeout(peer);
  }
  // Rank 0 reports failures for the whole job, unless it has ended or been lost.
  const bool must_end = rank_ == 0 || status_ || has_lost_leader_;
  if (!must_end) failed_at_ = ticks_;
  if (!has_failed_ || ticks_ - failed_at_ != kGraceTicks) return;
  if (rank_ == 0) announce_end(1);
  on_fatal_(failure_);
}

void Heartbeat::listen() {
  for (bool arrived = true; arrived;) {
    if (const char* error_message = library_.test(&listening_, &arrived))
      return record_mpi_error(error_message);
    if (!arrived) return;
    if (incoming_.kind == Signal::Kind::ended) {
      status_ = incoming_.value;
      record_failure({Failure::Kind::other, "rank 0 has ended the job"});
      changed_.notify_all();
    } else {
      last_heard_tick_[incoming_.value] = ticks_;
      if (incoming_.kind == Signal::Kind::failed)
        record_failure(Failure::from_text(incoming_.text));
    }
    const char* error_message =
        library_.begin_receive(Library::kAnyRank, kTag, &incoming_, sizeof(incoming_), &listening_);
    if (error_message != nullptr) return record_mpi_error(error_message);
  }
}

// A failed send is ignored. The timeout that follows names the right rank.
void Heartbeat::send_signal(const Signal& signal, size_t text_bytes) {
  const auto bytes = static_cast<int>(offsetof(Signal, text) + text_bytes);
  for (int peer = rank_ == 0 ? 1 : 0; peer < (rank_ == 0 ? size_ : 1); ++peer) {
    library_.begin_send(peer, kTag, &signal, bytes, nullptr);
  }
}

void Heartbeat::announce_end(int status) {
  status_ = status;
  final_signal_ = {Signal::Kind::ended, status};
  send_signal(final_signal_);
}

void Heartbeat::record_failure(const Failure& failure) {
  if (has_failed_) return;
  failure_ = failure;
  failed_at_ = ticks_;
  has_failed_ = true;
  if (rank_ == 0 || status_ || has_lost_leader_) return;
  final_signal_ = {Signal::Kind::failed, rank_};
  send_signal(final_signal_,
              failure.to_text().copy(final_signal_.text, sizeof(final_signal_.text) - 1) + 1);
}

void Heartbeat::record_mpi_error(const char* error_message) {
  record_failure(
      {Failure::Kind::io, fmt::format("rank {}: MPI has failed: {}", rank_, error_message)});
}

void Heartbeat::record_timeout(int from) {
  has_lost_leader_ = from == 0;
  record_failure(
      {Failure::Kind::io,
       fmt::format("rank {} has not answered for {} s, so it is dead or cut off; {} sets that time",
                   from, timeout_ticks_ / kTicksPerSecond, kTimeoutVariable)});
  changed_.notify_all();
}

void Heartbeat::raise(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  record_failure(failure);
}

void Heartbeat::check() const {
  if (has_failed_) failure_.rethrow();
}

int Heartbeat::end(int status) {
  std::unique_lock lock(mutex_);
  if (rank_ == 0) {
    if (status == 0) check();
    announce_end(status);
    lock.unlock();
    // MPI makes progress only inside its calls, and after a failure only the ticks call it.
    if (status != 0) std::this_thread::sleep_for(5 * kTick);
  } else {
    changed_.wait(lock, [&] { return status_ || has_lost_leader_; });
    if (!status_) failure_.rethrow();
    status = *status_;
    lock.unlock();
  }
  // MPI_Finalize needs every rank. After a failure the launcher cleans up instead.
  if (status == 0) {
    enter(Phase::ending);
    library_.cancel(&listening_);
    library_.finish();
  }
  stop();
  return status;
}

}  // namespace shardfit::mpi
