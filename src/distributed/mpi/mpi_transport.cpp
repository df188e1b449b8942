#include "distributed/mpi/mpi_transport.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "base/plugin.h"

namespace shardfit::mpi {
namespace {

constexpr int kTag = 0;
constexpr uint64_t kIncomingFloats = 2 * Transport::kFragmentFloats;

Library& open_library() {
  // Open MPI's own plug-ins need to see its symbols.
  return open_plugin<Library>("MPI", "libshardfit_mpi.so", "shardfit_mpi", SHARDFIT_ABI_VERSION,
                              "MPI to build and run", RTLD_GLOBAL);
}

std::optional<int> process_count(const char* name) {
  const std::optional<int64_t> count = parse_integer(environment(name).value_or(""));
  if (!count) return std::nullopt;
  return static_cast<int>(check_in_range(name, *count, 1, limits::kRanks));
}

// A Slurm batch script sets only SLURM_NTASKS. The shell of `srun --pty` has the step's task count,
// but the commands that are typed there run as single processes.
int slurm_tasks() {
  return environment("SLURM_PTY_PORT") ? 1 : process_count("SLURM_STEP_NUM_TASKS").value_or(1);
}

[[noreturn]] void fail_to_join(int launched, int joined) {
  fail<IoError>(
      "the launcher has started {} processes, but MPI sees {}; use the mpirun of the MPI that "
      "shardfit was built with, or srun --mpi=pmix",
      launched, joined);
}

}  // namespace

std::string unavailable_reason() {
  return plugin_load_error(open_library);
}

int launched_processes() {
  // Open MPI sets the first variable, and MPICH the second.
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const std::optional<int> count = process_count(name)) return *count;
  }
  // Slurm's tasks can find each other only through PMIx.
  return environment("PMIX_RANK") ? slurm_tasks() : 1;
}

void check_launcher() {
  if (!environment("OMPI_COMM_WORLD_SIZE") && slurm_tasks() > 1) fail_to_join(slurm_tasks(), 1);
}

std::shared_ptr<MpiTransport> MpiTransport::join(const FatalHandler& on_fatal) {
  auto heartbeat = std::make_unique<Heartbeat>(open_library(), on_fatal);
  if (heartbeat->size() != launched_processes())
    fail_to_join(launched_processes(), heartbeat->size());
  return std::make_shared<MpiTransport>(std::move(heartbeat));
}

MpiTransport::MpiTransport(std::unique_ptr<Heartbeat> heartbeat)
    : Transport(heartbeat->rank(), heartbeat->size()),
      outgoing_(kFragmentFloats),
      incoming_(kIncomingFloats),
      heartbeat_(std::move(heartbeat)) {
  requests_.reserve(2 * static_cast<size_t>(size()));
}

void MpiTransport::begin_send(int64_t to, std::span<const std::byte> bytes) {
  heartbeat_->call([&](Library& mpi) {
    return mpi.begin_send(static_cast<int>(to), kTag, bytes.data(), static_cast<int>(bytes.size()),
                          &requests_.emplace_back());
  });
  check();
}

void MpiTransport::begin_receive(int64_t from, std::span<std::byte> bytes) {
  heartbeat_->call([&](Library& mpi) {
    return mpi.begin_receive(static_cast<int>(from), kTag, bytes.data(),
                             static_cast<int>(bytes.size()), &requests_.emplace_back());
  });
  check();
}

// Polls, because MPI's waits would spin on a core for as long as the user takes to type. Each sleep
// is a small fraction of the time waited so far, so it adds little latency.
void MpiTransport::await_all() {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  for (Request& request : requests_) {
    for (bool done = false;;) {
      heartbeat_->call([&](Library& mpi) { return mpi.test(&request, &done); });
      check();
      if (done) break;
      const Clock::duration waited = Clock::now() - start;
      waited < 5ms ? std::this_thread::yield()
                   : std::this_thread::sleep_for(std::min<Clock::duration>(waited / 64, 5ms));
    }
  }
  requests_.clear();
}

void MpiTransport::send_fragment(int to, std::span<const std::byte> bytes) {
  check();
  std::memcpy(outgoing_.data(), bytes.data(), bytes.size());
  begin_send(to, std::as_bytes(std::span(outgoing_)).first(bytes.size()));
  await_all();
}

void MpiTransport::receive_fragment(int from, std::span<std::byte> bytes) {
  check();
  begin_receive(from, std::as_writable_bytes(std::span(incoming_)).first(bytes.size()));
  await_all();
  std::memcpy(bytes.data(), incoming_.data(), bytes.size());
}

// MPI_Allreduce guarantees neither a summation order nor identical bits on every rank, and ranks
// that differ in one bit may route to different experts. A short message takes one hop, and each
// rank sums all of it. A long message uses reduce-scatter followed by all-gather.
void MpiTransport::all_reduce_fragment(Range group, std::span<const float> in,
                                       std::span<float> out) {
  check();
  const bool in_one_hop = in.size() * group.size() <= kIncomingFloats;
  const auto part_of = [&](int64_t member) {
    const Range part = in_one_hop
                           ? Range{0, std::ssize(in)}
                           : even_part(std::ssize(in), 1, member - group.begin, group.size());
    return std::span(outgoing_).subspan(part.begin, part.size());
  };
  const std::span<float> own = part_of(rank());
  const auto addend_of = [&](int64_t member) {
    return std::span(incoming_).subspan((member - group.begin) * own.size(), own.size());
  };
  const auto exchange = [&](const auto& outgoing_for, const auto& incoming_from) {
    for (int64_t member = group.begin; member < group.end; ++member) {
      if (member == rank()) continue;
      begin_receive(member, std::as_writable_bytes(incoming_from(member)));
      begin_send(member, std::as_bytes(outgoing_for(member)));
    }
    await_all();
  };

  std::ranges::copy(in, outgoing_.begin());
  exchange(part_of, addend_of);
  std::ranges::copy(own, addend_of(rank()).begin());
  const float* sum = addend_of(group.begin).data();
  for (int64_t member = group.begin + 1; member < group.end; ++member) {
    add_floats(sum, addend_of(member).data(), own);
    sum = own.data();
  }
  if (!in_one_hop) exchange([&](int64_t /*member*/) { return own; }, part_of);
  std::copy_n(outgoing_.begin(), out.size(), out.begin());
}

}  // namespace shardfit::mpi
