// Caches on a real server whose replies come late, or never.

#include <deque>
#include <mutex>
#include <optional>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "cache/stand_in.h"
#include "kvtier/log.h"
#include "kvtier/stores.h"
#include "storage/redis_server.h"
#include "storage/tcp_proxy.h"

namespace kvtier::test {
namespace {

constexpr int kPageSize = 16;
// No call ends by its deadline, so a test that waits for a silent server fails.
constexpr absl::Duration kNoTimeout = absl::Hours(1);

class DistantStore : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const std::string why = WhyNoValkey(); !why.empty()) GTEST_SKIP() << why;
    proxy_.emplace(server_.emplace().port());
    SetLogSink([this](LogLevel, std::string_view line) {
      const std::lock_guard lock(log_mutex_);
      log_.emplace_back(line);
    });
  }
  // The caches wait for their calls when they are dropped.
  void TearDown() override {
    if (proxy_) proxy_->SetDelay(absl::ZeroDuration());
    engines_.clear();
    SetLogSink(nullptr);
  }

  std::shared_ptr<PageStore> Server() const {
    return Must(OpenStore(proxy_->url() + "?timeout=1h"));
  }
  std::shared_ptr<PageStore> Disk() const {
    return Must(OpenDiskStore({.directory = directory_.path(), .bytes = 64 * kMiB}));
  }
  StandIn& NewEngine(std::shared_ptr<PageStore> store,
                     CacheSpec spec = {.device_pages = 512, .host_pages = 1024}) {
    spec.page_size = kPageSize;
    spec.storage = {.store = std::move(store), .timeout = kNoTimeout};
    return engines_.emplace_back(MakeCache(device_, spec));
  }
  std::vector<std::string> LogLinesWith(const std::string& text) {
    const std::lock_guard lock(log_mutex_);
    std::vector<std::string> lines = log_;
    std::erase_if(lines, [&](const std::string& line) { return !absl::StrContains(line, text); });
    return lines;
  }

  const Device device_ = FreshCpuDevice();
  const TempDirectory directory_;
  std::optional<RedisServer> server_;
  std::optional<TcpProxy> proxy_;
  std::deque<StandIn> engines_;

 private:
  std::mutex log_mutex_;
  std::vector<std::string> log_;
};

TEST_F(DistantStore, KeepsUpWithTheSmallBackupsOfDecodeSteps) {
  constexpr int kRows = 32;
  constexpr int kRowTokens = 128;
  proxy_->SetDelay(absl::Milliseconds(8));
  const KvCache& cache = NewEngine(Server()).cache();
  std::vector<Sequence> rows(kRows);
  int topics = 0;
  for (int step = 0; step < 4000; ++step) {
    std::vector<StepItem> batch;
    // The rows start one after the other, so that nearly every step has a backup.
    for (int i = 0; i < std::min(kRows, step / 3 + 1); ++i) {
      if (rows[i].known_tokens() == rows[i].computed_tokens()) {
        rows[i] = Must(cache.Begin(Must(cache.Match(Text(topics++, kRowTokens)))));
      }
      batch.emplace_back(rows[i], 1);
    }
    ASSERT_OK(Must(cache.Prepare(batch, Stream())).Commit(Stream()));
    absl::SleepFor(absl::Milliseconds(2));
  }
  ASSERT_OK(cache.Drain());

  proxy_->SetDelay(absl::ZeroDuration());
  const StandIn& restarted = NewEngine(Server());
  constexpr int kParts = 8;
  const int part = (topics - kRows * 2) / kParts;
  for (int first = 0; first < kParts * part; first += part) {
    int64_t found = 0;
    for (int topic = first; topic < first + part; ++topic) {
      found += restarted.Fetch(Text(topic, kRowTokens + 1)).sequence.cached_tokens();
    }
    EXPECT_GE(found, 0.95 * part * kRowTokens) << "from request " << first;
  }
}

TEST_F(DistantStore, ARequestWhosePagesAreInMemoryWaitsForNoStore) {
  StandIn& engine = NewEngine(Server());
  const Tokens prompt = Text(0, 64 * kPageSize + 1);
  engine.Serve(prompt, Stream());
  ASSERT_OK(engine.cache().Drain());
  proxy_->SetDelay(kForEver);
  std::vector<Prefetch> queue;
  for (int topic = 1; topic <= 40; ++topic) {
    queue.push_back(Must(engine.cache().StartPrefetch(Text(topic, 64 * kPageSize + 1))));
  }
  const Prefetch cached = Must(engine.cache().StartPrefetch(prompt));
  EXPECT_TRUE(cached.done());
  EXPECT_EQ(Must(cached.Take(kForEver)).hit(), (Hit{1024, 0, 0}));

  // Nor does one whose pages have been computed since it was queued.
  engine.Serve(Text(40, 64 * kPageSize + 1), Stream());
  EXPECT_EQ(Must(queue.back().Take(kForEver)).hit(), (Hit{1024, 0, 0}));
  EXPECT_FALSE(queue.front().done());
}

TEST_F(DistantStore, EqualPagesOfEightRanksCrossTheNetworkOnce) {
  constexpr int kPromptPages = 32;
  // Pages of 40 KiB, beside which the look-ups are small.
  const CacheSpec spec = {.device_pages = 40, .host_pages = 288, .row_words = 64};
  std::vector<KvCache> ranks;
  ranks.reserve(8);
  for (int rank = 0; rank < 8; ++rank) ranks.push_back(NewEngine(Server(), spec).cache());
  const int64_t page_bytes = ranks[0].device_pool().geometry().page_bytes();
  int topic = 0;
  int64_t pages = 0;
  for (const int delay : {0, 1, 8}) {
    proxy_->SetDelay(absl::Milliseconds(delay));
    for (int prompt = 0; prompt < 8; ++prompt, pages += kPromptPages) {
      const Tokens tokens = Text(topic++, int64_t{kPromptPages} * kPageSize);
      for (const KvCache& rank : ranks) {
        const Sequence sequence = Must(rank.Begin(Must(rank.Match(tokens))));
        ASSERT_OK(Must(rank.Prepare({{sequence, std::ssize(tokens)}}, Stream())).Commit(Stream()));
      }
    }
    int64_t stored = 0;
    for (const KvCache& rank : ranks) {
      ASSERT_OK(rank.Drain());
      stored += rank.stats().storage.stored_pages;
    }
    EXPECT_EQ(std::stoi(server_->Cli({"DBSIZE"})), pages) << delay << " ms";
    EXPECT_EQ(stored, pages) << delay << " ms";
    EXPECT_LT(proxy_->request_bytes(), 1.5 * pages * page_bytes) << delay << " ms";
  }
}

TEST_F(DistantStore, ASilentLevelHoldsUpNeitherTheWritesNorTheReadsOfAnother) {
  const std::shared_ptr<PageStore> disk = Disk();
  const std::shared_ptr<PageStore> server = Server();
  proxy_->SetDelay(kForEver);
  int topic = 0;
  for (const int disk_level : {0, 1}) {
    const auto stack = [&] {
      return Must(disk_level == 0 ? StackStores({disk, server}) : StackStores({server, disk}));
    };
    StandIn& writer = NewEngine(stack());
    const int first = topic;
    // Twice what the host holds.
    for (; topic < first + 32; ++topic) {
      writer.Serve(Text(topic, 64 * kPageSize), Stream());
      ASSERT_TRUE(writer.ReadsWereRight());
      WaitUntil("the disk has the prompt", [&] {
        return writer.cache().stats().storage.stored_pages == (topic - first + 1) * 64;
      });
    }
    EXPECT_EQ(writer.cache().stats().dropped_backups, 0);
    EXPECT_GT(writer.cache().stats().storage.levels[1 - disk_level].queued_pages, 0);

    StandIn& reader = NewEngine(stack());
    Request request = reader.Fetch(Text(first, 64 * kPageSize + 1));
    EXPECT_EQ(request.sequence.hit(), (Hit{0, 0, 1024}));
    reader.Run(request, Stream());
    EXPECT_TRUE(reader.ReadsWereRight());
  }
}

TEST_F(DistantStore, TheFirstFlushAfterAnOutageStoresEveryPage) {
  const std::shared_ptr<PageStore> store = Must(OpenStore(server_->url()));
  StandIn& engine = NewEngine(
      store, {.device_pages = 512, .host_pages = 512, .backup = BackupPolicy::kWriteBack});
  for (int topic = 0; topic < 8; ++topic) engine.Serve(Text(topic, 32 * kPageSize), Stream());
  server_->Kill();
  EXPECT_TRUE(Fails(engine.cache().Flush(), absl::StatusCode::kUnavailable, {"lacks 256 pages"}));
  server_->Restart();
  absl::SleepFor(absl::Milliseconds(2100));  // The store's longest back-off.
  ASSERT_OK(engine.cache().Flush());
  EXPECT_EQ(server_->Cli({"DBSIZE"}), "256");
}

TEST_F(DistantStore, ADiskThatIsSmallerThanACallIsNotFailing) {
  StandIn& engine = NewEngine(Must(OpenDiskStore({.directory = directory_.path(), .bytes = kMiB})),
                              {.device_pages = 64, .host_pages = 512, .row_words = 64});
  const Tokens tokens = Text(0, int64_t{64} * kPageSize);
  const Sequence sequence = Must(engine.cache().Begin(Must(engine.cache().Match(tokens))));
  ASSERT_OK(
      Must(engine.cache().Prepare({{sequence, std::ssize(tokens)}}, Stream())).Commit(Stream()));
  ASSERT_OK(engine.cache().Drain());
  const StoreLevelStats disk = engine.cache().stats().storage.levels.front();
  EXPECT_GT(disk.unstored_pages, 0);
  EXPECT_FALSE(disk.failing);
  EXPECT_EQ(disk.errors, 0);
  EXPECT_TRUE(LogLinesWith("failing").empty());
}

TEST_F(DistantStore, AFailingLevelIsLoggedOnceAndShowsUntilItRecovers) {
  StandIn& engine = NewEngine(Must(StackStores({Disk(), Server()})));
  server_->Cli({"CONFIG", "SET", "maxmemory", "1"});
  for (int topic = 0; topic < 20; ++topic) {
    engine.Serve(Text(topic, 2 * kPageSize), Stream());
    ASSERT_OK(engine.cache().Drain());
  }
  std::vector<StoreLevelStats> levels = engine.cache().stats().storage.levels;
  ASSERT_EQ(levels.size(), 2);
  EXPECT_FALSE(levels[0].failing);
  EXPECT_TRUE(levels[1].failing);
  EXPECT_GE(levels[1].errors, 20);
  const std::vector<std::string> lines = LogLinesWith("maxmemory");
  ASSERT_EQ(lines.size(), 1);
  EXPECT_TRUE(absl::StrContains(lines[0], proxy_->address())) << lines[0];

  server_->Cli({"CONFIG", "SET", "maxmemory", "0"});
  engine.Serve(Text(20, 2 * kPageSize), Stream());
  ASSERT_OK(engine.cache().Drain());
  levels = engine.cache().stats().storage.levels;
  EXPECT_FALSE(levels[1].failing);
  EXPECT_TRUE(absl::StrContains(levels[1].last_error, "maxmemory"));
}

}  // namespace
}  // namespace kvtier::test
