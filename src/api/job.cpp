#include "shardfit/job.h"

#include <utility>

#include "api/job_state.h"
#include "base/error.h"

namespace shardfit {

Job::Job(std::function<void(const std::exception_ptr&)> last_words) {
  if (mpi::launched_processes() == 1) return;
  static bool has_joined = false;
  if (std::exchange(has_joined, true)) fail<Error>("a process can join its job only once");
  const auto end_process = [last_words = std::move(last_words)](const Failure& failure) {
    try {
      failure.rethrow();
    } catch (const Error&) {
      if (last_words) last_words(std::current_exception());
      std::terminate();  // The terminate handler prints the error.
    }
  };
  State::current() = state_ = std::make_shared<State>(mpi::MpiTransport::join(end_process));
}

Job::~Job() {
  try {
    end(std::uncaught_exceptions() > 0 ? 1 : 0);
  } catch (const Error&) {
    return;  // The launcher will see that this process exited without finishing.
  }
}

int Job::rank() const {
  return state_ ? state_->processes().rank() : 0;
}

int Job::size() const {
  return state_ ? state_->processes().size() : 1;
}

void Job::follow(const ModelFiles& files, const PlacementOptions& options,
                 const std::optional<Plan>& plan) {
  if (rank() == 0) fail<Error>("rank 0 leads its job, and cannot follow");
  try {
    state_->follow(*files.state_, options, plan ? &*plan : nullptr);
  } catch (...) {
    report(std::current_exception());
  }
}

void Job::report(const std::exception_ptr& error) {
  if (!state_) std::rethrow_exception(error);
  state_->processes().raise(Failure::of(error, rank()));
}

int Job::end(int status) {
  if (!state_) return status;
  if (!state_->status) {
    State::current().reset();
    if (rank() != 0) state_->refuse_commands();
    state_->status = 1;
    state_->status = state_->processes().end(status);
  }
  return *state_->status;
}

}  // namespace shardfit
