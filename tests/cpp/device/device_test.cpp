// Tests the queues, events and checksums of the host devices, and the choice of instruction set.

#include "checksums.h"
#include "device/cpu/cpu_device.h"
#include "device/cpu/isa.h"
#include "device/reference/reference_device.h"
#include "shard_answers.h"
#include "support/scratch.h"

namespace shardfit {
namespace {

using test::error_of;
using testing::HasSubstr;

std::unique_ptr<Device> open(bool reference) {
  return reference ? make_reference_device(7)
                   : make_cpu_device(cpu::choose_kernels({}), std::make_shared<ThreadPool>(2));
}

class AnyDevice : public testing::TestWithParam<bool> {
 protected:
  test::ScratchFolder folder;
  std::string bytes = std::string(100'000, 'x') + "end";
  File file = File::open_to_read(folder.write("weights", bytes));
  std::string found = std::string(bytes.size(), ' ');
  std::unique_ptr<Device> first = open(GetParam());
  std::unique_ptr<Device> second = open(!GetParam());
  Region from{first->allocate(bytes.size(), 0), 0, bytes.size()};
  Region to{second->allocate(bytes.size(), 0), 0, bytes.size()};

  void pass_through(uint64_t offset) {
    first->read(file, offset, from);
    second->await(Queue::copy, first->record(Queue::copy));
    second->copy(*first, from, to);
    second->await(Queue::compute, second->record(Queue::copy));
    second->download(to, std::as_writable_bytes(std::span(found)));
  }
};

TEST_P(AnyDevice, EventsOrderQueuesAcrossDevices) {
  pass_through(0);
  second->record(Queue::compute).wait();
  EXPECT_EQ(found, bytes);
}

TEST_P(AnyDevice, AnErrorSurfacesAtEveryLaterWaitAndStopsWhatDependsOnIt) {
  pass_through(1);
  for (int wait = 0; wait < 2; ++wait) {
    EXPECT_THAT(error_of<IoError>([&] { second->record(Queue::compute).wait(); }),
                HasSubstr("weights was truncated"));
  }
  EXPECT_EQ(found.front(), ' ');
}

TEST_P(AnyDevice, AShardGivesKnownAnswers) {
  test::expect_known_shard_answers(*first);
}

TEST_P(AnyDevice, ChecksumsAreThoseOfTheHost) {
  test::expect_checksums_match_host(*first);
}

TEST(Checksum, ChangesWithEveryBitAndWithTheOrderOfWords) {
  std::vector<std::byte> bytes(43);
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i * 37);
  const uint64_t right = checksum(bytes);
  for (size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
    std::vector<std::byte> flipped = bytes;
    flipped[bit / 8] ^= std::byte{1} << bit % 8;
    EXPECT_NE(checksum(flipped), right) << bit;
  }
  std::swap_ranges(&bytes[0], &bytes[4], &bytes[8]);
  EXPECT_NE(checksum(bytes), right);
}

INSTANTIATE_TEST_SUITE_P(Devices, AnyDevice, testing::Bool());

TEST(InstructionSets, OneThatGivesWrongAnswersIsPassedOverWithAWarning) {
  const cpu::Kernels& correct = *cpu::runnable_kernels().front();
  cpu::Kernels broken = correct;
  broken.isa = "broken";
  broken.linear = [](const op::Linear& linear, const cpu::WorkerContext& ctx) {
    cpu::runnable_kernels().front()->linear(linear, ctx);
    host_row(linear.out, 0)[linear.first_column] += 0.01F;
  };
  std::string warning;
  const Reporter reporter{.warn = [&](std::string_view message) { warning = message; }};
  EXPECT_EQ(&cpu::first_passing({&broken, &correct}, reporter), &correct);
  EXPECT_THAT(warning, HasSubstr("the broken kernels give wrong answers"));
  EXPECT_THROW(cpu::first_passing({&broken}, reporter), CheckError);
}

template <class... Arguments>
void do_nothing(void (*&kernel)(Arguments...)) {
  kernel = [](Arguments... /*arguments*/) {};
}

TEST(InstructionSets, TheKnownAnswersNeedEveryKernelOfAnOp) {
  const auto is_missed = [](auto cpu::Kernels::*kernel) {
    cpu::Kernels idle = *cpu::runnable_kernels().front();
    do_nothing(idle.*kernel);
    return error_of<CheckError>([&] { cpu::first_passing({&idle}, {}); }).starts_with("no instr");
  };
  EXPECT_TRUE(is_missed(&cpu::Kernels::embed));
  EXPECT_TRUE(is_missed(&cpu::Kernels::norm));
  EXPECT_TRUE(is_missed(&cpu::Kernels::fake_quant));
  EXPECT_TRUE(is_missed(&cpu::Kernels::rope));
  EXPECT_TRUE(is_missed(&cpu::Kernels::binary));
  EXPECT_TRUE(is_missed(&cpu::Kernels::moe_combine));
  EXPECT_TRUE(is_missed(&cpu::Kernels::unary));
  EXPECT_TRUE(is_missed(&cpu::Kernels::gate));
  EXPECT_TRUE(is_missed(&cpu::Kernels::stage));
  EXPECT_TRUE(is_missed(&cpu::Kernels::attend));
  EXPECT_TRUE(is_missed(&cpu::Kernels::run_rowwise));
  EXPECT_TRUE(is_missed(&cpu::Kernels::per_head_matmul));
  EXPECT_TRUE(is_missed(&cpu::Kernels::causal_conv1d));
  EXPECT_TRUE(is_missed(&cpu::Kernels::gated_delta_net));
}

TEST(InstructionSets, CanBeForced) {
  for (const cpu::Kernels* kernels : cpu::runnable_kernels()) {
    const test::ScopedVariable forced("SHARDFIT_ISA", kernels->isa);
    EXPECT_EQ(&cpu::choose_kernels({}), kernels);
  }
  const test::ScopedVariable forced("SHARDFIT_ISA", "mmx");
  EXPECT_THAT(error_of([] { cpu::choose_kernels({}); }), HasSubstr("SHARDFIT_ISA is 'mmx'"));
}

}  // namespace
}  // namespace shardfit
