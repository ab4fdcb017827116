#include "tier/page_tier.h"

#include <gmock/gmock.h>

#include "core/backlog.h"
#include "tier/claim.h"
#include "tier/spare_chains.h"
#include "tier/tier_support.h"

namespace kvtier::internal {
namespace {

using test::KeysOf;
using ::testing::ElementsAre;

class PageTierTest : public ::testing::Test {
 protected:
  static constexpr int kPages = 8;

  Claim Reserve(int topic, int begin, int end) {
    return Claim::Reserve(tier_, KeyRun::Of(KeysOf(topic, end), begin, end, generation()));
  }
  Chain Add(int topic, int begin, int end) { return Reserve(topic, begin, end).Publish(nullptr); }
  Chain Find(int topic, int elsewhere = 0) {
    return Chain::Find(tier_, generation(), KeysOf(topic, 2 * kPages), elsewhere);
  }
  int64_t generation() const { return tier_.table().generation(); }

  PageAllocator allocator_{0, kPages};
  EventFeed feed_{100};
  PageTier tier_{Tier::kHost, test::NewTable(kPages), allocator_, &feed_};
};

TEST_F(PageTierTest, AChainHoldsItsPagesUntilItIsCutOrDropped) {
  Chain chain = Add(1, 0, 6);
  EXPECT_EQ(Reserve(2, 0, 5).end(), 2);
  Chain moved = std::move(chain);
  moved.Cut(4);
  EXPECT_EQ(tier_.available(), 4);
  {
    const Chain shared = moved.Share();
    moved.Cut(0);
    EXPECT_EQ(tier_.available(), 4);
  }
  EXPECT_EQ(tier_.available(), kPages);
  EXPECT_EQ(Find(1).end(), 6);
}

TEST_F(PageTierTest, AClaimIsNoHitUntilItIsPublishedAndLeavesNothingIfDropped) {
  Add(1, 0, 2);
  {
    const Claim claim = Reserve(1, 0, 5);
    EXPECT_THAT(claim.positions(), ElementsAre(2, 3, 4));
    EXPECT_EQ(Find(1).end(), 2);
    EXPECT_THAT(Reserve(1, 0, 6).positions(), ElementsAre(5));
  }
  EXPECT_EQ(allocator_.free_pages(), kPages - 2);
  EXPECT_EQ(tier_.available(), kPages);
  EXPECT_EQ(feed_.Take().events.size(), 2);
}

TEST_F(PageTierTest, AnEntryNeedsNoParentAndIsLinkedWhenThatComes) {
  Add(1, 3, 6);
  EXPECT_TRUE(Find(1).empty());
  EXPECT_EQ(Find(1, /*elsewhere=*/3).end(), 6);
  EXPECT_TRUE(feed_.Take().events.empty());

  Add(1, 0, 3);
  EXPECT_EQ(Find(1).end(), 6);
  EXPECT_EQ(feed_.Take().events.size(), 6);
  const Chain other = Add(2, 0, 4);
  EXPECT_EQ(Find(1).end(), 4) << "it is evicted from its end";
}

TEST_F(PageTierTest, ReadersGetTheWriteAndTheNextWriterTheLastUse) {
  Backlog work("work");
  Backlog::Ticket running = work.Begin();
  const FencePtr end = work.SoFar();
  const std::vector<PageId> pages = tier_.PagesOf(Reserve(1, 0, kPages).Publish(end).entries());
  FenceSet writes;
  tier_.CollectWrites(Find(1).entries(), writes);
  EXPECT_THAT(std::vector(writes.begin(), writes.end()), ElementsAre(end));

  tier_.NoteUse(pages, end);
  const Claim next = Reserve(2, 0, 1);
  FenceSet uses;
  tier_.CollectUses(tier_.PagesOf(next.entries()), uses);
  EXPECT_TRUE(test::Fails(uses.Await(absl::ZeroDuration()), absl::StatusCode::kDeadlineExceeded));
  running.reset();
  ASSERT_OK(uses.Await());
}

TEST_F(PageTierTest, OldPagesAreMissesAtOnceAndLeaveOnlyAsRoomIsNeeded) {
  Add(1, 0, 5);
  Chain held = Add(2, 0, 3);
  tier_.BeginGeneration();
  EXPECT_TRUE(Find(1).empty());
  EXPECT_EQ(tier_.stats().free_pages, 5);
  EXPECT_EQ(allocator_.free_pages(), 0);

  EXPECT_EQ(Add(1, 0, 2).end(), 2);
  EXPECT_EQ(tier_.table().expired(), 3);
  held.Cut(0);
  EXPECT_EQ(Add(3, 0, 6).end(), 6);
  EXPECT_EQ(Find(1).end(), 2);
  EXPECT_EQ(tier_.stats().evictions, 0);
}

TEST_F(PageTierTest, TheFeedHearsOfExpiredPagesBeforeTheyLeaveButNotOfAKeyThatIsBack) {
  const auto take_removed = [&] {
    tier_.ReportExpired();
    std::vector<PageKey> keys;
    for (const CacheEvent& event : feed_.Take().events) {
      if (event.kind == CacheEvent::Kind::kRemoved) keys.push_back(event.key);
    }
    return keys;
  };
  const std::vector<PageKey> keys = KeysOf(1, 4);
  Add(1, 0, 4);
  Add(2, 0, 2);
  Chain held = Chain::Find(tier_, generation(), KeysOf(2, 1), 0);
  tier_.BeginGeneration();
  const Chain back = Add(1, 0, 2);
  EXPECT_THAT(take_removed(), ElementsAre(keys[3], keys[2], KeysOf(2, 2)[1]));
  held.Cut(0);
  EXPECT_EQ(take_removed(), KeysOf(2, 1));
  Add(3, 0, 6);
  EXPECT_TRUE(take_removed().empty());
}

TEST_F(PageTierTest, SpareChainsGiveWayInTheirOrderAndOnlyAsNeeded) {
  using Kind = SpareChains::Kind;
  SpareChains spares(tier_);
  Chain prefetched = Add(1, 0, 3);
  Chain younger = Add(2, 0, 3);
  Chain older = Add(3, 0, 2);
  SpareChains::Offer offers[] = {{spares, prefetched, {Kind::kPrefetch, 0}},
                                 {spares, younger, {Kind::kCopy, 2}},
                                 {spares, older, {Kind::kCopy, 1}}};
  for (SpareChains::Offer& offer : offers) offer.Renew();
  EXPECT_EQ(spares.Probe(9), kPages);
  EXPECT_EQ(tier_.available(), 0);

  spares.GiveWay(kPages, Kind::kPrefetch);
  EXPECT_TRUE(prefetched.empty() && !older.empty());
  spares.GiveWay(5, Kind::kCopy);
  EXPECT_TRUE(older.empty() && !younger.empty());
}

}  // namespace
}  // namespace kvtier::internal
