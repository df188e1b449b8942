// Tests the format of saved states, and the migration of format 1.
#include "checkpoint/writer/resume_state.h"

#include "support/scratch.h"

namespace shardfit {
namespace {

class ResumeStateTest : public testing::Test {
 protected:
  ResumeState saved(const std::string& text) { return ResumeState(scratch.write("state", text)); }

  test::ScratchFolder scratch;
  ResumeState::Identity identity = {{"model", "any wording", "abc"}};
};

TEST_F(ResumeStateTest, StoresKeysAndReportsDescriptions) {
  const std::string text = ResumeState::document(identity, {{"blocks", 3}}).dump();
  EXPECT_EQ(text, R"({"format_version":2,"identity":{"model":"abc"},"blocks":3})");
  EXPECT_FALSE(saved(text).is_from_first_release());
  EXPECT_EQ(saved(text).mismatch({{"model", "new wording", "abc"}}), "");
  EXPECT_THAT(saved(text).mismatch({{"model", "new wording", "x"}}),
              testing::HasSubstr("a run with new wording;"));
}

TEST_F(ResumeStateTest, MigratesEachLayoutOfFormat1) {
  const std::pair<std::string, bool> layouts[] = {
      {R"("identity": {"another model": "abc"})", true},
      {R"("identity": {"another model": "abc"}, "tokens_version": 2)", false},
      {R"("run": {"another model": "abc"})", true},
      {R"("run": {"another model": "abc"}, "rows_read": null)", false},
      {R"("model": "abc")", true}};
  for (const auto& [members, is_from_first_release] : layouts) {
    const ResumeState state = saved(R"({"format_version": 1, )" + members + "}");
    EXPECT_EQ(state.mismatch(identity), "") << members;
    EXPECT_NE(state.mismatch({{"model", "", "x"}}), "") << members;
    EXPECT_EQ(state.is_from_first_release(), is_from_first_release) << members;
  }
}

TEST_F(ResumeStateTest, AJobKeepsItsFormWhenADescriptionChanges) {
  EXPECT_EQ(Json(ResumeState::as_job(identity)).dump(), R"({"another model":"abc"})");
}

TEST_F(ResumeStateTest, RefusesANewerFormat) {
  EXPECT_THAT(test::error_of([&] { saved(R"({"format_version": 3})"); }),
              testing::HasSubstr("is newer than 2"));
}

}  // namespace
}  // namespace shardfit
