#include "comm/mpi/watch.h"

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "base/strings.h"
#include "comm/mpi/processes.h"

namespace shardfit::mpi {
namespace {

constexpr int kTag = 1;
constexpr const char* kTimeoutVariable = "SHARDFIT_RANK_TIMEOUT";
constexpr int64_t kTicksPerSecond = 50;
constexpr auto kTick = std::chrono::milliseconds(1000 / kTicksPerSecond);
constexpr int64_t kTicksPerBeat = kTicksPerSecond / 4;
// How long the main thread has to notice a failure before the fatal handler runs.
constexpr int64_t kGraceTicks = 3 * kTicksPerSecond;
constexpr int64_t kUsualSeconds = 20;

// Returns the timeout for joining and leaving the job. It grows with the job's size, because
// launchers start the processes of a large job far apart.
int64_t patience_at_the_ends(int64_t patience) {
  return std::max(patience, kUsualSeconds * kTicksPerSecond) *
         std::min(1 + launched_processes() / 32, 5);
}

int64_t timeout_seconds() {
  const std::optional<std::string> given = environment(kTimeoutVariable);
  if (!given) return kUsualSeconds;
  const std::optional<int64_t> seconds = parse_integer(trim(*given));
  if (!seconds) fail("{} is {}, but must be whole seconds", kTimeoutVariable, quote(*given));
  return check_in_range(kTimeoutVariable, *seconds, 1, INT32_MAX);
}

}  // namespace

Watch::Watch(Library& library, LastWords last_words)
    : library_(library),
      last_words_(std::move(last_words)),
      patience_(timeout_seconds() * kTicksPerSecond),
      thread_([this] {
        std::unique_lock lock(mutex_);
        while (!changed_.wait_for(lock, kTick, [&] { return phase_ == Phase::ended; })) tick();
      }) {
  if (const char* trouble = library_.start(&rank_, &size_)) {
    stop();
    fail<IoError>("MPI does not start: {}", trouble);
  }
  alive_.value = rank_;
  heard_at_.resize(size_);
  call([&](Library& mpi) {
    return mpi.begin_receive(Library::kAnyRank, kTag, &incoming_, sizeof(incoming_), &listening_);
  });
  enter(Phase::running);
}

Watch::~Watch() {
  stop();
}

void Watch::enter(Phase phase) {
  const std::lock_guard lock(mutex_);
  phase_ = phase;
  ticks_ = 0;
  changed_.notify_all();
}

void Watch::stop() {
  enter(Phase::ended);
  if (thread_.joinable()) thread_.join();
}

void Watch::tick() {
  ++ticks_;
  if (phase_ != Phase::running) {
    if (ticks_ != patience_at_the_ends(patience_)) return;
    last_words_({Failure::Kind::io,
                 fmt::format("another rank has not {} the job after {} s, so it is dead, frozen or "
                             "cut off; {} raises that time",
                             phase_ == Phase::starting ? "joined" : "left",
                             ticks_ / kTicksPerSecond, kTimeoutVariable)});
    return;
  }
  if (!status_ && ticks_ % kTicksPerBeat == 1) tell(alive_);
  listen();
  for (int peer = rank_ == 0 ? 1 : 0; peer < (rank_ == 0 ? size_ : 1); ++peer) {
    if (!status_ && ticks_ - heard_at_[peer] == patience_) note_silence(peer);
  }
  // Rank 0 reports failures for the whole job, unless it has ended or been lost.
  const bool must_end = rank_ == 0 || status_ || has_lost_leader_;
  if (!must_end) failed_at_ = ticks_;
  if (!has_failed_ || ticks_ - failed_at_ != kGraceTicks) return;
  if (rank_ == 0) announce_end(1);
  last_words_(failure_);
}

void Watch::listen() {
  for (bool arrived = true; arrived;) {
    if (const char* trouble = library_.test(&listening_, &arrived)) return note_trouble(trouble);
    if (!arrived) return;
    if (incoming_.kind == Signal::Kind::ended) {
      status_ = incoming_.value;
      note({Failure::Kind::other, "rank 0 has ended the job"});
      changed_.notify_all();
    } else {
      heard_at_[incoming_.value] = ticks_;
      if (incoming_.kind == Signal::Kind::failed) note(Failure::from_text(incoming_.text));
    }
    const char* trouble =
        library_.begin_receive(Library::kAnyRank, kTag, &incoming_, sizeof(incoming_), &listening_);
    if (trouble != nullptr) return note_trouble(trouble);
  }
}

// A failed send is ignored. The timeout that follows names the right rank.
void Watch::tell(const Signal& signal, size_t text_bytes) {
  const auto bytes = static_cast<int>(offsetof(Signal, text) + text_bytes);
  for (int peer = rank_ == 0 ? 1 : 0; peer < (rank_ == 0 ? size_ : 1); ++peer) {
    library_.begin_send(peer, kTag, &signal, bytes, nullptr);
  }
}

void Watch::announce_end(int status) {
  status_ = status;
  last_ = {Signal::Kind::ended, status};
  tell(last_);
}

void Watch::note(const Failure& failure) {
  if (has_failed_) return;
  failure_ = failure;
  failed_at_ = ticks_;
  has_failed_ = true;
  if (rank_ == 0 || status_ || has_lost_leader_) return;
  last_ = {Signal::Kind::failed, rank_};
  tell(last_, failure.to_text().copy(last_.text, sizeof(last_.text) - 1) + 1);
}

void Watch::note_trouble(const char* trouble) {
  note({Failure::Kind::io, fmt::format("rank {}: MPI has failed: {}", rank_, trouble)});
}

void Watch::note_silence(int from) {
  has_lost_leader_ = from == 0;
  note(
      {Failure::Kind::io,
       fmt::format("rank {} has not answered for {} s, so it is dead or cut off; {} sets that time",
                   from, patience_ / kTicksPerSecond, kTimeoutVariable)});
  changed_.notify_all();
}

void Watch::raise(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  note(failure);
}

void Watch::check() const {
  if (has_failed_) failure_.rethrow();
}

int Watch::end(int status) {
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
