// Tests the parsing of fault scripts and the corruption of payloads.

#include "fault_injection/script.h"

#include "support/scratch.h"

namespace shardfit::fault_injection {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Script, IsReadAsPeopleTypeIt) {
  const std::vector<FaultSpec> faults =
      parse_script(" to=CPU:1 , Kind=Stale, from=0;kind=lost,device=cpu,after_tokens=7;");
  ASSERT_EQ(faults.size(), 2);
  EXPECT_EQ(faults[0].kind, FaultSpec::Kind::stale);
  EXPECT_EQ(faults[0].from.text(), "cuda:0");
  EXPECT_EQ(faults[0].device.text(), "cpu:1");
  EXPECT_EQ(faults[1].after_tokens, 7);
}

TEST(Script, ThatIsBadNamesTheCause) {
  for (const auto& [script, cause] : {std::pair("zeros", "KEY=VALUE"),
                                      {"device=cpu", "lacks kind="},
                                      {"kind=fire,device=cpu", "'fire' is not one of zeros, nan"},
                                      {"kind=nan,from=cpu:0", "lacks to="},
                                      {"kind=nan,from=0,to=cuda:0", "both ends are cuda:0"},
                                      {"kind=lost,device=gpu", "'gpu' is not a device"},
                                      {"kind=lost,device=cpu,to=cpu:1", "takes no 'to'"},
                                      {"kind=lost,kind=nan", "gives 'kind' twice"},
                                      {"kind=lost,device=cpu,after_tokens=-1", "from 0 up"}}) {
    const char* text = script;
    EXPECT_THAT(test::error_of([&] { parse_script(text); }),
                testing::AllOf(HasSubstr("SHARDFIT_FAULT"), HasSubstr(cause)));
  }
}

TEST(Corruptor, WaitsForItsTriggerAndThenAppliesItsFault) {
  const auto second_payload = [](FaultSpec::Kind kind) {
    std::atomic<int64_t> tokens = 0;
    Corruptor corruptor({{.kind = kind, .after_tokens = 1}, &tokens});
    std::vector<float> payload = {1, 2};
    corruptor.apply(std::as_writable_bytes(std::span(payload)));
    EXPECT_THAT(payload, ElementsAre(1, 2));
    ++tokens;
    payload = {3, 4, 5};
    corruptor.apply(std::as_writable_bytes(std::span(payload)));
    return payload;
  };
  EXPECT_THAT(second_payload(FaultSpec::Kind::zeros), ElementsAre(0, 0, 0));
  EXPECT_THAT(second_payload(FaultSpec::Kind::nan), testing::Each(testing::IsNan()));
  EXPECT_THAT(second_payload(FaultSpec::Kind::bitflip), ElementsAre(3, 6, 5));
  EXPECT_THAT(second_payload(FaultSpec::Kind::stale), ElementsAre(1, 2, 0));
}

}  // namespace
}  // namespace shardfit::fault_injection
