#include <array>
#include <filesystem>
#include <iostream>
#include <random>

#include "cache/stand_in.h"
#include "index/eviction_workloads.h"
#include "support/real_trace.h"

// Long runs of traffic. The trace's figures come from a simulator that shares no code with kvtier.
namespace kvtier::test {
namespace {

constexpr int64_t kBlockTokens = 512;

Tokens TokensOf(const Prompt& prompt) {
  Tokens tokens;
  for (const Passage& passage : prompt) {
    tokens.insert(tokens.end(), passage.tokens, static_cast<Token>(passage.id));
  }
  return tokens;
}

// Pages of 16 bytes, since only the bookkeeping matters here.
KvCache MakeTinyCache(int page_size, int64_t device_pages, int64_t host_pages,
                      EvictionPolicy eviction, BackupPolicy backup = BackupPolicy::kWriteThrough) {
  const KvGeometry geometry = Must(KvGeometry::FromPlanes({{0, 16}}, DType::kBFloat16, page_size));
  const DevicePool pool =
      Must(DevicePool::Create(Must(Device::Open("cpu")), geometry, {.pages = device_pages}));
  return Must(KvCache::Create(
      pool, Must(HostPool::Create(pool, {.pages = host_pages})),
      {.backup = backup, .eviction = eviction, .transfer = {.staging_bytes = kMiB}}));
}

Sequence Prefill(const KvCache& cache, const Tokens& tokens) {
  Sequence sequence = Must(cache.Begin(Must(cache.Match(tokens))));
  const int64_t left = std::ssize(tokens) - sequence.cached_tokens();
  Must(Must(cache.Prepare({{sequence, left}}, Stream())).Commit(Stream()));
  return sequence;
}

TEST(ConversationTrace, LruGivesTheSimulatorsHitsInEachTier) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "too slow under a sanitizer";
#endif
  if (!RealTrace()) GTEST_SKIP() << kNoRealTrace;
  const Workload trace = ReadTrace(*RealTrace());
  const KvCache cache = MakeTinyCache(kBlockTokens, 500, 10000, EvictionPolicy::kLru);
  for (const Prompt& prompt : trace) Prefill(cache, TokensOf(prompt));
  const CacheStats stats = cache.stats();
  EXPECT_EQ(stats.input_tokens, 144793823);
  EXPECT_EQ(stats.device.hit_tokens, 6228480);
  EXPECT_EQ(stats.host.hit_tokens, 25518080);
  EXPECT_EQ(stats.dropped_backups, 0);
}

// How far the hit ratio of two exclusive tiers falls short of that of one pool of their sum.
double LossOfTwoTiers(const Workload& workload, int page_size, int64_t device, int64_t host,
                      EvictionPolicy eviction = EvictionPolicy::kLearned) {
  const auto hit_ratio = [&](const KvCache& cache) {
    for (const Prompt& prompt : workload) Prefill(cache, TokensOf(prompt));
    const CacheStats stats = cache.stats();
    return static_cast<double>(stats.device.hit_tokens + stats.host.hit_tokens) /
           static_cast<double>(stats.input_tokens);
  };
  const double one = hit_ratio(MakeTinyCache(page_size, device + host, 1, eviction));
  const double two =
      hit_ratio(MakeTinyCache(page_size, device, host, eviction, BackupPolicy::kExclusive));
  std::cout << device << " + " << host << " pages: " << two << ", and " << one << " in one pool\n";
  return one - two;
}

class ExclusiveTiers : public ::testing::Test {
  void SetUp() override {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    GTEST_SKIP() << "too slow under a sanitizer";
#endif
  }
};

TEST_F(ExclusiveTiers, HitAsOnePoolOnTheConversationTrace) {
  if (!RealTrace()) GTEST_SKIP() << kNoRealTrace;
  EXPECT_LE(LossOfTwoTiers(ReadTrace(*RealTrace()), kBlockTokens, 1000, 1000), 0.015);
}

TEST_F(ExclusiveTiers, HitAsOnePoolOnTheAgentTrace) {
  if (!RealTrace()) GTEST_SKIP() << kNoRealTrace;
  const Workload trace =
      ReadTrace(std::filesystem::path(*RealTrace()).replace_filename("agent_trace.jsonl"));
  if (trace.empty()) GTEST_SKIP() << "no agent_trace.jsonl beside KVTIER_TRACE";
  for (const int64_t host : {1000, 2000}) {
    EXPECT_LE(LossOfTwoTiers(trace, kBlockTokens, 1000, host), 0.04);
  }
}

TEST_F(ExclusiveTiers, HitAsOnePoolOnGeneratedTraffic) {
  for (const Workload& workload : {Chats(1000, 1, 30), AgentLoops(1000, 2, 24, 0.5),
                                   WithOneOffScans(SharedDocuments(1000, 3, 200), 4)}) {
    for (const EvictionPolicy eviction : {EvictionPolicy::kLearned, EvictionPolicy::kLru}) {
      EXPECT_LE(LossOfTwoTiers(workload, 256, 300, 300, eviction), 0.04);
    }
  }
}

// Four requests run at a time. Each has a prompt of up to 600 pages, and generates 8 more.
TEST(HostRuns, StayLongAsTheCacheEvictsAndRefillsBetweenDecodeSteps) {
  constexpr int64_t kHostPages = 32768;
  const KvCache cache = MakeTinyCache(1, 4096, kHostPages, EvictionPolicy::kLearned);
  std::mt19937 random(1);
  std::array<Sequence, 4> running;
  for (int topic = 0; cache.stats().host.evictions < 12 * kHostPages; ++topic) {
    running[topic % running.size()] = Prefill(cache, Text(topic, 1 + random() % 600));
    std::vector<StepItem> batch;
    for (const Sequence& sequence : running) {
      if (sequence.Append({0, 0}).ok()) batch.emplace_back(sequence, 1);
    }
    for (int step = 0; step < 2; ++step)
      Must(Must(cache.Prepare(batch, Stream())).Commit(Stream()));
  }
  EXPECT_GE(cache.stats().transfers.backup.mean_run_pages, 20);
}

}  // namespace
}  // namespace kvtier::test
