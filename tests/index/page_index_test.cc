#include "kvtier/page_index.h"

#include <cstring>
#include <list>
#include <map>
#include <random>
#include <set>

#include "support/status_matchers.h"

namespace kvtier::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Keys = std::vector<PageKey>;

PageKey Key(int64_t number) {
  PageKey key;
  std::memcpy(key.bytes.data(), &number, sizeof number);
  return key;
}

Keys Chain(int64_t first, int count) {
  Keys keys;
  for (int i = 0; i < count; ++i) keys.push_back(Key(first + i));
  return keys;
}

PageIndex Lru(int64_t pages) {
  return Must(PageIndex::Create({.pages = pages, .eviction = EvictionPolicy::kLru}));
}

// Runs one request and returns its hits.
int64_t Serve(const PageIndex& index, absl::Span<const PageKey> keys) {
  const size_t hits = index.Hold(keys).size();
  Must(index.Publish(Must(index.Reserve(keys)).keys));
  index.Touch(keys);
  Must(index.Release(keys.first(hits)));
  return hits;
}

// A path of up to 12 pages in a tree with three branches at each page.
Keys RandomPath(std::mt19937& random) {
  Keys keys;
  int64_t node = 0;
  for (int left = 1 + random() % 12; left > 0; --left) {
    node = node * 4 + (random() % 4 == 0 ? 1 + random() % 3 : 1);
    keys.push_back(Key(node));
  }
  return keys;
}

TEST(PageIndex, ReservedKeysAreNoHitsUntilPublished) {
  const PageIndex index = Lru(8);
  const Keys keys = Chain(0, 3);
  EXPECT_THAT(Must(index.Reserve(keys)).pages, ElementsAre(0, 1, 2));
  EXPECT_EQ(index.Lookup(keys), 0);
  EXPECT_THAT(Must(index.Reserve(Chain(0, 4))).positions, ElementsAre(3));
  ASSERT_OK(index.Publish({keys[0], keys[2]}));
  EXPECT_THAT(index.Hold(keys), ElementsAre(0));
  ASSERT_OK(index.Publish({keys[1]}));
  EXPECT_THAT(index.Hold(keys), ElementsAre(0, 1, 2));
}

TEST(PageIndex, AHeldPageKeepsItsAncestors) {
  const PageIndex index = Lru(4);
  Serve(index, Chain(0, 4));
  index.Hold({Key(2)});
  EXPECT_EQ(index.stats().evictable_pages, 1);
  const Reservation fresh = Must(index.Reserve(Chain(10, 3)));
  EXPECT_THAT(fresh.evicted, ElementsAre(Key(3)));
  EXPECT_THAT(fresh.keys, ElementsAre(Key(10)));
  EXPECT_EQ(fresh.unplaced, 2);
}

TEST(PageIndex, ReservingUnderAParentKeepsAndLinksIt) {
  const PageIndex index = Lru(3);
  Serve(index, Chain(0, 2));
  Serve(index, Chain(10, 1));
  EXPECT_THAT(Must(index.Reserve({Key(2)}, Key(1))).evicted, ElementsAre(Key(10)));
  ASSERT_OK(index.Publish({Key(2)}));
  EXPECT_THAT(index.Evict(99), ElementsAre(Key(2), Key(1), Key(0)));
}

TEST(PageIndex, AParentThatComesLateStillOutlastsItsDescendants) {
  const PageIndex index = Lru(4);
  ASSERT_OK(index.Publish(Must(index.Reserve(Chain(1, 2), Key(0))).keys));
  ASSERT_OK(index.Publish(Must(index.Reserve(Chain(0, 3))).keys));
  // A list in another order makes no cycle.
  Must(index.Reserve({Key(2), Key(0)}));
  index.Hold(Chain(1, 2));
  EXPECT_THAT(index.Evict(1), IsEmpty());
  ASSERT_OK(index.Release(Chain(1, 2)));
  EXPECT_THAT(index.Evict(3), ElementsAre(Key(2), Key(1), Key(0)));
}

TEST(PageIndex, AnAbandonedPageIsNeverAHitAndCanBeWrittenAgain) {
  const PageIndex index = Lru(4);
  const Keys keys = Chain(0, 4);
  Must(index.Reserve(keys));
  ASSERT_OK(index.Publish({keys[0], keys[2]}));
  ASSERT_OK(index.Abandon({keys[1], keys[3]}));
  EXPECT_EQ(index.Lookup(keys), 1);
  EXPECT_EQ(index.stats().free_pages, 1);
  const Reservation again = Must(index.Reserve(keys));
  EXPECT_THAT(again.positions, ElementsAre(1, 3));
  ASSERT_OK(index.Publish(again.keys));
  EXPECT_EQ(index.Lookup(keys), 4);
}

TEST(PageIndex, LookingUpRefreshesNothing) {
  const PageIndex index = Lru(2);
  Serve(index, {Key(1)});
  Serve(index, {Key(2)});
  EXPECT_EQ(index.Lookup({Key(1)}), 1);
  EXPECT_THAT(index.Evict(1), ElementsAre(Key(1)));
}

TEST(PageIndex, BadInputIsNamedAndChangesNothing) {
  EXPECT_TRUE(IsInvalid(PageIndex::Create({.pages = 0}), {"pages is 0"}));
  EXPECT_TRUE(IsInvalid(PageIndex::Create({.pages = int64_t{1} << 40}), {"pages", "268435456"}));
  EXPECT_TRUE(IsInvalid(PageIndex::Create({.pages = 1, .page_size = 0}), {"page_size"}));
  const PageIndex index = Lru(2);
  Serve(index, {Key(1)});
  EXPECT_TRUE(IsInvalid(index.Reserve({Key(2), Key(2)}), {"keys[1]", "twice"}));
  ASSERT_EQ(index.Hold({Key(1)}).size(), 1);
  EXPECT_TRUE(IsInvalid(index.Release({Key(1), Key(1)}), {"keys[1]", "not held"}));
  Must(index.Reserve({Key(2)}));
  EXPECT_TRUE(IsInvalid(index.Publish({Key(2), Key(1)}), {"keys[1]", "not reserved"}));
  EXPECT_TRUE(IsInvalid(index.Abandon({Key(2), Key(9)}), {"keys[1]", "not reserved"}));
  EXPECT_THAT(index.Evict(2), IsEmpty());
  EXPECT_OK(index.Release({Key(1)}));
  EXPECT_OK(index.Abandon({Key(2)}));
  EXPECT_THAT(index.Evict(2), ElementsAre(Key(1)));
}

TEST(PageIndex, LruAgreesWithAPlainList) {
  constexpr int kPages = 40;
  const PageIndex index = Lru(kPages);
  std::list<PageKey> newest_first;
  std::mt19937 random(1);
  for (int request = 0; request < 2000; ++request) {
    const Keys keys = RandomPath(random);
    int64_t hits = 0;
    for (auto key = keys.rbegin(); key != keys.rend(); ++key) {
      hits = newest_first.remove(*key) == 1 ? hits + 1 : 0;
      newest_first.push_front(*key);
    }
    if (newest_first.size() > kPages) newest_first.resize(kPages);
    ASSERT_EQ(Serve(index, keys), hits) << "request " << request;
  }
}

TEST(PageIndex, FindsExactlyWhatItHasNotEvictedAfterLongChurn) {
  const PageIndex index = Lru(2048);
  std::set<PageKey> present;
  for (int64_t first = 0; first < 100000; first += 100) {
    const Reservation fresh = Must(index.Reserve(Chain(first, 100)));
    ASSERT_OK(index.Publish(fresh.keys));
    present.insert(fresh.keys.begin(), fresh.keys.end());
    for (const PageKey& key : fresh.evicted) {
      ASSERT_EQ(index.Lookup({key}), 0);
      ASSERT_EQ(present.erase(key), 1);
    }
    if (first % 2000 != 0) continue;
    for (const PageKey& key : present) ASSERT_EQ(index.Lookup({key}), 1);
  }
  EXPECT_EQ(index.stats().free_pages, 2048 / 128);
}

TEST(PageIndex, OverlappingRequestsNeverSeeAWrongPageUnderAnyPolicy) {
  struct Request {
    Keys keys;
    std::vector<PageId> held;
    Reservation fresh;
  };
  for (const EvictionPolicy policy : {EvictionPolicy::kLearned, EvictionPolicy::kLru}) {
    const PageIndex index = Must(PageIndex::Create({.pages = 30, .eviction = policy}));
    std::mt19937 random(2);
    std::map<PageId, PageKey> contents;
    std::map<PageKey, std::optional<PageKey>> parent_of_published;
    std::vector<Request> running(4);
    const auto finish = [&](const Request& request) {
      for (size_t i = 0; i < request.held.size(); ++i) {
        ASSERT_EQ(contents[request.held[i]], request.keys[i]);
      }
      for (size_t i = 0; i < request.fresh.keys.size(); ++i) {
        const PageKey& key = request.fresh.keys[i];
        const bool written = random() % 8 != 0;
        contents[request.fresh.pages[i]] = written ? key : Key(-1);
        ASSERT_OK(written ? index.Publish({key}) : index.Abandon({key}));
        if (!written) continue;
        const int64_t at = request.fresh.positions[i];
        parent_of_published[key] = at == 0 ? std::nullopt : std::optional(request.keys[at - 1]);
      }
      index.Touch(request.keys);
      ASSERT_OK(index.Release(absl::MakeSpan(request.keys).first(request.held.size())));
    };
    for (int turn = 0; turn < 3000 && !HasFailure(); ++turn) {
      Request& request = running[random() % running.size()];
      finish(request);
      request.keys = RandomPath(random);
      request.held = index.Hold(request.keys);
      request.fresh = Must(index.Reserve(request.keys));
      for (const PageId page : request.fresh.pages) contents[page] = Key(-1);
      for (const PageKey& victim : request.fresh.evicted) {
        ASSERT_EQ(parent_of_published.erase(victim), 1);
        for (const auto& [key, parent] : parent_of_published) ASSERT_TRUE(parent != victim);
      }
    }
    for (const Request& request : running) finish(request);
    EXPECT_EQ(index.Evict(30).size(), parent_of_published.size());
    EXPECT_EQ(index.stats().free_pages, 30);
  }
}

}  // namespace
}  // namespace kvtier::test
