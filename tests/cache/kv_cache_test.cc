#include "kvtier/kv_cache.h"

#include <map>

#include "cache/stand_in.h"
#include "support/hold.h"

// Pages have 4 tokens unless a test says otherwise.
namespace kvtier::test {
namespace {

using ::testing::ElementsAre;
using Code = absl::StatusCode;

class Cache : public OnEachDevice {};
KVTIER_TEST_ON_EACH_DEVICE(Cache);

TEST_P(Cache, FindsTheLongestPrefixAndLeavesATokenToCompute) {
  StandIn engine(MakeCache(device()));
  EXPECT_EQ(engine.Serve(Text(1, 12), stream()), Hit());
  EXPECT_EQ(engine.Serve(Text(1, 12), stream()), (Hit{8, 0}));
  EXPECT_EQ(engine.Serve(Text(1, 13), stream()), (Hit{12, 0}));
  EXPECT_EQ(engine.Serve(Text(1, 7) + Text(2, 6), stream()), (Hit{4, 0}));
  EXPECT_TRUE(engine.ReadsWereRight());
  EXPECT_TRUE(AllPagesComeBack(engine.cache()));
}

TEST_P(Cache, UnderPressureTheDeviceEvictsLastPagesFirstAndTheHostFillsIn) {
  StandIn engine(MakeCache(device()));
  engine.Serve(Text(1, 24), stream());
  engine.Serve(Text(2, 20), stream());
  EXPECT_EQ(engine.Serve(Text(1, 25), stream()), (Hit{12, 12}));
  for (int round = 0; round < 20; ++round) engine.Serve(Text(1 + round % 4, 29), stream());
  EXPECT_EQ(engine.Serve(Text(1, 29), stream()), (Hit{0, 28}));
  EXPECT_TRUE(engine.ReadsWereRight());
  EXPECT_EQ(engine.cache().stats().dropped_backups, 0);
}

TEST_P(Cache, ABatchMakesOneLoadAndOneBackupAndSharesItsPrefix) {
  StandIn engine(MakeCache(device(), {.device_pages = 12}));
  engine.Serve(Text(1, 16), stream());
  engine.Serve(Text(2, 8), stream());
  ASSERT_OK(engine.cache().Clear(Tier::kDevice));
  Request a = engine.Begin(Text(1, 8) + Text(3, 4));
  Request b = engine.Begin(Text(1, 16) + Text(4, 4));
  Request c = engine.Begin(Text(2, 8) + Text(5, 4));
  engine.Run({{&a, 4}, {&b, 4}, {&c, 4}}, stream());
  EXPECT_EQ(a.sequence.pages()[1], b.sequence.pages()[1]);
  EXPECT_TRUE(engine.ReadsWereRight());
  ASSERT_OK(engine.cache().Drain());

  const CacheStats stats = engine.cache().stats();
  const int64_t page_bytes = engine.cache().device_pool().geometry().page_bytes();
  EXPECT_EQ(stats.transfers.load.transfers, 1);
  EXPECT_EQ(stats.transfers.load.bytes(), 6 * page_bytes);
  EXPECT_EQ(stats.transfers.backup.bytes(), 9 * page_bytes);
  EXPECT_EQ(stats.load_latency.count(), 1);
  EXPECT_EQ(stats.backup_latency.count(), 3);
  const auto& buckets = stats.load_latency.counts;
  const absl::Duration bound =
      absl::Microseconds(int64_t{1} << (std::ranges::find(buckets, 1) - buckets.begin()));
  EXPECT_GT(bound, stats.load_latency.sum);
  EXPECT_LE(bound / 2, stats.load_latency.sum);
  EXPECT_EQ(stats.requests, 5);
  EXPECT_EQ(stats.input_tokens, 68);
  EXPECT_EQ(stats.host.hit_tokens, 32);
  EXPECT_EQ(stats.device.hit_tokens, 0);
  EXPECT_EQ(stats.device.free_pages, 3);
  EXPECT_EQ(stats.host.cached_pages, 9);
}

TEST_P(Cache, AStepFillsPaddedAndCsrTables) {
  StandIn engine(MakeCache(device()));
  Request a = engine.Start(Text(1, 3), stream());
  Request b = engine.Begin(Text(2, 2));
  const Step step = Must(engine.cache().Prepare({{a.sequence, 3}, {b.sequence, 2}}, stream()));
  const int32_t a0 = a.sequence.pages().at(0);
  const int32_t a1 = a.sequence.pages().at(1);
  const int32_t b0 = b.sequence.pages().at(0);
  EXPECT_THAT((std::vector{step.rows(), step.tokens(), step.max_pages(), step.total_pages()}),
              ElementsAre(2, 5, 2, 3));

  std::vector<int32_t> out(7, 99);
  ASSERT_OK(step.FillPageTables(absl::MakeSpan(out), 3, -1));
  EXPECT_THAT(out, ElementsAre(a0, a1, -1, b0, -1, -1, -1));
  ASSERT_OK(step.FillSlots(absl::MakeSpan(out)));
  EXPECT_THAT(out, ElementsAre(a0 * 4 + 3, a1 * 4, a1 * 4 + 1, b0 * 4, b0 * 4 + 1, -1, -1));
  ASSERT_OK(step.FillLengths(absl::MakeSpan(out)));
  EXPECT_THAT(out, ElementsAre(6, 2, 0, 0, 0, 0, 0));
  std::vector<int32_t> offsets(4, 99);
  ASSERT_OK(step.FillPageTablesCsr(absl::MakeSpan(offsets), absl::MakeSpan(out)));
  EXPECT_THAT(offsets, ElementsAre(0, 2, 3, 3));
  EXPECT_THAT(out, ElementsAre(a0, a1, b0, 0, 0, 0, 0));

  EXPECT_TRUE(IsInvalid(step.FillPageTables(absl::MakeSpan(out), 1), {"width is 1"}));
  EXPECT_TRUE(IsInvalid(step.FillPageTables(absl::MakeSpan(out), 4), {"tables", "7", "8"}));
  EXPECT_TRUE(IsInvalid(step.FillSlots(absl::MakeSpan(offsets)), {"slots", "4", "5"}));
  EXPECT_TRUE(IsInvalid(step.WaitLayer(2, stream()), {"layer is 2"}));
}

TEST_P(Cache, ABatchThatDoesNotFitChangesNothing) {
  StandIn engine(MakeCache(device()));
  const KvCache& cache = engine.cache();
  engine.Serve(Text(1, 16), stream());
  Request a = engine.Begin(Text(2, 20));
  Request b = engine.Begin(Text(3, 16));
  EXPECT_EQ(cache.available_pages(), 8);
  EXPECT_TRUE(Fails(engine.Prepare({{&a, 20}, {&b, 13}}, stream()), Code::kResourceExhausted,
                    {"needs 9", "8 can"}));
  EXPECT_EQ(Must(cache.Lookup(Text(1, 17))), (Hit{16, 0}));
  EXPECT_TRUE(a.sequence.pages().empty());
  engine.Run({{&a, 20}, {&b, 12}}, stream());
  EXPECT_EQ(cache.available_pages(), 0);
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Cache, BadInputIsNamed) {
  StandIn engine(MakeCache(device()));
  StandIn other(MakeCache(device()));
  const KvCache& cache = engine.cache();
  Request a = engine.Begin(Text(1, 4));
  Request foreign = other.Begin(Text(1, 4));
  Request empty;
  EXPECT_TRUE(IsInvalid(cache.Match({}), {"tokens is 0"}));
  EXPECT_TRUE(IsInvalid(cache.Begin(Prefix()), {"empty"}));
  EXPECT_TRUE(IsInvalid(cache.Begin(Must(other.cache().Match({1}))), {"another cache"}));
  EXPECT_TRUE(IsInvalid(engine.Prepare({{&a, 1}, {&a, 1}}, stream()), {"batch[1]", "repeats"}));
  EXPECT_TRUE(IsInvalid(engine.Prepare({{&a, -1}}, stream()), {"batch[0].tokens is -1"}));
  EXPECT_TRUE(IsInvalid(engine.Prepare({{&a, INT64_MAX}}, stream()), {"batch[0].tokens"}));
  EXPECT_TRUE(IsInvalid(engine.Prepare({{&foreign, 1}}, stream()), {"another cache"}));
  EXPECT_TRUE(IsInvalid(engine.Prepare({{&empty, 1}}, stream()), {"empty"}));
  EXPECT_TRUE(IsInvalid(a.sequence.Truncate(-1), {"tokens is -1"}));
  EXPECT_TRUE(IsInvalid(KvCache::Create(cache.device_pool(), cache.host_pool(), {.max_events = -1}),
                        {"max_events"}));
  EXPECT_TRUE(Fails(empty.sequence.Suspend(), Code::kFailedPrecondition));
  EXPECT_EQ(cache.available_pages(), 8);

  const Step step = Must(engine.Prepare({{&a, 1}}, stream()));
  EXPECT_TRUE(Fails(engine.Prepare({{&a, 1}}, stream()), Code::kFailedPrecondition, {"step"}));
  EXPECT_TRUE(Fails(a.sequence.Truncate(0), Code::kFailedPrecondition, {"step"}));
  EXPECT_TRUE(Fails(a.sequence.Fork(), Code::kFailedPrecondition, {"step"}));
  EXPECT_TRUE(Fails(a.sequence.Suspend(), Code::kFailedPrecondition, {"step"}));
  ASSERT_OK(step.Commit(stream()));
  EXPECT_TRUE(Fails(step.Commit(stream()), Code::kFailedPrecondition, {"ended"}));
  EXPECT_EQ(a.sequence.computed_tokens(), 1);
}

TEST_P(Cache, HandlesOutliveTheCacheAndThenReturnItsPages) {
  std::optional<StandIn> engine(MakeCache(device()));
  const DevicePool device_pool = engine->cache().device_pool();
  const HostPool host_pool = engine->cache().host_pool();
  Request request = engine->Start(Text(1, 9), stream());
  Prefix prefix = Must(engine->cache().Match(Text(1, 9)));
  Step step = Must(engine->Prepare({{&request, 4}}, stream()));
  engine.reset();
  request = {};
  EXPECT_EQ(device_pool.free_pages(), 4);
  EXPECT_OK(step.Commit(stream()));
  step = {};
  prefix = {};
  EXPECT_EQ(device_pool.free_pages(), 8);
  EXPECT_EQ(host_pool.free_pages(), 32);
}

TEST_P(Cache, LookingUpNeitherHoldsNorRefreshesNorCounts) {
  StandIn engine(MakeCache(device(), {.device_pages = 4}));
  engine.Serve(Text(1, 8), stream());
  engine.Serve(Text(2, 8), stream());
  EXPECT_EQ(Must(engine.cache().Lookup(Text(1, 9))), (Hit{8, 0}));
  EXPECT_EQ(Must(engine.cache().Lookup(Text(1, 8))), (Hit{4, 0}));
  engine.Serve(Text(3, 8), stream());
  EXPECT_EQ(Must(engine.cache().Lookup(Text(1, 9))), (Hit{0, 8}));
  EXPECT_EQ(engine.cache().stats().device.hit_tokens, 0);
  EXPECT_EQ(engine.cache().stats().device.evictions, 2);
}

TEST_P(Cache, APinnedPrefixStaysWhileItsHandleLives) {
  StandIn engine(MakeCache(device(), {.host_pages = 8}));
  engine.Serve(Text(1, 8), stream());
  Prefix pin = Must(engine.cache().Pin(Text(1, 8)));
  EXPECT_EQ(pin.cached_tokens(), 8);
  EXPECT_EQ(engine.cache().available_pages(), 6);
  for (int topic = 2; topic < 6; ++topic) engine.Serve(Text(topic, 24), stream());
  ASSERT_OK(engine.cache().Clear(Tier::kDevice));
  EXPECT_EQ(engine.Serve(Text(1, 9), stream()), (Hit{8, 0}));
  EXPECT_EQ(engine.Begin(Must(engine.cache().Pin(Text(1, 8))), Text(1, 8)).sequence.cached_tokens(),
            4);
  pin = {};
  engine.Serve(Text(6, 32), stream());
  EXPECT_EQ(Must(engine.cache().Lookup(Text(1, 9))), Hit());
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Cache, WriteBackCopiesOnlyWhatTheDeviceEvictsAndItsAncestors) {
  StandIn engine(MakeCache(device(), {.backup = BackupPolicy::kWriteBack}));
  engine.Serve(Text(1, 16), stream());
  engine.Serve(Text(2, 16), stream());
  EXPECT_EQ(engine.cache().stats().host.cached_pages, 0);
  engine.Serve(Text(3, 4), stream());
  EXPECT_EQ(engine.cache().stats().host.cached_pages, 4);
  engine.Serve(Text(4, 32), stream());
  EXPECT_EQ(engine.cache().stats().host.cached_pages, 9);
  EXPECT_EQ(engine.Serve(Text(1, 17), stream()), (Hit{0, 16}));
  EXPECT_EQ(engine.Serve(Text(2, 17), stream()), (Hit{0, 16}));
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Cache, SelectiveBackupWaitsForASecondUse) {
  StandIn engine(MakeCache(device(), {.backup = BackupPolicy::kSelective}));
  engine.Serve(Text(1, 16), stream());
  EXPECT_EQ(engine.cache().stats().host.cached_pages, 0);
  engine.Serve(Text(1, 8) + Text(2, 8), stream());
  ASSERT_OK(engine.cache().Clear(Tier::kDevice));
  EXPECT_EQ(engine.Serve(Text(1, 17), stream()), (Hit{0, 8}));
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Cache, ABackupIsDroppedOnlyWhenEveryHostPageIsHeld) {
  for (const BackupPolicy backup : {BackupPolicy::kWriteThrough, BackupPolicy::kWriteBack}) {
    StandIn engine(MakeCache(device(), {.device_pages = 4, .host_pages = 3, .backup = backup}));
    Request parked = engine.Start(Text(1, 7), stream());
    ASSERT_OK(parked.sequence.Suspend());
    engine.Serve(Text(2, 16), stream());
    engine.Serve(Text(3, 3) + Text(4, 10), stream());
    EXPECT_EQ(engine.cache().stats().dropped_backups, backup == BackupPolicy::kWriteBack ? 3 : 5);
    engine.Run(parked, stream());
    EXPECT_TRUE(engine.ReadsWereRight());
  }
}

TEST_P(Cache, TheHostCopiesOfRunningSequencesMakeWayForNewBackups) {
  StandIn engine(MakeCache(device(), {.device_pages = 64, .host_pages = 16}));
  std::vector<Request> running;
  for (int topic = 0; topic < 8; ++topic) {
    running.push_back(engine.Start(Text(topic, 32), stream()));
    ASSERT_OK(engine.cache().Drain());
  }
  const CacheStats stats = engine.cache().stats();
  EXPECT_EQ(stats.dropped_backups, 0);
  EXPECT_EQ(stats.transfers.backup.bytes(),
            64 * engine.cache().device_pool().geometry().page_bytes());
  running.clear();
  ASSERT_OK(engine.cache().Clear(Tier::kDevice));
  EXPECT_EQ(engine.Serve(Text(7, 33), stream()), (Hit{0, 32}));
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Cache, SequencesThatOutgrowTheHostDoNotBackUpTheirPagesOverAndOver) {
  StandIn engine(MakeCache(device(), {.device_pages = 96, .host_pages = 32}), 4 * kMiB);
  Request a = engine.Begin(Text(1, 128));
  Request b = engine.Begin(Text(2, 128));
  Request c = engine.Begin(Text(3, 128));
  for (int page = 0; page < 32; ++page) engine.Run({{&a, 4}, {&b, 4}, {&c, 4}}, stream());
  EXPECT_LE(engine.cache().stats().transfers.backup.bytes(),
            96 * engine.cache().device_pool().geometry().page_bytes());
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Cache, TheFeedLetsARouterMirrorBothTiers) {
  StandIn engine(MakeCache(device(), {.host_pages = 12, .max_events = 1000}));
  const PageHasher hasher =
      Must(PageHasher::Create(CacheSpec().identity, engine.cache().device_pool().geometry()));
  std::map<std::pair<Tier, PageKey>, int> children;
  for (int round = 0; round < 30; ++round) {
    engine.Serve(Text(round % 3, 8) + Text(round % 5, 9), stream());
    const CacheEvents taken = engine.cache().TakeEvents();
    ASSERT_EQ(taken.lost, 0);
    for (const CacheEvent& event : taken.events) {
      const bool stored = event.kind == CacheEvent::Kind::kStored;
      if (event.parent) children.at({event.tier, *event.parent}) += stored ? 1 : -1;
      if (stored) {
        ASSERT_TRUE(children.insert({{event.tier, event.key}, 0}).second);
      } else {
        ASSERT_EQ(children.at({event.tier, event.key}), 0);
        children.erase({event.tier, event.key});
      }
    }
    const Tokens next = Text((round + 1) % 3, 8) + Text(round % 5, 9);
    Hit predicted;
    for (const PageKey& key : Must(hasher.Keys(next))) {
      if (children.contains({Tier::kDevice, key})) {
        predicted.device_tokens += 4;
      } else if (children.contains({Tier::kHost, key})) {
        predicted.host_tokens += 4;
      }
    }
    ASSERT_EQ(Must(engine.cache().Lookup(next)), predicted);
  }
  const CacheStats stats = engine.cache().stats();
  EXPECT_EQ(children.size(), stats.device.cached_pages + stats.host.cached_pages);
}

TEST_P(Cache, TheFeedSaysWhenItHasOverflowed) {
  StandIn engine(MakeCache(device(), {.max_events = 3}));
  engine.Serve(Text(1, 16), stream());
  const CacheEvents taken = engine.cache().TakeEvents();
  EXPECT_EQ(taken.events.size(), 3);
  EXPECT_EQ(taken.lost, 5);
  EXPECT_EQ(engine.cache().TakeEvents().lost, 0);
}

TEST_P(Cache, RanksAgreeOnAPrefixAndStayAlikeWhileTheirTransfersEndLate) {
  std::vector<std::vector<PageId>> pages_by_rank;
  for (const int steps_late : {0, 1, 2, 5}) {
    const int cached_pages = steps_late == 2 ? 6 : 10;
    StandIn engine(MakeCache(device(), {.device_pages = 18}));
    engine.Serve(Text(1, cached_pages * 4), stream());
    ASSERT_OK(engine.cache().Clear(Tier::kDevice));
    Prefix found = Must(engine.cache().Match(Text(1, 48)));
    EXPECT_EQ(found.cached_tokens(), cached_pages * 4);
    ASSERT_OK(found.Truncate(6 * 4 + 1));
    EXPECT_EQ(engine.cache().stats().host.evictable_pages, cached_pages - 6);
    Request request = engine.Begin(std::move(found), Text(1, 48));
    EXPECT_EQ(request.sequence.hit(), (Hit{0, 24}));

    Hold hold(device(), LoadGate(engine.cache()));
    for (int step = 0; step < 6; ++step) {
      if (step == steps_late) hold.Release();
      engine.Run({{&request, 4}}, stream());
      EXPECT_EQ(engine.cache().available_pages(), 11 - step);
    }
    pages_by_rank.push_back(request.sequence.pages());
    EXPECT_EQ(pages_by_rank.back(), pages_by_rank.front());
    EXPECT_TRUE(engine.ReadsWereRight());
  }
}

TEST_P(Cache, AdaptersAndTenantsShareNothingInEitherTier) {
  StandIn engine(MakeCache(device()));
  const RequestScope scope = {.adapter = "digest 1", .salt = "a"};
  engine.Serve(Text(1, 16), stream(), scope);
  for (const Hit& own : {Hit{16, 0}, Hit{0, 16}}) {
    for (const RequestScope& other : std::vector<RequestScope>{
             {"digest 2", "a"}, {"", "a"}, {"digest 1", "b"}, {"digest 1", ""}}) {
      EXPECT_EQ(Must(engine.cache().Lookup(Text(1, 17), other)), Hit());
    }
    EXPECT_EQ(Must(engine.cache().Lookup(Text(1, 17), scope)), own);
    ASSERT_OK(engine.cache().Clear(Tier::kDevice));
  }
}

TEST_P(Cache, ImagesThatDifferInOneByteShareOnlyThePagesBeforeThem) {
  StandIn engine(MakeCache(device(), {.page_size = 16}));
  RequestScope scope = {.media = {{std::string(32, 'x'), 40, 32}}};
  engine.Serve(Text(1, 96), stream(), scope);
  EXPECT_EQ(Must(engine.cache().Lookup(Text(1, 97), scope)).tokens(), 96);
  for (const int byte : {0, 31}) {
    RequestScope other = scope;
    other.media[0].digest[byte] = 'y';
    EXPECT_EQ(Must(engine.cache().Lookup(Text(1, 97), other)).tokens(), 32);
  }
}

TEST_P(Cache, ANewWeightsVersionCutsOffOlderPagesAndStepsInFlight) {
  StandIn engine(MakeCache(device(), {.device_pages = 24, .identity = {.weights_version = "1"}}));
  const KvCache& cache = engine.cache();
  engine.Serve(Text(2, 8), stream());
  Request old = engine.Begin(Text(1, 40));
  engine.Run({{&old, 32}}, stream());
  Prefix matched = Must(cache.Match(Text(1, 41)));
  const Step step = Must(engine.Prepare({{&old, 8}}, stream()));
  ASSERT_OK(cache.SetWeightsVersion("2"));
  engine.set_weights(2);
  engine.Forward(step, {{&old, 8}}, stream());
  ASSERT_OK(step.Commit(stream()));
  ASSERT_OK(cache.Drain());

  EXPECT_TRUE(Fails(cache.Begin(std::move(matched)), Code::kFailedPrecondition, {"version"}));
  EXPECT_EQ(Must(cache.Lookup(Text(2, 9))), Hit());
  EXPECT_EQ(engine.Serve(Text(1, 41), stream()), Hit());
  EXPECT_EQ(engine.Serve(Text(1, 41), stream()).tokens(), 40);
  ASSERT_OK(old.sequence.Suspend());
  engine.Run(old, stream());

  // The two pages that ran under the new weights were cached under neither version.
  ASSERT_OK(cache.SetWeightsVersion("1"));
  engine.set_weights(0);
  EXPECT_EQ(engine.Serve(Text(1, 41), stream()).tokens(), 32);
  EXPECT_TRUE(engine.ReadsWereRight());
}

}  // namespace
}  // namespace kvtier::test
