// The exclusive backup policy. traffic_test.cc has its hit ratios.

#include "cache/storage_fixture.h"
#include "support/hold.h"

namespace kvtier::test {
namespace {

// Pages have 4 tokens, and the device's reserve is 2 pages.
class Exclusive : public CacheStorage {
 protected:
  static CacheSpec Spec(BackupPolicy backup = BackupPolicy::kExclusive) {
    return {.device_pages = 32, .host_pages = 32, .backup = backup};
  }
  StandIn InMemory(const CacheSpec& spec) { return StandIn(MakeCache(device(), spec)); }
};
KVTIER_TEST_ON_EACH_DEVICE(Exclusive);

TEST_P(Exclusive, ALoopThatFitsOnlyBothTiersTogetherAlwaysHits) {
  for (const EvictionPolicy eviction : {EvictionPolicy::kLru, EvictionPolicy::kLearned}) {
    for (const bool with_tails : {false, true}) {
      CacheSpec spec = Spec();
      spec.eviction = eviction;
      if (with_tails)
        spec.groups = {{}, {GroupKind::kWindow, 8, 20, 20}, {GroupKind::kRecurrent, 0, 10, 10}};
      StandIn engine = InMemory(spec);
      for (int turn = 0; turn < 4 * 14; ++turn) {
        ASSERT_EQ(engine.Serve(Text(turn % 14, 17), stream()).tokens(), turn < 14 ? 0 : 16) << turn;
      }
      EXPECT_EQ(engine.cache().stats().dropped_backups, 0);
      EXPECT_TRUE(engine.ReadsWereRight());
      EXPECT_TRUE(AllPagesComeBack(engine.cache()));
    }
  }
}

TEST_P(Exclusive, AHitStartsOnTheDeviceAndGoesOnInTheHostWhichLosesAPrefixFromItsEnd) {
  CacheSpec spec = Spec();
  spec.host_pages = 6;
  StandIn engine = InMemory(spec);
  engine.Serve(Text(1, 80), stream());
  engine.Serve(Text(2, 52), stream());
  EXPECT_EQ(Must(engine.cache().Lookup(Text(1, 81))), (Hit{68, 12}));
  engine.Serve(Text(3, 20), stream());
  EXPECT_EQ(engine.cache().stats().transfers.backup.bytes(),
            8 * engine.cache().device_pool().geometry().page_bytes());
  EXPECT_EQ(engine.Serve(Text(1, 81), stream()), (Hit{48, 24}));
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Exclusive, AStepRunsWhileTheBackupsThatMakeRoomForLaterOnesAreHeldUp) {
  for (const BackupPolicy policy : {BackupPolicy::kExclusive, BackupPolicy::kWriteBack}) {
    StandIn engine = InMemory(Spec(policy));
    for (int topic = 0; topic < 4; ++topic) engine.Serve(Text(topic, 32), stream());
    // It is larger than the reserve, but has been queued for a while.
    Prefix queued = Must(engine.cache().Match(Text(9, 40)));
    ASSERT_OK(engine.cache().Drain());
    const int64_t waits = engine.cache().stats().backup_waits;
    const bool must_wait = policy == BackupPolicy::kWriteBack;

    Hold hold(device(), BackupGate(engine.cache()));
    Request request = engine.Begin(std::move(queued), Text(9, 40));
    engine.Run(request, stream());
    const Event end = Must(device().Record(stream()));
    EXPECT_EQ(end.Await(must_wait ? kAWhile : absl::Seconds(5)).ok(), !must_wait);
    EXPECT_EQ(engine.cache().stats().backup_waits, waits + must_wait);
    hold.Release();

    for (const Token token : Text(8, 40)) {
      ASSERT_OK(engine.cache().Drain());
      request.Append({token});
      engine.Run(request, stream());
    }
    EXPECT_TRUE(must_wait || engine.cache().stats().backup_waits == waits);
    EXPECT_TRUE(engine.ReadsWereRight());
  }
}

TEST_P(Exclusive, AStoreGetsWhatLeavesTheDeviceWithTheAncestorsThatStay) {
  StandIn engine = NewEngine(Spec());
  const auto prompt = [](int topic) { return Text(99, 8) + Text(topic, 17); };
  const Request system = engine.Start(Text(99, 8), stream());
  for (int topic = 0; topic < 30; ++topic) {
    engine.Serve(prompt(topic), stream());
    ASSERT_OK(engine.cache().Drain());
  }
  EXPECT_EQ(engine.cache().stats().storage.dropped_stores, 0);
  EXPECT_EQ(FetchAndRun(engine, prompt(0)), (Hit{.device_tokens = 8, .storage_tokens = 16}));
  StandIn other = NewEngine(Spec());
  EXPECT_EQ(FetchAndRun(other, prompt(1)), (Hit{.storage_tokens = 24}));
  EXPECT_EQ(FetchAndRun(other, prompt(29)).storage_tokens, 0);
  ASSERT_OK(engine.cache().Flush());
  EXPECT_EQ(FetchAndRun(other, prompt(28)).storage_tokens, 16);
}

TEST_P(Exclusive, TheHostKeepsPagesForAStoreThatIsBehind) {
  CacheSpec spec = Spec();
  spec.host_pages = 64;
  StandIn engine = NewEngine(spec);
  std::vector<Prefix> pins;
  for (int round = 0; round < 30; ++round) {
    {
      const Hold hold(device(), BackupGate(engine.cache()));
      for (const int topic : {2 * round, 2 * round + 1}) {
        engine.Serve(Text(topic, 16), stream());
        // The host's copy of this first page will be its first victim.
        if (round >= 10 && round < 16) pins.push_back(Must(engine.cache().Pin(Text(topic, 4))));
      }
    }
    ASSERT_OK(engine.cache().Drain());
  }
  EXPECT_GT(engine.cache().stats().host.evictions, 100);
  EXPECT_EQ(engine.cache().stats().storage.dropped_stores, 0);
}

}  // namespace
}  // namespace kvtier::test
