#include <gmock/gmock.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kvtier/device.h"
#include "replay/program.h"
#include "storage/temp_directory.h"
#include "support/real_trace.h"

namespace kvtier::test {
namespace {

using ::testing::HasSubstr;

class Replay : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (!std::ranges::count(Device::List(), GetParam())) GTEST_SKIP() << "no " << GetParam();
  }
  static std::string On(const std::string& flags) { return "--device " + GetParam() + " " + flags; }
};

INSTANTIATE_TEST_SUITE_P(On, Replay, ::testing::Values("cpu", "cuda:0"),
                         [](const auto& info) { return info.param == "cpu" ? "cpu" : "cuda0"; });

// With 3 device pages of 512 tokens, the second request evicts the first, the third loads it back,
// and the fourth finds it on the device.
const std::string kComeback = TraceLine(1100, 5, {1, 2, 3}) + TraceLine(1536, 1, {4, 5, 6}) +
                              TraceLine(1200, 5, {1, 2, 7}) + TraceLine(600, 5, {1, 8});
const std::string kComebackFlags =
    "--trace - --page-size 512 --device-pages 3 --host-pages 8 --eviction lru --concurrency 1 ";
constexpr int64_t kTinyPageBytes = 512 * 2 * 2 * 16;

TEST_P(Replay, CountsHitsByTierAndChecksEachHitPage) {
  const FlatJson run = ReplayJson(On(kComebackFlags), kComeback);
  EXPECT_EQ(run.Text("device"), GetParam());
  EXPECT_EQ(run["requests"], 4);
  EXPECT_EQ(run["input_tokens"], 4436);
  EXPECT_EQ(run["output_tokens"], 16);
  EXPECT_EQ(run["steps"], 16);
  EXPECT_EQ(run["device_hit_tokens"], 512);
  EXPECT_EQ(run["host_hit_tokens"], 1024);
  EXPECT_NEAR(run["hit_ratio"], 1536.0 / 4436, 1e-9);
  EXPECT_EQ(run["verified_pages"], 3);
  EXPECT_EQ(run["mismatched_pages"], 0);
  EXPECT_EQ(run["dropped_backups"], 0);
  EXPECT_EQ(run["load/bytes"], 2 * kTinyPageBytes);
  EXPECT_EQ(run["backup/bytes"], 5 * kTinyPageBytes);

  for (const std::string lane : {"load/", "backup/"}) {
    EXPECT_EQ(run[lane + "direct_bytes"] + run[lane + "staged_bytes"] + run[lane + "mapped_bytes"],
              run[lane + "bytes"]);
    EXPECT_GE(run[lane + "mean_run_pages"], 2);
    const double rate = run[lane + "busy_gb_per_s"];
    EXPECT_NEAR(rate * 1e9 * run[lane + "busy_seconds"], run[lane + "bytes"], 1);
    ASSERT_EQ(run.Has(lane + "ceiling_gb_per_s"), GetParam() != "cpu");
    if (GetParam() == "cpu") continue;
    EXPECT_NEAR(run[lane + "ceiling_ratio"], rate / run[lane + "ceiling_gb_per_s"], 1e-6);
  }
}

TEST_P(Replay, PackedPagesGiveTheSameHitsAndBytes) {
  const FlatJson run = ReplayJson(On(kComebackFlags + "--packed"), kComeback);
  EXPECT_EQ(run["host_hit_tokens"], 1024);
  EXPECT_EQ(run["verified_pages"], 3);
  EXPECT_EQ(run["mismatched_pages"], 0);
  EXPECT_TRUE(Refused(RunReplay(On("--packed --page-size 1 --model tiny")), {"--packed", "2048"}));
  EXPECT_TRUE(Refused(RunReplay(On("--packed --corrupt 1:0")), {"--packed", "--corrupt"}));
}

TEST_P(Replay, SeesOneCorruptedHostByte) {
  for (const int64_t byte : {int64_t{0}, kTinyPageBytes / 2 + 1001, 2 * kTinyPageBytes - 1}) {
    const Outcome outcome = RunReplay(
        On(absl::StrCat(kComebackFlags, "--json --limit 3 --corrupt 2:", byte)), kComeback);
    EXPECT_EQ(outcome.exit_status, 1) << byte;
    EXPECT_THAT(outcome.err, HasSubstr("wrong bytes"));
    EXPECT_EQ(FlatJson(outcome.out)["mismatched_pages"], 1);
  }
  // This page is never loaded.
  const std::string unused = absl::StrCat("--corrupt 2:", 2 * kTinyPageBytes);
  EXPECT_EQ(ReplayJson(On(kComebackFlags + unused), kComeback)["mismatched_pages"], 0);
}

TEST_P(Replay, ChecksWideRowsAndRowsOfAnyByteCount) {
  const TempDirectory folder;
  for (const int head_dim : {9, 520}) {
    WriteFile(folder / "config.json",
              absl::StrCat(R"({"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": )",
                           head_dim, "}"));
    const std::string flags = On(kComebackFlags + "--limit 3 --model " + folder.path());
    EXPECT_EQ(ReplayJson(flags, kComeback)["verified_pages"], 2);
    const Outcome outcome =
        RunReplay(absl::StrCat(flags, " --json --corrupt 2:", 2 * head_dim - 1), kComeback);
    EXPECT_EQ(FlatJson(outcome.out)["mismatched_pages"], 1) << head_dim;
  }
}

TEST_P(Replay, GeneratedChatsHitBothTiersUnderEachPolicy) {
  std::map<std::string, double> backed_up;
  for (const std::string policy : {"write-through", "write-back", "selective", "exclusive"}) {
    const FlatJson run = ReplayJson(
        On("--model tiny --limit 150 --device-pages 256 --eviction learned --backup " + policy));
    EXPECT_EQ(run["requests"], 150);
    EXPECT_GT(run["device_hit_tokens"], 0);
    EXPECT_GT(run["host_hit_tokens"], 0);
    EXPECT_EQ(run["verified_pages"] * 16, run["device_hit_tokens"] + run["host_hit_tokens"]);
    EXPECT_EQ(run["mismatched_pages"], 0);
    backed_up[policy] = run["backup/bytes"];
  }
  EXPECT_LT(backed_up["write-back"], backed_up["write-through"]);
  EXPECT_LT(backed_up["selective"], backed_up["write-through"]);
}

// The device has room for all pages, so a host that has too backs up each distinct page once.
TEST_P(Replay, AHostSmallerThanTheDeviceIsSentNoPrefixAgain) {
  for (const std::string flags : {"--prompts-only --concurrency 1", "--concurrency 32"}) {
    const std::string chats = "--model tiny --limit 300 --device-pages 16384 " + flags;
    const FlatJson small = ReplayJson(On(chats + " --host-pages 512"));
    const FlatJson large = ReplayJson(On(chats + " --host-pages 32768"));
    EXPECT_GT(small["host_evictions"], 1000);
    EXPECT_LE(small["backup/bytes"], 1.25 * large["backup/bytes"]) << flags;
    EXPECT_EQ(small["hit_ratio"], large["hit_ratio"]) << flags;
  }
}

// The model's tables outgrow one piece, and wrap round their ring.
TEST_P(Replay, ChecksVeryLongPrompts) {
  std::string trace;
  for (const int id : {1, 2, 1, 2}) trace += TraceLine(200'001, 0, {id});
  const FlatJson run =
      ReplayJson(On("--trace - --trace-block 1000000 --page-size 1000 --device-pages 201"), trace);
  EXPECT_EQ(run["verified_pages"], 400);
  EXPECT_EQ(run["mismatched_pages"], 0);
}

TEST_P(Replay, TimelineShowsEachLayerBehindItsLoad) {
  const TempDirectory folder;
  const std::string trace = folder / "a \"b\" \\ \xFF.jsonl";
  WriteFile(trace, kComeback);
  const FlatJson run = ReplayJson(On(kComebackFlags + "--timeline " + folder / "timeline.json"), "",
                                  {"--trace", trace});
  const FlatJson timeline(ReadFile(folder / "timeline.json"));
  EXPECT_THAT(timeline.Text("traceEvents/0/args/name"), HasSubstr("a \"b\" \\ \uFFFD.jsonl"));

  std::map<std::string, double> bytes;
  std::map<std::string, double> ends;
  std::vector<double> last_layer_starts;
  for (int i = 0; timeline.Has(absl::StrCat("traceEvents/", i, "/ph")); ++i) {
    const std::string event = absl::StrCat("traceEvents/", i, "/");
    if (timeline.Text(event + "ph") != "X") continue;
    const std::string track = timeline.Text(event + "cat");
    EXPECT_GE(timeline[event + "ts"], ends[track] - 1e-4);
    ends[track] = timeline[event + "ts"] + timeline[event + "dur"];
    if (track != "compute") bytes[track] += timeline[event + "args/bytes"];
    if (track == "loads") ends["load's start"] = timeline[event + "ts"];
    if (timeline.Text(event + "name") == "layer 1")
      last_layer_starts.push_back(timeline[event + "ts"]);
  }
  EXPECT_EQ(bytes["loads"], run["load/bytes"]);
  EXPECT_EQ(bytes["backups"], run["backup/bytes"]);
  ASSERT_EQ(last_layer_starts.size(), 4);
  EXPECT_LT(last_layer_starts[1], ends["load's start"]);
  EXPECT_GT(last_layer_starts[2], ends["load's start"]);
}

TEST(ReplayScheduling, RequestsThatDoNotFitYetWait) {
  const std::string trace = TraceLine(1000, 10, {1, 2}) + TraceLine(1000, 10, {3, 4});
  const std::string flags = "--device cpu --trace - --page-size 512 --device-pages ";
  EXPECT_EQ(ReplayJson(flags + "4", trace)["steps"], 10);
  EXPECT_EQ(ReplayJson(flags + "3", trace)["steps"], 20);
}

// The second request keeps its own copy of the prompt and the first one's, even after that ends.
TEST(ReplayScheduling, PagesComputedTwiceDoNotStarveARequest) {
  const std::string trace =
      TraceLine(1030, 2, {1, 2, 3}) + TraceLine(1030, 9, {1, 2, 4}) + TraceLine(1030, 2, {5, 6, 7});
  EXPECT_EQ(
      ReplayJson("--device cpu --trace - --page-size 512 --device-pages 6", trace)["requests"], 3);
}

TEST(ReplayScheduling, ChatsShrinkToFitSmallPools) {
  for (const char* pools : {"--page-size 1 --device-pages 1", "--page-size 1 --device-pages 70",
                            "--device-pages 12 --host-pages 3"}) {
    EXPECT_EQ(ReplayJson(absl::StrCat("--device cpu --model tiny --limit 100 ", pools))["requests"],
              100);
  }
}

TEST(ReplayScheduling, APromptOfWholePagesComputesItsLastPage) {
  const std::string trace =
      TraceLine(1024, 1, {1, 2}) + TraceLine(1024, 1, {1, 2}) + TraceLine(1025, 1, {1, 2, 3});
  EXPECT_EQ(ReplayJson("--device cpu " + kComebackFlags, trace)["device_hit_tokens"], 512 + 1024);
}

TEST(ReplayScheduling, APartialBlockSharesItsFullPages) {
  const std::string trace = TraceLine(552, 1, {1, 2}) + TraceLine(600, 1, {1, 2});
  EXPECT_EQ(ReplayJson("--device cpu --trace - --concurrency 1", trace)["device_hit_tokens"], 544);
}

TEST(ReplaySummary, ShowsHitsBytesAndRates) {
  const Outcome outcome = RunReplay("--limit 30");
  EXPECT_EQ(outcome.exit_status, 0);
  for (const char* words :
       {"30 requests", "on the device", "on the host", "moved", "GB/s", ": 0 mismatched"}) {
    EXPECT_THAT(outcome.out, HasSubstr(words));
  }
  EXPECT_THAT(outcome.err, ::testing::Not(HasSubstr("\r"))) << "progress is for terminals";
}

// The figures are those of a simulator that shares no code with the library.
TEST(ReplayOfRealTraffic, MatchesTheSimulatorUnderLru) {
  if (!RealTrace()) GTEST_SKIP() << kNoRealTrace;
  if (kSanitized) GTEST_SKIP() << "too slow under a sanitizer";
  const FlatJson run = ReplayJson(
      "--model tiny --page-size 512 --device-pages 500 --host-pages 10000 --eviction lru "
      "--concurrency 1 --prompts-only",
      "", {"--trace", *RealTrace()});
  EXPECT_EQ(run["requests"], 12'031);
  EXPECT_EQ(run["input_tokens"], 144'793'823);
  EXPECT_EQ(run["device_hit_tokens"], 6'228'480);
  EXPECT_EQ(run["host_hit_tokens"], 25'518'080);
  EXPECT_EQ(run["verified_pages"], (6'228'480 + 25'518'080) / 512);
  EXPECT_EQ(run["mismatched_pages"], 0);
  EXPECT_EQ(run["dropped_backups"], 0);
}

TEST(QuickStart, FindsItsFirstPromptAgain) {
  const Outcome outcome = RunProgram("kvtier-quick-start", "");
  EXPECT_EQ(outcome.exit_status, 0) << outcome.err;
  EXPECT_EQ(outcome.out, "0 cached tokens\n0 cached tokens\n112 cached tokens\n");
}

TEST(EngineLoop, FindsChatsOnTheDeviceAndOnTheHost) {
  const Outcome outcome = RunProgram("kvtier-engine-loop", "");
  EXPECT_EQ(outcome.exit_status, 0) << outcome.err;
  EXPECT_EQ(outcome.out,
            "chat 1: 100 prompt tokens, 0 from the device, 0 from the host\n"
            "chat 2: 100 prompt tokens, 0 from the device, 0 from the host\n"
            "chat 2: 120 prompt tokens, 112 from the device, 0 from the host\n"
            "chat 2: 140 prompt tokens, 128 from the device, 0 from the host\n"
            "chat 1: 120 prompt tokens, 0 from the device, 112 from the host\n");
}

}  // namespace
}  // namespace kvtier::test
