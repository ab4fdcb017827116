#include "kvtier/sequence.h"

#include "cache/stand_in.h"

// Pages have 4 tokens.
namespace kvtier::test {
namespace {

using Code = absl::StatusCode;

class Sequences : public OnEachDevice {};
KVTIER_TEST_ON_EACH_DEVICE(Sequences);

TEST_P(Sequences, GeneratedTokensBecomeHits) {
  StandIn engine(MakeCache(device()));
  Request request = engine.Start(Text(1, 6), stream());
  for (const Token token : Text(2, 7)) {
    request.Append({token});
    engine.Run(request, stream());
  }
  EXPECT_EQ(engine.Serve(request.tokens, stream()), (Hit{12, 0}));
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Sequences, StepsMayRunAheadOfTheirTokenIds) {
  StandIn engine(MakeCache(device()));
  const Tokens all = Text(1, 9);
  Request request = engine.Begin(Text(1, 2));
  request.tokens = all;
  engine.Run(request, stream());
  EXPECT_EQ(request.sequence.known_tokens(), 2);
  EXPECT_EQ(Must(engine.cache().Lookup(all)), Hit());
  EXPECT_TRUE(Fails(request.sequence.Fork(), Code::kFailedPrecondition, {"append"}));
  ASSERT_OK(request.sequence.Append(absl::MakeSpan(all).subspan(2)));
  request = {};
  ASSERT_OK(engine.cache().Clear(Tier::kDevice));
  EXPECT_EQ(engine.Serve(all, stream()), (Hit{0, 8}));
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Sequences, RollingBackWithinAPageKeepsIt) {
  StandIn engine(MakeCache(device()));
  Request request = engine.Start(Text(1, 7), stream());
  const std::vector<PageId> pages = request.sequence.pages();
  request.Truncate(5);
  request.Append(Text(2, 3));
  engine.Run(request, stream());
  EXPECT_EQ(request.sequence.pages(), pages);
  EXPECT_EQ(engine.Serve(request.tokens + Text(3, 1), stream()).tokens(), 8);
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Sequences, RollingBackIntoACachedPageLeavesThatPageIntact) {
  StandIn engine(MakeCache(device()));
  Request request = engine.Start(Text(1, 10), stream());
  request.Truncate(6);
  EXPECT_EQ(engine.cache().available_pages(), 6);
  request.Append(Text(2, 3));
  engine.Run(request, stream());
  EXPECT_EQ(engine.Serve(Text(1, 9), stream()), (Hit{8, 0}));
  EXPECT_EQ(engine.Serve(request.tokens, stream()), (Hit{8, 0}));
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Sequences, ForksShareFullPagesAndCopyThePartialOneOnWrite) {
  StandIn engine(MakeCache(device()));
  Request a = engine.Start(Text(1, 10), stream());
  Request b = a.Fork();
  Request c = b.Fork();
  const std::vector<PageId> shared = a.sequence.pages();
  EXPECT_EQ(c.sequence.pages(), shared);
  EXPECT_EQ(engine.cache().available_pages(), 5);
  a.Append({1, 1});
  b.Append({2, 2});
  c.Append({3});
  engine.Run({{&a, 2}, {&b, 2}, {&c, 1}}, stream());
  EXPECT_EQ(engine.cache().available_pages(), 3);
  EXPECT_EQ(a.sequence.pages()[1], shared[1]);
  EXPECT_EQ(c.sequence.pages(), shared);
  EXPECT_EQ(engine.Serve(b.tokens + Text(4, 1), stream()).tokens(), 12);
  EXPECT_TRUE(engine.ReadsWereRight());
  a = {}, b = {}, c = {};
  EXPECT_TRUE(AllPagesComeBack(engine.cache()));
}

TEST_P(Sequences, SuspendingFreesTheDeviceAndKeepsThePartialPage) {
  for (const BackupPolicy backup : {BackupPolicy::kWriteThrough, BackupPolicy::kWriteBack,
                                    BackupPolicy::kSelective, BackupPolicy::kExclusive}) {
    StandIn engine(MakeCache(device(), {.host_pages = 10, .backup = backup}));
    Request request = engine.Start(Text(1, 27), stream());
    ASSERT_OK(request.sequence.Suspend());
    ASSERT_OK(request.sequence.Suspend());
    EXPECT_TRUE(Fails(request.sequence.Fork(), Code::kFailedPrecondition, {"suspended"}));
    EXPECT_EQ(engine.cache().available_pages(), 8);
    engine.Serve(Text(2, 32), stream());
    engine.Serve(Text(3, 32), stream());
    ASSERT_OK(engine.cache().Clear(Tier::kHost));
    request.Append(Text(4, 2));
    engine.Run(request, stream());
    EXPECT_TRUE(engine.ReadsWereRight());
    request = {};
    EXPECT_TRUE(AllPagesComeBack(engine.cache()));
  }
}

TEST_P(Sequences, ResumingLoadsOnlyWhatTheDeviceHasLost) {
  StandIn engine(MakeCache(device()));
  Request request = engine.Start(Text(1, 14), stream());
  ASSERT_OK(request.sequence.Suspend());
  engine.Run(request, stream());
  EXPECT_EQ(engine.cache().stats().transfers.load.bytes(),
            engine.cache().device_pool().geometry().page_bytes());
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Sequences, OneThatTheHostCannotHoldStaysOnTheDevice) {
  StandIn engine(MakeCache(device(), {.host_pages = 2}));
  Request request = engine.Start(Text(1, 9), stream());
  const std::vector<PageId> pages = request.sequence.pages();
  EXPECT_TRUE(Fails(request.sequence.Suspend(), Code::kResourceExhausted, {"needs 1", "0 can"}));
  engine.Run(request, stream());
  EXPECT_EQ(request.sequence.pages(), pages);
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Sequences, PagesComputedTwiceKeepTheirIdsAndAreThenKeptOnce) {
  StandIn engine(MakeCache(device()));
  Request a = engine.Begin(Text(1, 8));
  Request b = engine.Begin(Text(1, 12));
  Step step = Must(engine.Prepare({{&a, 8}, {&b, 12}}, stream()));
  const std::vector<PageId> pages = b.sequence.pages();
  engine.Forward(step, {{&a, 8}, {&b, 12}}, stream());
  ASSERT_OK(step.Commit(stream()));
  EXPECT_EQ(b.sequence.pages(), pages);
  a = {}, b = {};
  const CacheStats stats = engine.cache().stats();
  EXPECT_EQ(stats.device.free_pages, 5);
  EXPECT_EQ(stats.host.cached_pages, 3);
  EXPECT_EQ(engine.Serve(Text(1, 13), stream()), (Hit{12, 0}));
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Sequences, RecomputingIdlePagesTakesNoExtraRoom) {
  StandIn engine(MakeCache(device()));
  Request late = engine.Begin(Text(1, 32));
  engine.Serve(Text(1, 16), stream());
  engine.Run({{&late, 16}}, stream());
  EXPECT_EQ(engine.cache().available_pages(), 4);
  engine.Run(late, stream());
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Sequences, AnAbandonedStepCachesNothingAndCanBeRunAgain) {
  StandIn engine(MakeCache(device()));
  engine.Serve(Text(1, 8), stream());
  ASSERT_OK(engine.cache().Clear(Tier::kDevice));
  Request request = engine.Begin(Text(1, 20));
  Must(engine.Prepare({{&request, 12}}, stream()));
  EXPECT_EQ(request.sequence.computed_tokens(), 8);
  EXPECT_EQ(engine.cache().available_pages(), 6);
  EXPECT_EQ(Must(engine.cache().Lookup(Text(1, 21))).tokens(), 8);
  engine.Run(request, stream());
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Sequences, TheSurvivorOfTwoEqualPromptsCanHaveTheWholePool) {
  for (const bool suspend : {false, true}) {
    StandIn engine(MakeCache(device(), {.device_pages = 10}));
    Request a = engine.Begin(Text(1, 16));
    Request b = engine.Begin(Text(1, 40));
    engine.Run({{&a, 16}, {&b, 16}}, stream());
    if (suspend) {
      ASSERT_OK(a.sequence.Suspend());
    } else {
      a = {};
    }
    EXPECT_EQ(engine.cache().available_pages(), 6);
    engine.Run(b, stream());
    EXPECT_TRUE(engine.ReadsWereRight());
  }
}

TEST_P(Sequences, PagesOfAnOldWeightsVersionGoWithTheirLastHolder) {
  StandIn engine(MakeCache(device()));
  Request running = engine.Start(Text(1, 16), stream());
  Request suspended = engine.Start(Text(2, 9), stream());
  ASSERT_OK(suspended.sequence.Suspend());
  Prefix pin = Must(engine.cache().Pin(Text(1, 8)));
  ASSERT_OK(engine.cache().SetWeightsVersion("2"));
  running = {}, suspended = {};
  EXPECT_EQ(engine.cache().stats().device.cached_pages, 2);
  pin = {};
  EXPECT_EQ(engine.cache().stats().device.free_pages, 8);
  EXPECT_EQ(engine.cache().stats().host.free_pages, 32);
}

TEST_P(Sequences, HostCopiesThatWereLostAreMadeAgainAtTheEnd) {
  StandIn engine(MakeCache(device()));
  Request request = engine.Start(Text(1, 17), stream());
  ASSERT_OK(engine.cache().Clear(Tier::kHost));
  request = {};
  ASSERT_OK(engine.cache().Clear(Tier::kDevice));
  EXPECT_EQ(engine.Serve(Text(1, 17), stream()), (Hit{0, 16}));
  EXPECT_TRUE(engine.ReadsWereRight());
}

TEST_P(Sequences, OthersYieldTheirHostPagesOnlyToASuspensionThatSucceeds) {
  StandIn engine(MakeCache(device(), {.device_pages = 32, .host_pages = 4}));
  const Request other = engine.Start(Text(1, 16), stream());
  Request large = engine.Begin({0});
  large.tokens = Text(0, 30);
  engine.Run(large, stream());
  EXPECT_TRUE(Fails(large.sequence.Suspend(), Code::kResourceExhausted, {"needs 8", "4 can"}));
  EXPECT_EQ(engine.cache().stats().host.evictable_pages, 0);
  large.Truncate(16);
  EXPECT_OK(large.sequence.Suspend());
}

// Under LRU a use shows as a refresh.
TEST_P(Sequences, NeitherAnEndedForkNorASuspensionCountsAsAUse) {
  StandIn engine(MakeCache(device(), {.device_pages = 4}));
  Request older = engine.Start(Text(1, 8), stream());
  engine.Serve(Text(2, 8), stream());
  older.Fork();
  ASSERT_OK(older.sequence.Suspend());
  engine.Serve(Text(3, 8), stream());
  EXPECT_EQ(Must(engine.cache().Lookup(Text(2, 9))), (Hit{8, 0}));
}

}  // namespace
}  // namespace kvtier::test
