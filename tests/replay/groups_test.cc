#include <gmock/gmock.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "replay/program.h"
#include "storage/temp_directory.h"
#include "support/real_trace.h"

namespace kvtier::test {
namespace {

// A layer has 32 bytes a token.
std::string MixedConfig(const std::string& types, int window = 64) {
  return absl::StrCat(R"({"num_key_value_heads": 1, "head_dim": 8, "sliding_window": )", window,
                      R"(, "attention_chunk_size": 48, "layer_types": [)", types, "]",
                      types.find("linear") == std::string::npos
                          ? "}"
                          : R"(, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
                               "linear_key_head_dim": 8, "linear_value_head_dim": 7,
                               "linear_conv_kernel_dim": 4})");
}

constexpr char kAllKinds[] =
    R"("sliding_attention", "linear_attention", "full_attention", "chunked_attention")";

TEST(ReplayOfGroups, ReportsWhatASequenceNeeds) {
  for (const char* mode : {"--device cpu", "--sweep 100"}) {
    const FlatJson run =
        ReplayJson(absl::StrCat("--model - --limit 1 ", mode), MixedConfig(kAllKinds));
    EXPECT_EQ(run["full_bytes_per_token"], 32);
    EXPECT_EQ(run["window_tokens"], 64);
    EXPECT_EQ(run["window_bytes_per_token"], 64);
    EXPECT_EQ(run["state_bytes"], (30 * 3 + 14 * 8) * 2);
    EXPECT_EQ(run["page_bytes"], 16 * 96);
  }
  const FlatJson plain = ReplayJson("--model tiny --kv-dtype fp8 --limit 1 --sweep 10");
  EXPECT_EQ(plain["full_bytes_per_token"], 32);
  EXPECT_EQ(plain["window_tokens"] + plain["window_bytes_per_token"] + plain["state_bytes"], 0);
}

TEST(ReplayOfGroups, ChecksTheHitsOfEveryKindFromBothTiers) {
  for (const char* types : {kAllKinds, R"("sliding_attention")", R"("linear_attention")"}) {
    const FlatJson run = ReplayJson("--model - --limit 120 --device-pages 100 --host-pages 4000",
                                    MixedConfig(types));
    EXPECT_GT(run["host_hit_tokens"], 0) << types;
    EXPECT_EQ(run["mismatched_pages"], 0) << types;
    for (int i = 0; run.Has(absl::StrCat("groups/", i, "/kind")); ++i) {
      EXPECT_GT(run[absl::StrCat("groups/", i, "/verified_pages")], 0) << types;
    }
  }
}

TEST(ReplayOfGroups, HitsEndWhereAWindowOrAStateWasKept) {
  const TempDirectory folder;
  // The second parts from the first in its middle, and the third at the same place. The last goes
  // on from the first's end.
  WriteFile(folder / "trace", TraceLine(1025, 1, {1, 2, 3}) + TraceLine(1025, 1, {1, 4, 5}) +
                                  TraceLine(1025, 1, {1, 6, 7}) + TraceLine(1100, 1, {1, 2, 8}));
  const std::string flags = "--model - --concurrency 1 --trace " + folder / "trace";
  for (const char* types : {kAllKinds, R"("full_attention", "linear_attention")"}) {
    const FlatJson run = ReplayJson(flags + " --device cpu", MixedConfig(types));
    EXPECT_EQ(run["device_hit_tokens"] + run["host_hit_tokens"], 512 + 1024);
    const FlatJson sweep = ReplayJson(flags + " --sweep 10000", MixedConfig(types));
    EXPECT_EQ(sweep["sweep/0/hit_tokens"], 512 + 1024);
  }
}

TEST(ReplayOfGroups, APoolTooSmallForAStateIsNamed) {
  const std::string config = MixedConfig(R"("linear_attention", "full_attention")");
  const FlatJson sweep = ReplayJson("--model - --page-size 1 --limit 20 --sweep 10,100000", config);
  EXPECT_EQ(sweep["sweep/0/hit_tokens"], 0);
  EXPECT_GT(sweep["sweep/1/hit_tokens"], 0);
  EXPECT_THAT(sweep.Text("warnings/0"), ::testing::HasSubstr("one state"));
  EXPECT_TRUE(Refused(RunReplay("--model - --page-size 1 --device cpu --host-pages 10", config),
                      {"--host-size", "at least"}));
}

TEST(ReplayOfGroups, SeesACorruptedWindowOrState) {
  const TempDirectory folder;
  // Two requests empty the device, and the last loads what the first left.
  WriteFile(folder / "trace", TraceLine(17, 1, {1}) + TraceLine(32, 1, {2}) +
                                  TraceLine(32, 1, {3}) + TraceLine(17, 1, {1}));
  for (const char* type : {R"("sliding_attention")", R"("linear_attention")"}) {
    const std::string config = MixedConfig(type);
    const std::string flags =
        absl::StrCat("--model - --concurrency 1 --host-pages 8 --device-pages ",
                     type[1] == 's' ? 2 : 3, " --trace ", folder / "trace");
    const int page_bytes = ReplayJson(flags, config)["page_bytes"];
    int seen = 0;
    for (int page = 0; page < 8; ++page) {
      seen += RunReplay(absl::StrCat(flags, " --corrupt 3:", (page + 1) * page_bytes - 1), config)
                  .exit_status;
    }
    EXPECT_EQ(seen, 1) << type;
  }
}

TEST(ReplayOfGroups, WindowsTripleTheHitsOfAgentsInTheSameMemory) {
  if (!RealTrace()) GTEST_SKIP() << kNoRealTrace;
  const auto trace = std::filesystem::path(*RealTrace()).replace_filename("agent_trace.jsonl");
  if (!std::filesystem::exists(trace)) GTEST_SKIP() << "no agent_trace.jsonl beside KVTIER_TRACE";
  if (kSanitized) GTEST_SKIP() << "too slow under a sanitizer";
  // One layer five times as wide stands for the five, and is quicker to play.
  const auto run = [&](const char* type, const std::string& flags) {
    return ReplayJson(
        "--model - --page-size 512 --prompts-only --eviction learned " + flags,
        absl::StrCat(R"({"per_layer_config": {"0": {"num_key_value_heads": 5}}, )",
                     MixedConfig(absl::StrCat(type, R"(, "full_attention")"), 1024).substr(1)),
        {"--trace", trace});
  };
  const FlatJson whole = run(R"("full_attention")", "--sweep 1000");
  const FlatJson windowed = run(R"("sliding_attention")", "--sweep 1000");
  EXPECT_EQ(windowed["window_bytes_per_token"], 5 * windowed["full_bytes_per_token"]);
  EXPECT_NEAR(whole["sweep/0/hit_ratio"], 0.25, 0.02);
  EXPECT_EQ(windowed["sweep/0/host_bytes"], whole["sweep/0/host_bytes"]);
  EXPECT_GE(windowed["sweep/0/hit_ratio"], 0.7);

  const FlatJson replay =
      run(R"("sliding_attention")", "--concurrency 1 --device-pages 150 --host-pages 1000");
  EXPECT_LE(replay["groups/0/host_pages"] * replay["groups/0/page_bytes"] +
                replay["groups/1/host_pages"] * replay["groups/1/page_bytes"],
            whole["sweep/0/host_bytes"]);
  EXPECT_GE(replay["hit_ratio"], 0.7);
}

}  // namespace
}  // namespace kvtier::test
