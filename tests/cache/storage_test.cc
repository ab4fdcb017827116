#include <atomic>

#include "absl/time/clock.h"
#include "cache/storage_fixture.h"
#include "kvtier/stores.h"
#include "storage/redis_server.h"
#include "support/hold.h"

namespace kvtier::test {
namespace {

using Code = absl::StatusCode;

KVTIER_TEST_ON_EACH_DEVICE(CacheStorage);

TEST_P(CacheStorage, AHitSpansAllThreeTiersAndNoPageIsStoredTwice) {
  Seed(Text(1, 40));
  StandIn engine = NewEngine();
  EXPECT_EQ(FetchAndRun(engine, Text(1, 21)), (Hit{0, 0, 20}));
  ASSERT_OK(engine.cache().Clear(Tier::kDevice));
  EXPECT_EQ(FetchAndRun(engine, Text(1, 9)), (Hit{0, 8, 0}));
  EXPECT_EQ(FetchAndRun(engine, Text(1, 40)), (Hit{8, 12, 16}));
  ASSERT_OK(engine.cache().Drain());
  const StorageStats stats = engine.cache().stats().storage;
  EXPECT_EQ(stats.hit_tokens, 36);
  EXPECT_EQ(stats.fetched_pages, 9);
  EXPECT_EQ(stats.fetch_latency.count(), 2);
  EXPECT_EQ(stats.stored_pages, 0);
}

// As a store that reads by RDMA needs, which registers that memory beforehand.
TEST_P(CacheStorage, AStoreSeesOnlyTheHostPoolsMemory) {
  StandIn engine = NewEngine();
  engine.Serve(Text(1, 64), stream());
  EmptyMemory(engine.cache());
  ASSERT_EQ(FetchAndRun(engine, Text(1, 61)), (Hit{0, 0, 60}));
  const HostPool& host = engine.cache().host_pool();
  const std::byte* const begin = host.planes().front().At(0);
  for (const absl::Span<const std::byte> page : store_->buffers()) {
    EXPECT_TRUE(page.begin() >= begin && page.end() <= begin + host.bytes());
  }
  EXPECT_EQ(store_->buffers().size(), 16 + 15);
}

TEST_P(CacheStorage, BackupsReachStorageWithNoFurtherCall) {
  StandIn engine = NewEngine();
  const Request running = engine.Start(Text(1, 32), stream());
  WaitUntil("8 pages are stored", [&] { return store_->size() == 8; });
}

TEST_P(CacheStorage, APageIsNeitherStoredNorHeldBeforeItsBackupHasEnded) {
  StandIn engine = NewEngine();
  {
    const Hold hold(device(), stream());
    engine.Serve(Text(1, 8), stream());
    EXPECT_TRUE(Fails(engine.cache().Drain(kAWhile), Code::kDeadlineExceeded));
    EXPECT_EQ(store_->size(), 0);
    EXPECT_EQ(engine.cache().stats().host.evictable_pages, 2);
  }
  EmptyMemory(engine.cache());
  EXPECT_EQ(FetchAndRun(engine, Text(1, 9)), (Hit{0, 0, 8}));
}

TEST_P(CacheStorage, AQueuedPageThatIsBackedUpAgainIsStoredOnlyOnceThatHasEnded) {
  store_->before_put = std::ref(turnstile_);
  StandIn engine = NewEngine();
  const Request blocker = engine.Start(Text(2, 4), stream());
  turnstile_.AwaitBlockedCaller();
  engine.Serve(Text(1, 4), stream());
  ASSERT_OK(device().Synchronize());
  ASSERT_OK(engine.cache().Clear(Tier::kDevice));
  ASSERT_OK(engine.cache().Clear(Tier::kHost));
  const Hold hold(device(), stream());
  engine.Serve(Text(1, 4), stream());
  turnstile_.Open();
  absl::SleepFor(kAWhile);
  EXPECT_LE(store_->size(), 1);
}

TEST_P(CacheStorage, AFetchWaitsForTheLoadThatStillReadsItsHostPages) {
  Seed(Text(2, 16));
  StandIn engine = NewEngine({.host_pages = 4, .storage = {.max_prefetch_pages = 4}});
  engine.Serve(Text(1, 16), stream());
  ASSERT_OK(engine.cache().Drain());
  ASSERT_OK(engine.cache().Clear(Tier::kDevice));
  Hold hold(device(), LoadGate(engine.cache()));
  const Request loading = engine.Start(Text(1, 17), stream());
  const Prefetch prefetch = Must(engine.cache().StartPrefetch(Text(2, 17)));
  prefetch.Expedite();
  absl::SleepFor(kAWhile);
  EXPECT_FALSE(prefetch.done());
  hold.Release();
  EXPECT_EQ(Must(prefetch.Take(kForEver)).hit(), (Hit{0, 0, 16}));
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(CacheStorage, AnEngineTakesWhatHasArrivedOrWaitsUntilADeadlineOrForAll) {
  Seed(Text(1, 48));
  store_->before_get = std::ref(turnstile_);
  // A host pool of 64 pages is filled in batches of 8.
  for (const absl::Duration timeout : {absl::ZeroDuration(), kAWhile, kForEver}) {
    StandIn engine = NewEngine();
    turnstile_.Allow(8);
    const Prefetch prefetch = Must(engine.cache().StartPrefetch(Text(1, 49)));
    turnstile_.AwaitBlockedCaller();
    EXPECT_FALSE(prefetch.done());
    if (timeout == kForEver) turnstile_.Open();
    Request request = engine.Begin(Must(prefetch.Take(timeout)), Text(1, 49));
    EXPECT_EQ(request.sequence.hit(), (Hit{0, 0, timeout == kForEver ? 48 : 32}));
    EXPECT_TRUE(Fails(prefetch.Take(timeout), Code::kFailedPrecondition, {"taken"}));
    // The late pages and the computed ones are then kept once.
    engine.Run(request, stream());
    turnstile_.Open();
    request = {};
    ASSERT_OK(engine.cache().Drain());
    EXPECT_EQ(engine.cache().stats().host.free_pages, 64 - 12);
    ASSERT_OK(engine.cache().Clear(Tier::kDevice));
    EXPECT_EQ(FetchAndRun(engine, Text(1, 49)), (Hit{0, 48, 0}));
  }
}

TEST_P(CacheStorage, APageThatVanishesAfterTheLookUpEndsTheHitAndIsStoredAgain) {
  Seed(Text(1, 40));
  StandIn engine = NewEngine({.device_pages = 16, .host_pages = 128});
  const std::string lost = StoreKey(engine.cache(), Text(1, 40), 6);
  // The store goes on listing it, as one with a damaged page may.
  std::atomic<bool> damaged = true;
  store_->before_get = [&](std::string_view key) {
    return key == lost && damaged ? absl::NotFoundError("damaged") : absl::OkStatus();
  };
  store_->before_put = [&](std::string_view key) {
    if (key == lost) damaged = false;
    return absl::OkStatus();
  };
  EXPECT_EQ(engine.Fetch(Text(1, 41)).sequence.hit(), (Hit{0, 0, 24}));
  EXPECT_EQ(engine.cache().stats().host.free_pages, 128 - 6);
  EXPECT_EQ(engine.cache().stats().storage.failed_fetches, 1);
  EXPECT_EQ(engine.Serve(Text(1, 41), stream()), (Hit{0, 24, 0}));
  EmptyMemory(engine.cache());
  EXPECT_EQ(FetchAndRun(engine, Text(1, 41)), (Hit{0, 0, 40}));
  ASSERT_OK(engine.cache().Drain());
}

TEST_P(CacheStorage, AbortedPrefetchesLeakNothing) {
  for (int topic = 0; topic < 3; ++topic) Seed(Text(topic, 32));
  store_->before_get = std::ref(turnstile_);
  StandIn engine = NewEngine({.device_pages = 16,
                              .host_pages = 64,
                              .storage = {.max_prefetch_pages = 32, .fetch_threads = 1}});
  const KvCache& cache = engine.cache();
  for (int round = 0; round < 334; ++round) {
    turnstile_.Open();
    Prefetch done = Must(cache.StartPrefetch(Text(0, 33)));
    ASSERT_OK(cache.Drain());
    turnstile_.Allow(round % 8);
    Prefetch reading = Must(cache.StartPrefetch(Text(1, 33)));
    Prefetch queued = Must(cache.StartPrefetch(Text(2, 33)));
    turnstile_.AwaitBlockedCaller();
    ASSERT_EQ(cache.stats().storage.prefetch_pages, 16);
    done = {}, queued = {}, reading = {};
    turnstile_.Open();
    ASSERT_OK(cache.Drain());
    ASSERT_EQ(cache.stats().storage.prefetch_pages, 0);
    ASSERT_TRUE(AllPagesComeBack(cache));
  }
  EXPECT_EQ(FetchAndRun(engine, Text(2, 33)), (Hit{0, 0, 32}));
}

TEST_P(CacheStorage, ASmallHostPassesEverythingToDiskAndThenMakesRoomForAPrefetch) {
  const TempDirectory directory;
  const auto disk = Must(OpenDiskStore({.directory = directory.path(), .bytes = 8 * kMiB}));
  NewEngine({.storage = {.store = disk}}).Serve(Text(9, 32), stream());
  StandIn engine = NewEngine({.device_pages = 64, .host_pages = 16, .storage = {.store = disk}});
  std::vector<Request> running;
  for (int topic = 0; topic < 8; ++topic) {
    running.push_back(engine.Start(Text(topic, 32), stream()));
    ASSERT_OK(engine.cache().Drain());
  }
  EXPECT_EQ(engine.cache().stats().storage.stored_pages, 64);
  EXPECT_EQ(engine.Fetch(Text(9, 33)).sequence.hit(), (Hit{0, 0, 32}));
  running.clear();
  EmptyMemory(engine.cache());
  for (int topic = 0; topic < 8; ++topic) {
    EXPECT_EQ(FetchAndRun(engine, Text(topic, 33)), (Hit{0, 0, 32}));
    ASSERT_OK(engine.cache().Drain());
  }
}

TEST_P(CacheStorage, FailedWritesAreCountedPinNothingAndAreMadeUpForWhenTheRequestEnds) {
  StandIn engine = NewEngine({.device_pages = 24, .host_pages = 64});
  const std::string full = StoreKey(engine.cache(), Text(1, 80), 3);
  const std::string throws = StoreKey(engine.cache(), Text(1, 80), 5);
  store_->before_put = [&](std::string_view key) {
    if (key == throws) throw std::runtime_error("broken");
    return key == full ? absl::ResourceExhaustedError("disk full") : absl::OkStatus();
  };
  Request request = engine.Start(Text(1, 80), stream());
  ASSERT_OK(engine.cache().Drain());
  const StorageStats stats = engine.cache().stats().storage;
  EXPECT_EQ(stats.stored_pages, 18);
  EXPECT_EQ(stats.failed_stores, 2);
  EXPECT_EQ(stats.queued_pages, 0);
  store_->before_put = nullptr;
  request = {};
  EmptyMemory(engine.cache());
  EXPECT_EQ(FetchAndRun(engine, Text(1, 81)), (Hit{0, 0, 80}));
}

TEST_P(CacheStorage, AStalledStoreDropsStoresButNoBackupAndDelaysNoRequest) {
  store_->before_put = std::ref(turnstile_);
  StandIn engine = NewEngine({.host_pages = 16, .storage = {.max_queued_pages = 10}});
  for (int topic = 0; topic < 10; ++topic) {
    engine.Serve(Text(topic, 16), stream());
    turnstile_.AwaitBlockedCaller();
  }
  EXPECT_TRUE(engine.ReadsWereRight());
  const CacheStats stats = engine.cache().stats();
  EXPECT_EQ(stats.storage.queued_pages, 10);
  EXPECT_EQ(stats.storage.dropped_stores, 30);
  EXPECT_EQ(stats.dropped_backups, 0);
  turnstile_.Open();
  EmptyMemory(engine.cache());
  EXPECT_EQ(FetchAndRun(engine, Text(0, 17)), (Hit{0, 0, 16}));
}

TEST_P(CacheStorage, AStalledStoreHoldsNoMoreOfTheHostThanTheDeviceHad) {
  store_->before_put = std::ref(turnstile_);
  StandIn engine = NewEngine({.device_pages = 8, .host_pages = 16});
  for (int topic = 0; topic < 4; ++topic) {
    engine.Serve(Text(topic, 32), stream());
    turnstile_.AwaitBlockedCaller();
  }
  const CacheStats stats = engine.cache().stats();
  EXPECT_EQ(stats.host.evictable_pages, 8);
  EXPECT_EQ(stats.dropped_backups, 0);
  turnstile_.Open();
}

TEST_P(CacheStorage, WritesInFlightStayUnderTheirWeightsVersion) {
  store_->before_put = std::ref(turnstile_);
  {
    StandIn engine = NewEngine({.device_pages = 24,
                                .host_pages = 128,
                                .identity = {.model = "model", .weights_version = "1"}});
    turnstile_.Allow(8);
    engine.Serve(Text(1, 40), stream());
    turnstile_.AwaitBlockedCaller();
    const Prefetch queued = Must(engine.cache().StartPrefetch(Text(1, 41)));
    ASSERT_OK(engine.cache().SetWeightsVersion("2"));
    turnstile_.Open();
    ASSERT_OK(engine.cache().Drain());
    EXPECT_EQ(Must(queued.Take(kForEver)).hit(), Hit());
    EXPECT_EQ(engine.Fetch(Text(1, 41)).sequence.hit(), Hit());
  }
  for (const auto& [version, tokens] : {std::pair("2", 0), std::pair("1", 40)}) {
    const StandIn restarted =
        NewEngine({.identity = {.model = "model", .weights_version = version}});
    EXPECT_EQ(restarted.Fetch(Text(1, 41)).sequence.cached_tokens(), tokens);
  }
}

TEST_P(CacheStorage, RanksThatFindDifferentAmountsCommitTheLeastAndReleaseTheSurplus) {
  std::vector<StandIn> ranks;
  std::vector<Prefix> found;
  int64_t agreed = INT64_MAX;
  for (int rank = 0; rank < 4; ++rank) {
    const CacheSpec spec = {.device_pages = 16,
                            .identity = {.model = "model", .rank = rank, .ranks = 4}};
    NewEngine(spec).Serve(Text(1, rank == 2 ? 24 : 40), stream());
    const KvCache& cache = ranks.emplace_back(NewEngine(spec)).cache();
    found.push_back(Must(Must(cache.StartPrefetch(Text(1, 41))).Take(kForEver)));
    EXPECT_EQ(found.back().cached_tokens(), rank == 2 ? 24 : 40);
    agreed = std::min(agreed, found.back().cached_tokens());
  }
  for (int rank = 0; rank < 4; ++rank) {
    ASSERT_OK(found[rank].Truncate(agreed));
    EXPECT_EQ(ranks[rank].cache().stats().host.evictable_pages, rank == 2 ? 0 : 4);
    Request request = ranks[rank].Begin(std::move(found[rank]), Text(1, 41));
    EXPECT_EQ(request.sequence.hit(), (Hit{0, 0, 24}));
    ranks[rank].Run(request, stream());
    EXPECT_TRUE(ranks[rank].ReadsWereRight());
  }
}

TEST_P(CacheStorage, NamesBadOptionsAndNeedsNoStoreToPrefetch) {
  StandIn plain(MakeCache(device()));
  plain.Serve(Text(1, 8), stream());
  EXPECT_TRUE(Must(plain.cache().StartPrefetch(Text(1, 9))).done());
  EXPECT_EQ(FetchAndRun(plain, Text(1, 9)), (Hit{8, 0, 0}));

  const DevicePool& pool = plain.cache().device_pool();
  const auto create = [&](HostLayout layout, const StorageOptions& storage) {
    const HostPool host = Must(HostPool::Create(pool, {.pages = 4, .layout = layout}));
    return KvCache::Create(
        pool, host,
        {.identity = {"model"}, .transfer = {.staging_bytes = kMiB}, .storage = storage});
  };
  EXPECT_TRUE(IsInvalid(KvCache::Create(pool, plain.cache().host_pool(), {.storage = {store_}}),
                        {"identity.model is empty"}));
  EXPECT_TRUE(IsInvalid(create(HostLayout::kLayerFirst, {store_}), {"layer_first", "page_major"}));
  EXPECT_TRUE(IsInvalid(create(HostLayout::kPageMajor, {.store = store_, .max_prefetch_pages = 5}),
                        {"max_prefetch_pages is 5"}));
  EXPECT_TRUE(IsInvalid(create(HostLayout::kPageMajor, {.store = store_, .timeout = kForEver}),
                        {"timeout"}));
}

}  // namespace
}  // namespace kvtier::test
