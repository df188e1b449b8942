#pragma once

#include <memory>

#include "comm/mpi/watch.h"
#include "comm/transport.h"

namespace shardfit::mpi {

/// How many processes `mpirun` or `srun` has started beside this one, and with it.
int launched_processes();
/// An IoError if `srun` has started several tasks that MPI cannot join. Each would otherwise run
/// all the ranks of a sharded model by itself.
void check_alone();

/// Why this process could not join a job, or nothing. It starts none.
std::string absence();

/// Ranks that are the processes of a launcher. A process can join them only once.
class Processes final : public Transport {
 public:
  static std::shared_ptr<Processes> join(const LastWords& last_words);
  explicit Processes(std::unique_ptr<Watch> watch);

  void raise(const Failure& failure) override { watch_->raise(failure); }
  void check() const override { watch_->check(); }
  /// As `Watch::end`.
  int end(int status) { return watch_->end(status); }

 private:
  void send_parcel(int to, std::span<const std::byte> bytes) override;
  void receive_parcel(int from, std::span<std::byte> bytes) override;
  void add_parcel(Range group, std::span<const float> in, std::span<float> out) override;

  void begin_send(int64_t to, std::span<const std::byte> bytes);
  void begin_receive(int64_t from, std::span<std::byte> bytes);
  void await_all();

  std::vector<float> outgoing_;
  std::vector<float> incoming_;
  std::vector<Request> requests_;
  std::unique_ptr<Watch> watch_;  // Last, since MPI may use the buffers for as long as it runs.
};

}  // namespace shardfit::mpi
