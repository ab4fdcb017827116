#include <gmock/gmock.h>

#include "absl/strings/str_cat.h"
#include "replay/program.h"
#include "storage/temp_directory.h"
#include "support/real_trace.h"

namespace kvtier::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

TEST(Sweep, AgreesWithAReplayThatMovesTheBytes) {
  const std::string flags = "--model tiny --limit 200 --eviction lru ";
  const FlatJson sweep = ReplayJson(flags + "--sweep 1MiB,300");
  EXPECT_FALSE(sweep.Has("sweep/2/hit_ratio"));
  for (int i = 0; const int pages : {300, 1024}) {
    const std::string point = absl::StrCat("sweep/", i++, "/");
    const FlatJson run = ReplayJson(absl::StrCat(
        flags, "--device cpu --concurrency 1 --device-pages 128 --host-pages ", pages));
    EXPECT_EQ(sweep[point + "host_pages"], pages);
    EXPECT_EQ(sweep[point + "hit_ratio"], run["hit_ratio"]);
  }
  EXPECT_LT(sweep["sweep/0/hit_ratio"], sweep["sweep/1/hit_ratio"]);
}

// The figures are those of a simulator that shares no code with the library.
TEST(Sweep, MatchesTheSimulatorOnRealTraffic) {
  if (!RealTrace()) GTEST_SKIP() << kNoRealTrace;
  if (kSanitized) GTEST_SKIP() << "too slow under a sanitizer";
  const FlatJson sweep = ReplayJson(
      "--page-size 512 --prompts-only --eviction lru --sweep "
      "1000,2000,5000,10000,20000,50000,171000",
      "", {"--trace", *RealTrace()});
  for (int i = 0; const double ratio : {.0459, .0564, .1209, .2193, .2995, .3632, .3734}) {
    EXPECT_NEAR(sweep[absl::StrCat("sweep/", i++, "/hit_ratio")], ratio, 0.0001);
  }
}

TEST(Sweep, PlotsBothPoliciesAndKeepsNamesAsText) {
  const TempDirectory folder;
  const std::string trace = folder / "<script>&\x01\xFF.jsonl";
  WriteFile(trace, TraceLine(1000, 1, {1, 2}) + TraceLine(1000, 1, {1, 3}));
  const Outcome outcome =
      RunReplay("--sweep 16,64 --plot " + folder / "plot.svg", "", {"--trace", trace});
  ASSERT_EQ(outcome.exit_status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, ::testing::ContainsRegex("64 +64 KiB +0.2560 +0.2560"));

  const std::string svg = ReadFile(folder / "plot.svg");
  EXPECT_THAT(svg, HasSubstr("&lt;script&gt;&amp; \uFFFD.jsonl"));
  EXPECT_THAT(svg, Not(HasSubstr("<script")));
  EXPECT_THAT(svg, HasSubstr("lru, 16 pages: 0.1280"));
  EXPECT_THAT(svg, HasSubstr("learned, 64 pages: 0.2560"));
}

TEST(Sweep, AFailedRunLeavesTheOldPlot) {
  const TempDirectory folder;
  WriteFile(folder / "plot.svg", "old");
  EXPECT_TRUE(
      Refused(RunReplay("--trace - --sweep 10 --plot " + folder / "plot.svg", "{"), {":1:"}));
  EXPECT_EQ(ReadFile(folder / "plot.svg"), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

// Three conversations take turns, and each prompt adds a block to the last of its conversation.
std::string ThreeConversations() {
  std::string trace;
  std::vector<int> ids[3];
  for (int request = 0; request < 12; ++request) {
    std::vector<int>& mine = ids[request % 3];
    mine.push_back(request);
    trace += TraceLine(512 * mine.size(), 1, mine);
  }
  return trace;
}

TEST(Replicas, PrivatePoolsFindOnlyWhatTheirOwnRequestsLeft) {
  const std::string flags = "--trace - --page-size 512 --replicas 2 --sweep 100,12";
  const FlatJson sweep = ReplayJson(flags, ThreeConversations());
  EXPECT_EQ(sweep["replicas"], 2);
  EXPECT_EQ(sweep["conversations"], 3);
  for (const std::string ample : {"sweep/1/", "sweep/3/"}) {
    EXPECT_EQ(sweep[ample + "hit_tokens"], 3 * (1 + 2 + 3) * 512);
    EXPECT_EQ(sweep[ample + "sticky/hit_tokens"], 3 * (1 + 2 + 3) * 512);
    // A replica sees every other turn of a conversation.
    EXPECT_EQ(sweep[ample + "round_robin/hit_tokens"], 3 * (1 + 2) * 512);
  }
  // All 12 pages fit in one pool. Of two conversations in 6 pages, the later loses one.
  EXPECT_EQ(sweep["sweep/0/hit_tokens"], 18 * 512);
  EXPECT_EQ(sweep["sweep/0/sticky/hit_tokens"], 17 * 512);
}

TEST(Replicas, TheTableAndThePlotShowEachRouting) {
  const TempDirectory folder;
  const Outcome outcome =
      RunReplay("--trace - --page-size 512 --replicas 2 --sweep 100 --plot " + folder / "plot.svg",
                ThreeConversations());
  EXPECT_THAT(outcome.out, ::testing::ContainsRegex("( +shared +round-robin +sticky){2}\n"
                                                    ".*MiB( +0.6000 +0.3000 +0.6000){2}\n"));
  const std::string svg = ReadFile(folder / "plot.svg");
  EXPECT_THAT(svg, HasSubstr("lru, round-robin, 100 pages: 0.3000"));
  EXPECT_THAT(svg, HasSubstr("learned, sticky, 100 pages: 0.6000"));
}

TEST(Replicas, ACommonPrefixMakesNoConversationButARetryStaysInItsOwn) {
  std::string trace;
  for (int user = 1; user <= 5; ++user) trace += TraceLine(1100, 9, {0, 10 * user, 10 * user + 1});
  // The second user passes for a retry of the first. The last goes on, twice within one block, and
  // then edits its message.
  for (const std::vector<int>& ids :
       {std::vector{0, 50, 52}, {0, 50, 53}, {0, 50, 54, 55}, {0, 50, 56, 57}}) {
    trace += TraceLine(512 * ids.size() - 100, 9, ids);
  }
  for (const std::string page_size : {"16", "512"}) {
    EXPECT_EQ(ReplayJson("--trace - --replicas 2 --sweep 100 --page-size " + page_size,
                         trace)["conversations"],
              4);
  }
}

TEST(Replicas, GeneratedChatsStickAndLeaveTheSharedPoolAsItWas) {
  const std::string flags = "--limit 200 --eviction lru --sweep 100000 ";
  const FlatJson sweep = ReplayJson(flags + "--replicas 4");
  EXPECT_EQ(sweep["sweep/0/hit_tokens"], ReplayJson(flags)["sweep/0/hit_tokens"]);
  // Three more replicas each compute the 4 system prompts of 256 tokens.
  EXPECT_EQ(sweep["sweep/0/sticky/hit_tokens"], sweep["sweep/0/hit_tokens"] - 3 * 4 * 256);
  EXPECT_LT(sweep["sweep/0/round_robin/hit_tokens"], sweep["sweep/0/sticky/hit_tokens"]);
}

TEST(Replicas, NeedASweepAndAPageEach) {
  EXPECT_TRUE(Refused(RunReplay("--replicas 2"), {"--replicas", "--sweep"}));
  EXPECT_TRUE(Refused(RunReplay("--sweep 10 --replicas 0"), {"--replicas", "from 1 to 256"}));
  EXPECT_TRUE(Refused(RunReplay("--sweep 3,100 --replicas 4"), {"3 pages", "4 replicas"}));
}

TEST(SweepFlags, ThoseThatItIgnoresAreNamed) {
  const Outcome outcome = RunReplay("--sweep 10 --limit 5 --concurrency 1");
  EXPECT_EQ(outcome.exit_status, 0);
  EXPECT_NE(outcome.err.find("ignores --concurrency"), std::string::npos);
}

}  // namespace
}  // namespace kvtier::test
