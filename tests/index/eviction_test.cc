#include <deque>
#include <numeric>

#include "eviction_workloads.h"
#include "kvtier/page_index.h"
#include "support/real_trace.h"
#include "support/status_matchers.h"

namespace kvtier::test {
namespace {

using Keys = std::vector<PageKey>;

// How far below LRU the default may fall.
constexpr double kSlack = 0.004;

struct Outcome {
  double hit_ratio = 0;
  // Of the pages that were handed out.
  double mean_run_length = 0;
  Keys evicted;
};

// A request ends when `overlap` more have begun.
Outcome Replay(const PagedWorkload& workload, int64_t capacity, size_t overlap = 0) {
  const PageIndex index =
      Must(PageIndex::Create({.pages = capacity, .page_size = workload.page_size}));
  Outcome outcome;
  std::deque<Keys> running;
  int64_t hits = 0;
  double written = 0;
  double runs = 0;
  for (const std::vector<int>& pages : workload.requests) {
    Keys& keys = running.emplace_back(KeysOf(pages));
    const size_t found = index.Hold(keys).size();
    hits += static_cast<int64_t>(found);
    const Reservation fresh = Must(index.Reserve(keys));
    Must(index.Publish(fresh.keys));
    keys.resize(found + index.Hold(absl::MakeSpan(keys).subspan(found)).size());
    if (!fresh.evicted.empty()) outcome.evicted.push_back(fresh.evicted.front());
    const PageId* ids = fresh.pages.data();
    for (size_t i = 0, n = fresh.pages.size(); i < n; ++i, ++written) {
      runs += i == 0 || ids[i] != ids[i - 1] + 1;
    }
    if (running.size() > overlap) {
      index.Touch(running.front());
      Must(index.Release(running.front()));
      running.pop_front();
    }
  }
  outcome.hit_ratio = workload.HitRatio(hits);
  outcome.mean_run_length = written / runs;
  return outcome;
}

double GainOverLru(const PagedWorkload& workload, int64_t cache_tokens) {
  const int64_t capacity = cache_tokens / workload.page_size;
  return Replay(workload, capacity).hit_ratio - ReferenceLruHitRatio(workload, capacity);
}

Keys Chain(int first, int count) {
  std::vector<int> pages(count);
  std::iota(pages.begin(), pages.end(), first);
  return KeysOf(pages);
}

void Write(const PageIndex& index, const Keys& keys) {
  Must(index.Publish(Must(index.Reserve(keys)).keys));
}

void Use(const PageIndex& index, const Keys& keys) {
  Write(index, keys);
  index.Touch(keys);
}

class LearnedEviction : public ::testing::TestWithParam<int> {
 protected:
  // Gains `gain` in a cache of `tight` tokens. With large pages, which are quick to replay, it also
  // loses nothing in much smaller and larger ones.
  static void ExpectGain(const Workload& workload, int64_t tight, double gain) {
    const PagedWorkload paged(workload, GetParam());
    EXPECT_GE(GainOverLru(paged, tight), gain);
    if (GetParam() < 512) return;
    for (const int64_t tokens : {tight / 4, tight * 2, tight * 4, tight * 8}) {
      EXPECT_GE(GainOverLru(paged, tokens), -kSlack) << tokens << " tokens";
    }
  }
};

INSTANTIATE_TEST_SUITE_P(PageSize, LearnedEviction, ::testing::Values(16, 512),
                         ::testing::PrintToStringParamName());

TEST_P(LearnedEviction, BeatsLruOnChats) { ExpectGain(Chats(2500, 1, 100), 80'000, 0.03); }

TEST_P(LearnedEviction, BeatsLruOnAgentLoops) {
  ExpectGain(AgentLoops(1500, 2, 30, 0.3), 70'000, 0.1);
}

TEST_P(LearnedEviction, BeatsLruOnSharedDocuments) {
  ExpectGain(SharedDocuments(2000, 3, 300), 120'000, 0.04);
}

TEST_P(LearnedEviction, KeepsPartOfARepeatedScanThatDoesNotFit) {
  ExpectGain(RepeatedScan(1500, 4, 80), 160'000, 0.25);
}

TEST_P(LearnedEviction, IsNotFlushedByOneOffScans) {
  ExpectGain(WithOneOffScans(Chats(1500, 5, 50), 6), 250'000, 0.02);
}

TEST_P(LearnedEviction, FollowsAChangeOfWorkload) {
  ExpectGain(OneAfterAnother({SharedDocuments(700, 7, 200), AgentLoops(700, 8, 30, 0.3),
                              RepeatedScan(700, 9, 50), Chats(700, 10, 40)}),
             100'000, 0.04);
}

TEST_P(LearnedEviction, StaysWithLruBeforeItHasLearned) {
  for (const Workload& workload :
       {Chats(200, 11, 15), AgentLoops(200, 12, 8, 1), SharedDocuments(200, 13, 40)}) {
    const PagedWorkload paged(workload, GetParam());
    for (const int64_t tokens : {20'000, 60'000}) EXPECT_GE(GainOverLru(paged, tokens), -kSlack);
  }
}

TEST(Eviction, EqualCallsEvictEqualPages) {
  const PagedWorkload workload(Chats(2000, 14, 100), 512);
  const Keys evicted = Replay(workload, 1000, 3).evicted;
  EXPECT_GT(evicted.size(), 500);
  EXPECT_TRUE(evicted == Replay(workload, 1000, 3).evicted);
}

TEST(Eviction, FreedPagesComeInRuns) {
  EXPECT_GE(Replay(PagedWorkload(Chats(1200, 15, 100), 16), 10'000).mean_run_length, 16);
}

TEST(Eviction, BeatsLruWhileMostAgentsAreRunning) {
  const PagedWorkload workload(WithOneOffScans(AgentLoops(3000, 16, 24, 0.05), 17), 512);
  EXPECT_GE(Replay(workload, 300, 20).hit_ratio, ReferenceLruHitRatio(workload, 300) + 0.01);
}

TEST(Eviction, PagesOfARunningRequestOutliveUsedOnesButNotForEver) {
  const PageIndex index = Must(PageIndex::Create({.pages = 40}));
  const Keys unreported = Chain(0, 4);
  Write(index, unreported);
  for (int i = 1; i <= 10; ++i) Use(index, Chain(4 * i, 4));
  EXPECT_EQ(index.Lookup(unreported), 4);
  Use(index, Chain(100, 4));
  EXPECT_EQ(index.Lookup(unreported), 0);
}

TEST(Eviction, KeepsAHotPrefixWhileTheHistoryOverflows) {
  const PageIndex index = Must(PageIndex::Create({.pages = 20'000}));
  const Keys hot = Chain(0, 3);
  Use(index, hot);
  for (int i = 1; i <= 30'000; ++i) {
    Use(index, Chain(10 + i, 1));
    if (i % 1000 != 0) continue;
    ASSERT_EQ(index.Lookup(hot), 3) << i;
    Use(index, hot);
  }
}

TEST(Eviction, MeetsItsTargetsOnTheConversationTrace) {
  if (!RealTrace()) GTEST_SKIP() << kNoRealTrace;
  const Workload trace = ReadTrace(*RealTrace());
  ASSERT_FALSE(trace.empty());
  const PagedWorkload workload(trace, 512);
  struct Target {
    int64_t pages;
    double lru;
    double least;
  };
  for (const auto& [pages, lru, least] : {Target{1000, .0459, .075},
                                          {2000, .0564, .100},
                                          {5000, .1209, .165},
                                          {10'000, .2193, .236},
                                          {20'000, .2995, .2995 - kSlack},
                                          {50'000, .3632, .3632 - kSlack}}) {
    EXPECT_NEAR(ReferenceLruHitRatio(workload, pages), lru, 0.0001) << pages << " pages";
    EXPECT_GE(Replay(workload, pages).hit_ratio, least) << pages << " pages";
  }
}

}  // namespace
}  // namespace kvtier::test
