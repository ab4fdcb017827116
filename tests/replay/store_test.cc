#include <gmock/gmock.h>

#include <future>

#include "replay/program.h"
#include "storage/file_limit.h"
#include "storage/redis_server.h"

namespace kvtier::test {
namespace {

// Two full pages of 512 tokens each, and a partial one.
const std::string kFirst = TraceLine(1100, 5, {1, 2, 3});
const std::string kSecond = TraceLine(1200, 5, {4, 5, 6});
const std::string kFlags = "--trace - --page-size 512 --device-pages 8 --host-pages 16 ";

std::string DiskUrl(const TempDirectory& directory) {
  return "file://" + directory.path() + "?size=64MiB";
}

void ExpectStorageHits(const FlatJson& run, int64_t tokens) {
  EXPECT_EQ(run["storage_hit_tokens"], tokens);
  EXPECT_EQ(run["verified_pages"], tokens / 512);
  EXPECT_EQ(run["mismatched_pages"], 0);
}

TEST(ReplayStore, ASecondRunOnADirectoryHitsFromItsFirstRequest) {
  const TempDirectory directory;
  const std::vector<std::string> store = {"--store", DiskUrl(directory)};
  const FlatJson first = ReplayJson(kFlags, kFirst + kSecond, store);
  ExpectStorageHits(first, 0);
  EXPECT_EQ(first["stored_pages"], 4);
  ExpectStorageHits(ReplayJson(kFlags + "--limit 1", kFirst + kSecond, store), 1024);
  ExpectStorageHits(ReplayJson(kFlags + "--model tiny --tp 2", kFirst, store), 0);
}

TEST(ReplayStore, AFileSizeLimitCostsNoPage) {
  const TempDirectory directory;
  const std::vector<std::string> store = {"--store", DiskUrl(directory)};
  const FileLimit limit(1 << 20);  // A quarter of this store's usual segment.
  EXPECT_EQ(ReplayJson(kFlags, kFirst + kSecond, store)["stored_pages"], 4);
  ExpectStorageHits(ReplayJson(kFlags, kFirst + kSecond, store), 2048);
}

TEST(ReplayStore, ChatsThatOutgrowTheHostComeBackFromDisk) {
  const TempDirectory directory;
  const FlatJson run = ReplayJson("--model tiny --limit 100 --device-pages 64 --host-pages 96", "",
                                  {"--store", DiskUrl(directory)});
  EXPECT_GT(run["storage_hit_tokens"], 0);
  EXPECT_EQ(run["mismatched_pages"], 0);
}

TEST(ReplayStore, TwoProcessesReuseEachOthersPagesThroughACluster) {
  if (const std::string why = WhyNoValkey(); !why.empty()) GTEST_SKIP() << why;
  RedisCluster cluster;
  const auto run_both = [&](const std::string& one, const std::string& other, int64_t hit_tokens) {
    auto beside = std::async(std::launch::async, [&] {
      return ReplayJson(kFlags, one, {"--store", cluster.node(0).url()});
    });
    ExpectStorageHits(ReplayJson(kFlags, other, {"--store", cluster.node(1).url()}), hit_tokens);
    ExpectStorageHits(beside.get(), hit_tokens);
  };
  run_both(kFirst, kSecond, 0);
  run_both(kSecond, kFirst, 1024);

  // A disk in front of the cluster keeps what passes through it.
  const TempDirectory directory;
  ExpectStorageHits(
      ReplayJson(kFlags, kFirst, {"--store", DiskUrl(directory), "--store", cluster.url()}), 1024);
  ExpectStorageHits(ReplayJson(kFlags, kFirst, {"--store", DiskUrl(directory)}), 1024);
}

TEST(ReplayStore, AServerThatIsDownCostsOnlyMisses) {
  if (const std::string why = WhyNoValkey(); !why.empty()) GTEST_SKIP() << why;
  RedisServer server;
  server.Freeze();
  const Outcome outcome =
      RunReplay(kFlags + "--json", kFirst, {"--store", server.url() + "?timeout=50ms"});
  const FlatJson run(outcome.out);
  ExpectStorageHits(run, 0);
  EXPECT_EQ(run["failed_stores"], 2);
  EXPECT_EQ(outcome.exit_status, 3);
}

TEST(ReplayStore, AFullServerGivesTheResultsThenTheCauseAndStatus3) {
  if (const std::string why = WhyNoValkey(); !why.empty()) GTEST_SKIP() << why;
  const RedisServer server({"--maxmemory", "1", "--maxmemory-policy", "noeviction"});
  const Outcome full = RunReplay(kFlags, kFirst + kSecond, {"--store", server.url()});
  EXPECT_EQ(full.exit_status, 3);
  EXPECT_THAT(full.out, ::testing::HasSubstr("Stored 0 pages"));
  EXPECT_THAT(full.err, ::testing::ContainsRegex(server.address() + " failed .*maxmemory"));

  server.Cli({"CONFIG", "SET", "maxmemory", "0"});
  const Outcome healthy = RunReplay(kFlags, kFirst + kSecond, {"--store", server.url()});
  EXPECT_EQ(healthy.exit_status, 0);
  EXPECT_EQ(healthy.err, "");
}

TEST(ReplayStore, AUrlInTheWrongPlaceIsQuotedWithoutItsPassword) {
  for (const std::string flag : {"", "--stor ", "--trace ", "--model ", "--limit "}) {
    const Outcome outcome = RunReplay(flag + "redis://:s3@cret@127.0.0.1:1");
    EXPECT_TRUE(Refused(outcome, {"redis://***@127.0.0.1:1"})) << flag;
    EXPECT_THAT(outcome.err, ::testing::Not(::testing::HasSubstr("cret"))) << flag;
  }
}

TEST(ReplayStore, ABadUrlIsRefused) {
  EXPECT_TRUE(Refused(RunReplay(kFlags + "--store disk", kFirst), {"--store"}));
  EXPECT_TRUE(Refused(RunReplay("--sweep 10 --store disk"), {"--store"}));
}

}  // namespace
}  // namespace kvtier::test
