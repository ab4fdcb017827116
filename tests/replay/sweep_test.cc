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

TEST(SweepFlags, ThoseThatItIgnoresAreNamed) {
  const Outcome outcome = RunReplay("--sweep 10 --limit 5 --concurrency 1");
  EXPECT_EQ(outcome.exit_status, 0);
  EXPECT_NE(outcome.err.find("ignores --concurrency"), std::string::npos);
}

}  // namespace
}  // namespace kvtier::test
