// HostCache's verbs, on a server that stays up.

#include <map>
#include <random>
#include <thread>

#include "kvtier/stores.h"
#include "server/server_support.h"

namespace kvtier::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::SizeIs;

using Verbs = WithServer;

// The keys are in any order and under any parent, and holds and reservations are ended in pieces.
TEST_F(Verbs, AnswerAsAPageIndexDoes) {
  Start(48);
  const HostCache cache = Connect();
  const PageIndex index = Must(PageIndex::Create({.pages = 48}));
  const HostPageId first = Write(cache, Topic(-1, 1)).pages[0];
  Must(index.Publish(Must(index.Reserve(Topic(-1, 1))).keys));
  const auto numbers = [&](std::vector<HostPageId> ids) {
    for (HostPageId& id : ids) id -= first;
    return std::vector<PageId>(ids.begin(), ids.end());
  };
  std::mt19937 random(1);
  PageKeys held;
  PageKeys reserved;
  const auto take_some = [&](PageKeys& from) {
    const auto cut = from.begin() + random() % (from.size() + 1);
    PageKeys some(cut, from.end());
    from.erase(cut, from.end());
    return some;
  };
  for (int step = 0; step < 3000; ++step) {
    SCOPED_TRACE(step);
    const int topic = random() % 12;
    const int begin = random() % 4 == 0 ? random() % 6 : 0;
    PageKeys keys = Topic(topic, begin + random() % 10, begin);
    if (random() % 8 == 0) std::ranges::shuffle(keys, random);
    ASSERT_EQ(Must(cache.Lookup(keys)), index.Lookup(keys));
    switch (random() % 8) {
      case 0: {
        const std::vector<PageId> pages = index.Hold(keys);
        ASSERT_EQ(numbers(Must(cache.Hold(keys))), pages);
        held.insert(held.end(), keys.begin(), keys.begin() + pages.size());
        break;
      }
      case 1:
      case 2: {
        const auto parent = begin > 0 ? std::optional(Topic(topic, begin).back()) : std::nullopt;
        const Reservation expected = Must(index.Reserve(keys, parent));
        const HostReservation fresh = Must(cache.Reserve(keys, parent));
        ASSERT_EQ(fresh.keys, expected.keys);
        ASSERT_EQ(numbers(fresh.pages), expected.pages);
        ASSERT_EQ(fresh.positions, expected.positions);
        ASSERT_EQ(fresh.unplaced, expected.unplaced);
        ASSERT_EQ(fresh.evicted, expected.evicted);
        reserved.insert(reserved.end(), fresh.keys.begin(), fresh.keys.end());
        break;
      }
      case 3:
      case 4: {
        const PageKeys some = take_some(reserved);
        const bool written = random() % 5 > 0;
        ASSERT_OK(written ? index.Publish(some) : index.Abandon(some));
        ASSERT_OK(written ? cache.Publish(some) : cache.Abandon(some));
        break;
      }
      case 5: {
        const PageKeys some = take_some(held);
        ASSERT_OK(index.Release(some));
        ASSERT_OK(cache.Release(some));
        break;
      }
      case 6: {
        const std::vector<GroupKeys> groups = {{Topic(topic, 8)}, {Topic(11 - topic, 4), 32, 2}};
        ASSERT_OK(index.TouchGroups(groups));
        ASSERT_OK(cache.TouchGroups(groups));
        break;
      }
      default:
        index.Touch(keys);
        ASSERT_OK(cache.Touch(keys));
    }
    ASSERT_EQ(cache.stats().evictable_pages, index.stats().evictable_pages);
  }
  EXPECT_GT(cache.stats().evictions, 200);
}

TEST_F(Verbs, BadInputIsRefusedAndChangesNothing) {
  Start(8);
  const HostCache cache = Connect();
  const PageKeys keys = Topic(1, 3);
  EXPECT_TRUE(IsInvalid(cache.Reserve({keys[0], keys[0]}), {"keys[1]", "twice"}));
  EXPECT_TRUE(IsInvalid(cache.StartFetch({keys[0], keys[0]}), {"keys[1]", "twice"}));
  EXPECT_TRUE(IsInvalid(cache.TouchGroups({{keys, 0}}), {"page_size is 0"}));
  const HostReservation fresh = Must(cache.Reserve(Topic(1, 2)));
  EXPECT_TRUE(IsInvalid(cache.Publish(keys), {"keys[2]", "not reserved"}));
  EXPECT_TRUE(IsInvalid(Connect().Publish(fresh.keys), {"keys[0]", "not reserved"}));
  ASSERT_OK(cache.Publish(fresh.keys));
  ASSERT_THAT(Must(cache.Hold(keys)), SizeIs(2));
  EXPECT_TRUE(IsInvalid(cache.Release({keys[0], keys[0]}), {"keys[1]", "not held"}));
  EXPECT_EQ(HeldPages(cache), 2);
  ASSERT_OK(cache.Release(fresh.keys));
  EXPECT_EQ(HeldPages(cache), 0);

  EXPECT_TRUE(IsInvalid(cache.Page(0), {"id is 0"}));
  EXPECT_TRUE(IsInvalid(cache.Hold(PageKeys(HostCache::kMaxKeys + 1)), {"number of keys"}));
  EXPECT_TRUE(IsInvalid(cache.Lease("a", keys, absl::Hours(25)), {"25h", "24h"}));
  EXPECT_TRUE(IsInvalid(cache.Lease("", keys, absl::Hours(1)), {"name"}));
  EXPECT_TRUE(IsInvalid(HostCache::Connect(socket_, {0}), {"page_bytes is 0"}));
  EXPECT_TRUE(IsInvalid(HostCache::Connect(socket_, {1, 16, -1}), {"weight is -1"}));
  EXPECT_TRUE(IsInvalid(HostCache::Connect(socket_, {1}, {.timeout = {}}), {"timeout is 0"}));
  EXPECT_TRUE(IsInvalid(HostCache::Connect(std::string(200, 'x'), {1}), {"200 bytes"}));
  EXPECT_TRUE(Fails(HostCache::Connect(directory_ / "none", {1}), absl::StatusCode::kUnavailable,
                    {directory_ / "none"}));
}

TEST_F(Verbs, ACallMayHaveTheMostKeys) {
  Start(8);
  const HostCache cache = Connect();
  Write(cache, Topic(1, 8));
  EXPECT_EQ(Must(cache.Lookup(Topic(1, HostCache::kMaxKeys))), 8);
  EXPECT_EQ(Read(cache, Topic(1, 8)), 8);
}

TEST_F(Verbs, KeysThatFormNoChainStandAlone) {
  Start(4);
  const HostCache cache = Connect();
  const PageKeys keys = Topic(1, 4);
  const HostReservation fresh = Must(cache.ReserveEach(keys));
  Fill(cache, fresh);
  ASSERT_OK(cache.Publish({keys[1], keys[3]}));
  ASSERT_OK(cache.Abandon({keys[0]}));
  EXPECT_EQ(Must(cache.Lookup(keys)), 0);
  EXPECT_THAT(Must(cache.LookupEach(keys)), ElementsAre(false, true, false, true));
  EXPECT_THAT(Must(cache.HoldEach(keys)),
              ElementsAre(kNoHostPage, fresh.pages[1], kNoHostPage, fresh.pages[3]));

  // The last keeps none before it.
  ASSERT_OK(cache.Abandon({keys[2]}));
  ASSERT_OK(cache.Release({keys[1]}));
  const HostReservation more = Must(cache.ReserveEach(Topic(2, 4)));
  EXPECT_THAT(more.positions, ElementsAre(0, 1, 2));
  EXPECT_EQ(more.unplaced, 1);
  EXPECT_THAT(more.evicted, ElementsAre(keys[1]));
  EXPECT_EQ(BytesIn(cache, fresh.pages[3]), ContentOf(keys[3], kPageBytes));
}

TEST_F(Verbs, AnAttachmentKeepsNoMoreThanItsShareAncestorsIncluded) {
  Start(40, {.hold_share = 0.25});
  const HostCache greedy = Connect({"greedy", kPatient});
  const HostCache same = Connect({"greedy", kPatient});
  const HostCache other = Connect();
  EXPECT_EQ(Write(other, Topic(1, 12)).unplaced, 2);
  Write(other, Topic(2, 8));
  Write(other, Topic(3, 8));

  ASSERT_THAT(Must(greedy.Hold(Topic(2, 8, 7))), SizeIs(1));
  EXPECT_THAT(Must(same.Hold(Topic(3, 8, 7))), IsEmpty());
  EXPECT_THAT(Must(same.Reserve(Topic(3, 9, 8), Topic(3, 8).back())).keys, IsEmpty());
  EXPECT_THAT(Must(same.Hold(Topic(2, 8))), SizeIs(8));
  EXPECT_THAT(Must(same.Hold(Topic(3, 8))), SizeIs(2));
  EXPECT_EQ(Must(same.ReserveEach(Topic(4, 1))).unplaced, 1);
  EXPECT_EQ(HeldPages(other), 10);
  EXPECT_EQ(Read(other, Topic(1, 12)), 10);
}

TEST_F(Verbs, AncestorsThatAHeldPageGetsLaterCountAgainstTheShare) {
  Start(100, {.hold_share = 0.1});
  const HostCache cache = Connect();
  Write(cache, Topic(1, 100, 99));
  ASSERT_THAT(Must(cache.Hold(Topic(1, 100, 99))), SizeIs(1));
  for (int root = 99; root > 4; root -= 4) Write(cache, Topic(1, root + 1, root - 4));
  EXPECT_LE(HeldPages(cache), 10);
}

TEST_F(Verbs, AServerIsAStoreEvenIfItsOwnTakesNoWrites) {
  Must(OpenStore(Disk()));
  Start(8, {.stores = {Disk() + "&read_only=true"}});
  const std::shared_ptr<PageStore> store = Must(OpenStore("kvtier://" + socket_));
  for (const std::byte value : {std::byte{1}, std::byte{2}}) {
    const std::vector page(kPageBytes, value);
    std::vector<std::byte> read(kPageBytes);
    ASSERT_OK(store->Put({{"key", page}}, absl::Now() + kPatient)[0]);
    ASSERT_OK(store->Get({{"key", absl::MakeSpan(read)}}, absl::Now() + kPatient)[0]);
    EXPECT_EQ(read, page);
  }
}

TEST_F(Verbs, HoldsLastUntilTheAttachmentHasDroppedEverything) {
  Start(8);
  const HostCache other = Connect();
  std::optional<HostCache> scheduler = Connect({"engine", kPatient});
  std::optional<HostCache> worker = Connect({"engine", kPatient});
  const HostReservation fresh = Must(scheduler->Reserve(Topic(1, 8)));
  std::shared_ptr<std::byte> page = Must(worker->Page(fresh.pages[0]));
  scheduler.reset();
  worker.reset();
  absl::SleepFor(absl::Milliseconds(100));
  EXPECT_EQ(Must(other.Reserve(Topic(2, 8))).unplaced, 8);
  page.reset();
  EXPECT_TRUE(Eventually([&] { return other.stats().free_pages == 8; }));
}

TEST_F(Verbs, ALeaseKeepsAPrefixWithinTheQuotaAndOutlivesItsEngine) {
  Start(16, {.lease_share = 0.5});
  const HostCache other = Connect();
  {
    const HostCache cache = Connect();
    Write(cache, Topic(1, 6));
    Write(cache, Topic(2, 6));
    EXPECT_EQ(Must(cache.Lease("long", Topic(1, 9), absl::Hours(1))), 6);
    EXPECT_EQ(Must(cache.Lease("shared", Topic(1, 3), absl::Hours(1))), 3);
    EXPECT_EQ(Must(cache.Lease("short", Topic(2, 6), absl::Milliseconds(20))), 2);
  }
  ASSERT_TRUE(Eventually([&] { return Status().pools[0].leased_pages == 6; }));
  Write(other, Topic(3, 16));
  EXPECT_EQ(Read(other, Topic(1, 6)), 6);
  EXPECT_EQ(Read(other, Topic(2, 6)), 0);
  EXPECT_EQ(Must(other.Lease("long", {}, absl::Hours(1))), 0);
  Write(other, Topic(4, 16));
  EXPECT_EQ(Read(other, Topic(1, 6)), 3);
}

// What a router knows of an engine. It refuses a child without its parent.
class Router {
 public:
  const std::map<PageKey, std::optional<PageKey>>& Follow(const HostCache& cache) {
    const CacheEvents feed = cache.TakeEvents();
    EXPECT_EQ(feed.lost, 0);
    for (const CacheEvent& event : feed.events) {
      EXPECT_TRUE(!event.parent || pages_.contains(*event.parent));
      EXPECT_TRUE(event.kind == CacheEvent::Kind::kStored
                      ? pages_.emplace(event.key, event.parent).second
                      : pages_.erase(event.key) == 1);
    }
    return pages_;
  }

 private:
  std::map<PageKey, std::optional<PageKey>> pages_;
};

TEST_F(Verbs, AnEvictionReachesEveryEngineThatAnnouncedThePage) {
  Start(8, {.stores = {Disk()}});
  const HostCacheOptions options = {.timeout = kPatient, .max_events = 100};
  const HostCache writer = Connect(options);
  const HostCache reader = Connect(options);
  const HostCache idle = Connect(options);
  const HostCache third = Connect();
  const auto stored = [&] { return Status().stores[0].queued_pages == 0; };
  Write(third, Topic(2, 8));
  ASSERT_TRUE(Eventually(stored));
  Write(writer, Topic(1, 4));
  ASSERT_TRUE(Eventually(stored));
  Write(reader, Topic(1, 6));
  ASSERT_TRUE(Eventually(stored));
  Router of_writer;
  Router of_reader;
  EXPECT_THAT(of_writer.Follow(writer), SizeIs(4));
  EXPECT_THAT(of_reader.Follow(reader), SizeIs(6));
  ASSERT_OK(writer.Touch(Topic(1, 5)));
  ASSERT_TRUE(Eventually(stored));
  EXPECT_EQ(of_writer.Follow(writer).at(Topic(1, 5).back()), Topic(1, 4).back());

  // It is the server's own fetch that evicts.
  ASSERT_OK(Must(third.StartFetch(Topic(2, 8))).Await());
  ASSERT_EQ(Read(third, Topic(2, 8)), 8);
  EXPECT_THAT(of_writer.Follow(writer), IsEmpty());
  EXPECT_THAT(of_reader.Follow(reader), IsEmpty());
  EXPECT_THAT(idle.TakeEvents().events, IsEmpty());
}

TEST_F(Verbs, EventsThatOverflowAreCounted) {
  Start(8);
  const HostCache cache = Connect({.timeout = kPatient, .max_events = 3});
  Write(cache, Topic(1, 8));
  const CacheEvents feed = cache.TakeEvents();
  EXPECT_THAT(feed.events, SizeIs(3));
  EXPECT_EQ(feed.lost, 5);
}

TEST_F(Verbs, WhatIsPublishedIsStoredAndCanBeFetchedByTheNextServer) {
  Start(64, {.stores = {Disk()}});
  Write(Connect(), Topic(1, 40));
  Write(Connect(), Topic(2, 8, 4));
  ASSERT_OK(server_->Stop(kPatient));
  Start(64, {.stores = {Disk()}});
  const HostCache cache = Connect();
  ASSERT_EQ(Read(cache, Topic(1, 50)), 0);
  const HostFetch fetch = Must(cache.StartFetch(Topic(1, 50)));
  ASSERT_OK(fetch.Await());
  EXPECT_TRUE(fetch.done());
  EXPECT_EQ(Read(cache, Topic(1, 50)), 40);
  EXPECT_EQ(Read(cache, Topic(1, 10)), 10);

  ASSERT_OK(Must(cache.StartFetch(Topic(2, 8))).Await());
  EXPECT_EQ(Read(cache, Topic(2, 8, 4)), 0);
  ASSERT_OK(Must(cache.StartFetchEach(Topic(2, 10))).Await());
  EXPECT_EQ(Read(cache, Topic(2, 8, 4)), 4);
  const ServedPoolStatus pool = Status().pools[0];
  EXPECT_EQ(pool.requested_pages, 118);
  EXPECT_EQ(pool.store_hits, 44);
  EXPECT_EQ(pool.memory_hits, 10);

  // The fetch is still open, and its pages give way.
  EXPECT_EQ(Write(cache, Topic(3, 64)).unplaced, 0);
}

TEST_F(Verbs, ClearRemovesAllThatIsNotInUse) {
  Start(16);
  const HostCache cache = Connect();
  Write(cache, Topic(1, 4));
  Write(cache, Topic(2, 4));
  ASSERT_EQ(Must(cache.Lease("lease", Topic(2, 4), absl::Hours(1))), 4);
  ASSERT_THAT(Must(cache.Hold(Topic(1, 3))), SizeIs(3));
  const ClearedPages cleared = Must(ClearServer(socket_));
  EXPECT_EQ(cleared.removed, 5);
  EXPECT_EQ(cleared.kept, 3);
  EXPECT_EQ(Read(cache, Topic(1, 4)), 3);
  EXPECT_EQ(Read(cache, Topic(2, 4)), 0);
}

TEST_F(Verbs, ThreadsShareACacheAndNeverSeeAWrongByte) {
  Start(96, {.stores = {Disk()}});
  const HostCache caches[] = {Connect(), Connect()};
  std::atomic<int64_t> hits = 0;
  {
    std::vector<std::jthread> threads(4);
    for (int i = 0; i < 4; ++i) {
      threads[i] = std::jthread([&, i] {
        const HostCache& cache = caches[i % 2];
        std::mt19937 random(i);
        for (int request = 0; request < 100; ++request) {
          const PageKeys keys = Topic(random() % 16, 1 + random() % 16);
          Must(Must(cache.StartFetch(keys)).Await());
          hits += Read(cache, keys);
          Write(cache, keys);
          Must(cache.Touch(keys));
        }
      });
    }
  }
  EXPECT_GT(hits, 1000);
  EXPECT_TRUE(Eventually([&] { return HeldPages(caches[0]) == 0; }));
}

}  // namespace
}  // namespace kvtier::test
