// Whose turn it is among prefetches, and what they give way to.

#include "cache/storage_fixture.h"
#include "kvtier/stores.h"
#include "storage/temp_directory.h"

namespace kvtier::test {
namespace {

constexpr absl::Duration kNow = absl::ZeroDuration();

class Prefetches : public CacheStorage {
 protected:
  // One for each topic, of 8 stored pages.
  std::vector<Prefetch> StartSeeded(const StandIn& engine, int topics) {
    for (int topic = 0; topic < topics; ++topic) Seed(Text(topic, 32));
    std::vector<Prefetch> queue;
    queue.reserve(topics);
    for (int topic = 0; topic < topics; ++topic) {
      queue.push_back(Must(engine.cache().StartPrefetch(Text(topic, 33))));
    }
    Must(engine.cache().Drain());
    return queue;
  }
};
KVTIER_TEST_ON_EACH_DEVICE(Prefetches);

TEST_P(Prefetches, WaitAtTheQuotaAndGoOnWhenThereIsRoom) {
  const StandIn engine = NewEngine({.host_pages = 64, .storage = {.max_prefetch_pages = 11}});
  std::vector<Prefetch> queue = StartSeeded(engine, 3);
  EXPECT_EQ(engine.cache().stats().storage.prefetch_pages, 11);
  EXPECT_EQ(Must(engine.cache().Lookup(Text(1, 33))).host_tokens, 12);
  EXPECT_TRUE(queue[0].done());
  EXPECT_TRUE(Fails(queue[1].Await(kAWhile), absl::StatusCode::kDeadlineExceeded));

  queue[0] = {};
  ASSERT_OK(queue[1].Await());
  ASSERT_OK(engine.cache().Drain());
  EXPECT_EQ(engine.cache().stats().storage.prefetch_pages, 11);
  EXPECT_EQ(Must(queue[2].Take(kNow)).hit(), (Hit{0, 0, 12}));
  EXPECT_EQ(Must(queue[1].Take(kNow)).hit(), (Hit{0, 0, 32}));
}

TEST_P(Prefetches, OneThatIsTakenOrExpeditedHasNoQuota) {
  const StandIn engine = NewEngine({.host_pages = 64, .storage = {.max_prefetch_pages = 8}});
  const std::vector<Prefetch> queue = StartSeeded(engine, 3);
  EXPECT_EQ(Must(queue[2].Take(kForEver)).hit(), (Hit{0, 0, 32}));
  queue[1].Expedite();
  ASSERT_OK(queue[1].Await());
  EXPECT_EQ(engine.cache().stats().storage.prefetch_pages, 8);
  EXPECT_EQ(Must(queue[1].Take(kNow)).hit(), (Hit{0, 0, 32}));
}

// An engine that admits only requests whose prefetch is done must not wait for ever.
TEST_P(Prefetches, OneThatCannotGetPastTheQuotaIsDoneInTheEnd) {
  const StandIn alone = NewEngine({.host_pages = 64, .storage = {.max_prefetch_pages = 5}});
  EXPECT_TRUE(StartSeeded(alone, 1).front().done());

  const StandIn behind = NewEngine(
      {.host_pages = 64, .storage = {.max_prefetch_pages = 8, .timeout = absl::Milliseconds(200)}});
  const std::vector<Prefetch> queue = StartSeeded(behind, 2);
  ASSERT_OK(queue[1].Await());
  EXPECT_EQ(behind.cache().stats().storage.prefetch_pages, 8);
}

TEST_P(Prefetches, GiveWayToBackupsAndSuspensionsAndFetchAgainWhenTaken) {
  StandIn engine =
      NewEngine({.device_pages = 16, .host_pages = 16, .storage = {.max_prefetch_pages = 16}});
  const std::vector<Prefetch> queue = StartSeeded(engine, 2);
  ASSERT_EQ(engine.cache().stats().storage.prefetch_pages, 16);
  Request running = engine.Start(Text(7, 30), stream());
  ASSERT_OK(engine.cache().Drain());
  EXPECT_EQ(engine.cache().stats().dropped_backups, 0);
  EXPECT_EQ(Must(engine.cache().Lookup(Text(0, 33))).host_tokens, 32) << "the younger goes first";
  ASSERT_OK(running.sequence.Suspend());
  running = {};
  ASSERT_OK(engine.cache().Drain());
  for (int topic = 0; topic < 2; ++topic) {
    Request request = engine.Begin(Must(queue[topic].Take(kForEver)), Text(topic, 33));
    EXPECT_EQ(request.sequence.cached_tokens(), 32);
    engine.Run(request, stream());
    EXPECT_TRUE(engine.ReadsWereRight());
    request = {};
    ASSERT_OK(engine.cache().Drain());
  }
}

TEST_P(Prefetches, NeverCostARunningRequestItsHostPagesOrItsNextBackups) {
  Seed(Text(9, 64));
  StandIn engine = NewEngine({.device_pages = 24, .host_pages = 32});
  Request running = engine.Start(Text(1, 80), stream());
  const Prefetch prefetch = Must(engine.cache().StartPrefetch(Text(9, 65)));
  ASSERT_OK(engine.cache().Drain());
  EXPECT_EQ(engine.cache().stats().storage.prefetch_pages, 12);
  running.Append(Text(2, 16));
  engine.Run(running, stream());
  ASSERT_OK(engine.cache().Drain());
  const CacheStats stats = engine.cache().stats();
  EXPECT_EQ(stats.dropped_backups, 0);
  EXPECT_EQ(stats.backup_latency.count(), 2);
  EXPECT_EQ(stats.storage.stored_pages, 24);
  EXPECT_EQ(stats.host.pages - stats.host.free_pages - stats.host.evictable_pages, 24);
}

TEST_P(Prefetches, OneAtTheQuotaGoesOnWhenAnotherGivesWay) {
  StandIn engine = NewEngine({.device_pages = 16,
                              .host_pages = 20,
                              .storage = {.max_prefetch_pages = 8, .timeout = absl::Hours(1)}});
  const std::vector<Prefetch> queue = StartSeeded(engine, 2);
  const Request running = engine.Start(Text(7, 52), stream());
  ASSERT_OK(queue[1].Await(absl::Minutes(1)));
  EXPECT_GT(Must(queue[1].Take(kNow)).cached_tokens(), 0);
}

TEST_P(Prefetches, ExpeditedOnesThatFoundNoRoomGoOnWhenTaken) {
  const StandIn engine = NewEngine({.host_pages = 16});
  const std::vector<Prefetch> queue = StartSeeded(engine, 5);
  for (const Prefetch& prefetch : queue) prefetch.Expedite();
  for (const Prefetch& prefetch : queue) ASSERT_OK(prefetch.Await());
  for (const Prefetch& one : queue) EXPECT_EQ(Must(one.Take(kForEver)).cached_tokens(), 32);
}

TEST_P(Prefetches, FollowAChangeOfWeightsEvenOnceExpedited) {
  NewEngine({.identity = {.model = "model", .weights_version = "2"}}).Serve(Text(1, 32), stream());
  const StandIn engine = NewEngine();
  const Prefetch prefetch = Must(engine.cache().StartPrefetch(Text(1, 33)));
  prefetch.Expedite();
  ASSERT_OK(engine.cache().SetWeightsVersion("2"));
  EXPECT_EQ(Must(prefetch.Take(kForEver)).hit(), (Hit{0, 0, 32}));
}

TEST_P(Prefetches, BringWhatMemoryHasLostSinceTheyBegan) {
  StandIn engine = NewEngine();
  engine.Serve(Text(1, 32), stream());
  const Prefetch prefetch = Must(engine.cache().StartPrefetch(Text(1, 33)));
  EXPECT_TRUE(prefetch.done());
  EmptyMemory(engine.cache());
  EXPECT_EQ(Must(prefetch.Take(kForEver)).hit(), (Hit{0, 0, 32}));
}

TEST_P(Prefetches, EqualOnesReadEachPageOnce) {
  Seed(Text(1, 64));
  const StandIn engine = NewEngine();
  std::vector<Prefetch> queue(6);
  for (Prefetch& prefetch : queue) prefetch = Must(engine.cache().StartPrefetch(Text(1, 65)));
  for (const Prefetch& one : queue) EXPECT_EQ(Must(one.Take(kForEver)).cached_tokens(), 64);
  EXPECT_EQ(engine.cache().stats().storage.fetched_pages, 16);
}

TEST_P(Prefetches, AQueueOfFourTimesTheHostLosesNoHit) {
  constexpr int kPrompts = 64;
  constexpr int kTokens = 64 * 4;
  const TempDirectory directory;
  const CacheSpec spec = {
      .device_pages = 128,
      .host_pages = 1024,
      .storage = {Must(OpenDiskStore({.directory = directory.path(), .bytes = 64 * kMiB}))}};
  StandIn engine = NewEngine(spec);
  for (int topic = 0; topic < kPrompts; ++topic) {
    engine.Serve(Text(topic, kTokens), stream());
    ASSERT_TRUE(engine.ReadsWereRight());
    ASSERT_OK(engine.cache().Drain());
  }
  EmptyMemory(engine.cache());

  std::vector<Prefetch> queue(kPrompts);
  for (int topic = 0; topic < kPrompts; ++topic) {
    queue[topic] = Must(engine.cache().StartPrefetch(Text(topic, kTokens + 1)));
  }
  ASSERT_OK(engine.cache().Drain());
  EXPECT_EQ(engine.cache().stats().storage.prefetch_pages, 512);
  for (int topic = 0; topic < kPrompts; ++topic) {
    Request request = engine.Begin(Must(queue[topic].Take(kForEver)), Text(topic, kTokens + 1));
    ASSERT_EQ(request.sequence.hit(), (Hit{0, 0, kTokens})) << topic;
    engine.Run(request, stream());
    ASSERT_TRUE(engine.ReadsWereRight());
    ASSERT_LE(engine.cache().stats().storage.prefetch_pages, 512);
  }
}

}  // namespace
}  // namespace kvtier::test
