// A host that is smaller than the device, and so has pages without their ancestors.

#include "cache/stand_in.h"

namespace kvtier::test {
namespace {

class SmallHost : public OnEachDevice {
 protected:
  static int64_t BackedUpPages(const KvCache& cache) {
    return cache.stats().transfers.backup.bytes() / cache.device_pool().geometry().page_bytes();
  }

  // Of Text(1, 32), the device has the first 4 pages and the host the last 4.
  StandIn SplitEngine() {
    StandIn engine(MakeCache(device(), {.device_pages = 12, .host_pages = 12}));
    engine.Serve(Text(1, 16), stream());
    Must(engine.cache().Clear(Tier::kHost));
    engine.Serve(Text(1, 32), stream());
    const Prefix head = Must(engine.cache().Pin(Text(1, 16)));
    Must(engine.cache().Clear(Tier::kDevice));
    return engine;
  }
};
KVTIER_TEST_ON_EACH_DEVICE(SmallHost);

TEST_P(SmallHost, EachTurnOfAChatBacksUpOnlyItsOwnPages) {
  StandIn engine(MakeCache(device(), {.device_pages = 256, .host_pages = 16}));
  for (int turn = 1; turn <= 6; ++turn) {
    for (int chat = 0; chat < 8; ++chat) engine.Serve(Text(chat, 16 * turn), stream());
    ASSERT_TRUE(engine.ReadsWereRight());
  }
  EXPECT_EQ(BackedUpPages(engine.cache()), 8 * 6 * 4);
  EXPECT_EQ(engine.cache().stats().dropped_backups, 0);
  EXPECT_TRUE(AllPagesComeBack(engine.cache()));
}

TEST_P(SmallHost, AHitStartsOnTheDeviceAndGoesOnInTheHost) {
  StandIn engine = SplitEngine();
  EXPECT_EQ(engine.cache().stats().host.cached_pages, 4);
  EXPECT_EQ(Must(engine.cache().Lookup(Text(1, 33))), (Hit{16, 16, 0}));
  EXPECT_EQ(engine.Serve(Text(1, 33), stream()), (Hit{16, 16, 0}));
  EXPECT_TRUE(engine.ReadsWereRight());
  EXPECT_TRUE(AllPagesComeBack(engine.cache()));
}

TEST_P(SmallHost, SuspendingSuchAHitSavesItsStart) {
  for (const int64_t length : {33, 22, 14}) {
    StandIn engine = SplitEngine();
    Request request = engine.Begin(Text(1, 33));
    request.Truncate(length);
    ASSERT_OK(request.sequence.Suspend());
    ASSERT_OK(engine.cache().Clear(Tier::kDevice));
    ASSERT_OK(engine.cache().Clear(Tier::kHost));
    ASSERT_EQ(engine.cache().stats().device.cached_pages, 0);
    engine.Serve(Text(2, 44), stream());
    request.Append(Text(3, 2));
    engine.Run(request, stream());
    EXPECT_TRUE(engine.ReadsWereRight());
    request = {};
    EXPECT_TRUE(AllPagesComeBack(engine.cache()));
  }
}

}  // namespace
}  // namespace kvtier::test
