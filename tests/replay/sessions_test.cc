#include <gmock/gmock.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "replay/program.h"

namespace kvtier::test {
namespace {

using ::testing::HasSubstr;

constexpr char kSweepTrace[] = "--trace - --page-size 1 --eviction lru --sweep 10000";

std::string Row(const std::string& session, int input, const std::vector<int>& ids,
                const std::string& more = "") {
  return absl::StrCat(R"({"session_id": ")", session, R"(", )", more,
                      R"("output_length": 10, "input_length": )", input, R"(, "hash_ids": [)",
                      absl::StrJoin(ids, ", "), "]}\n");
}

std::pair<int, int> InputAndHits(const std::string& trace, const std::string& flags = "") {
  const FlatJson run = ReplayJson(kSweepTrace + flags, trace);
  return {run["input_tokens"], run["sweep/0/hit_tokens"]};
}

TEST(Sessions, ATurnFollowsTheEarlierInputsAndAnswers) {
  for (const bool with_ids : {true, false}) {
    const auto ids = [&](const std::vector<int>& list) {
      return with_ids ? list : std::vector<int>();
    };
    const std::string trace = Row("\xE7\x94\xB2", 600, ids({1, 2})) +
                              Row("\xE4\xB9\x99", 100, ids({3})) +
                              Row("\xE7\x94\xB2", 50, ids({4})) + Row("\xE7\x94\xB2", 40, ids({5}));
    const int input = 600 + 100 + 660 + 710;
    EXPECT_EQ(InputAndHits(trace), std::pair(input, 609 + 669));
    EXPECT_EQ(InputAndHits(trace, " --prompts-only"), std::pair(input, 600 + 660));
    // However many run at once, a turn waits for the answer that it repeats.
    const FlatJson run = ReplayJson("--trace - --page-size 1 --device-pages 9000", trace);
    EXPECT_EQ(run["device_hit_tokens"], 609 + 669);
    EXPECT_EQ(run.Text("sessions"), "turns");
  }
}

TEST(Sessions, WholePromptsAreNotAddedUp) {
  const std::string trace = Row("a", 100, {1}) + Row("a", 600, {2, 3}) + Row("a", 700, {2, 4});
  EXPECT_EQ(InputAndHits(trace), std::pair(1400, 512));
  EXPECT_EQ(InputAndHits(trace, " --sessions turns"), std::pair(100 + 710 + 1420, 109 + 719));
}

TEST(Sessions, ATraceThatCouldBeEitherAsksForTheFlag) {
  const std::string start = Row("a", 600, {1, 2});
  for (const std::string& rest :
       {Row("a", 700, {1, 3}) + Row("a", 50, {4}), Row("a", 50, {4}) + Row("a", 700, {1, 3}),
        Row("a", 700, {1, 3}, R"("delay": 5, )")}) {
    EXPECT_TRUE(Refused(RunReplay(kSweepTrace, start + rest), {"session_id", "--sessions turns"}));
    EXPECT_EQ(InputAndHits(start + rest, " --sessions labels").second, 512);
  }
}

TEST(Sessions, TurnsThatAreListedTogetherArePlayedInTheOrderOfTheirTimes) {
  const std::string trace =
      Row("a", 100, {1}, R"("timestamp": 0, )") + Row("a", 1, {2}, R"("delay": 900, )") +
      Row("b", 200, {3}, R"("timestamp": 500.5, )") + Row("b", 1, {4}, R"("delay": 1, )");
  EXPECT_EQ(InputAndHits(trace, " --limit 3").first, 100 + 200 + 211);
}

TEST(TraceRows, MayLeaveOutWhatAiperfDoesNotNeed) {
  const std::string first = TraceLine(1100, 3, {1, 2, 3});
  const struct {
    std::string row;
    int hits;
    std::string warning;
  } cases[] = {
      {R"({"input_length": 1100, "output_length": 1, "hash_ids": [1, 2]})", 1024, ""},
      {R"({"input_length": 1100, "output_length": 1, "hash_ids": [1]})", 512, "hash_ids ends"},
      {R"({"input_length": 1100, "output_length": 1})", 0, "hash_ids is missing"},
      {R"({"input_length": 600, "hash_ids": [1, 9], "session_id": null})", 512, "output_length"},
      {R"({"input_length": 9, "output_length": 1, "hash_ids": [1], "timestamp": -1})", 8, "order"},
      {R"({"input_length": 9, "output_length": 1, "hash_ids": [1], "extra": {"cache_salt": "x"}})",
       0, ""},
      {R"({"input_length": 40, "output_length": 1, "hash_ids": [1, 9], "block_size": 32})", 32, ""},
      {R"({"input_length": 20, "output_length": 1, "hash_ids": [1, 9], "chat_id": 7})", 16, ""},
  };
  for (const auto& [row, hits, warning] : cases) {
    const FlatJson run = ReplayJson(kSweepTrace, first + row);
    EXPECT_EQ(run["sweep/0/hit_tokens"], hits) << row;
    ASSERT_EQ(run.Has("warnings/0"), !warning.empty()) << row;
    if (warning.empty()) continue;
    EXPECT_THAT(run.Text("warnings/0"), AllOf(HasSubstr("standard input:2: "), HasSubstr(warning)));
  }
}

TEST(TraceRows, ThatTellTheirPrefixInAnotherWayAreRefused) {
  const std::pair<std::string, std::string> cases[] = {
      {R"({"text_input": "Hello", "output_length": 4})", "text_input"},
      {R"({"messages": [{"role": "user", "content": "Hello"}]})", "messages"},
      {R"({"input_length": 600, "block_hashes": [1, 2]})", "block_hashes"},
      {R"({"input_length": 600, "session_id": [1]})", "session_id"},
  };
  for (const auto& [row, cause] : cases) {
    EXPECT_TRUE(Refused(RunReplay(kSweepTrace, row), {"standard input:1: ", cause}));
  }
}

}  // namespace
}  // namespace kvtier::test
