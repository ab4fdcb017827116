#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "cache/stand_in.h"

// Mooncake's conversation trace, under LRU, against the figures of an independent simulator.
namespace kvtier::test {
namespace {

constexpr int64_t kBlockTokens = 512;

struct TracedRequest {
  int64_t tokens = 0;
  std::vector<Token> blocks;
};

// Each line's numbers are the time, the input and output lengths, and the block ids.
std::vector<TracedRequest> ReadTrace() {
  const char* path = std::getenv("KVTIER_TRACE");
  std::ifstream file(path != nullptr ? path : "../shared/traces/conversation_trace.jsonl");
  std::vector<TracedRequest> trace;
  for (std::string line; std::getline(file, line);) {
    std::vector<Token> numbers;
    for (const absl::string_view word : absl::StrSplit(line, absl::ByAnyChar(" ,[]}"))) {
      if (Token number = 0; absl::SimpleAtoi(word, &number)) numbers.push_back(number);
    }
    trace.push_back({numbers.at(1), {numbers.begin() + 3, numbers.end()}});
  }
  return trace;
}

// Replays at one token for every `shrink` of the trace's, with one byte for each.
CacheStats Replay(absl::Span<const TracedRequest> trace, int shrink, int page_size,
                  int64_t device_pages, int64_t host_pages, EvictionPolicy eviction) {
  const Device device = Must(Device::Open("cpu"));
  const KvGeometry geometry =
      Must(KvGeometry::FromPlanes({{0, page_size, true}}, DType::kFloat8E4M3, page_size));
  const DevicePool pool = Must(DevicePool::Create(device, geometry, {.pages = device_pages}));
  const KvCache cache =
      Must(KvCache::Create(pool, Must(HostPool::Create(pool, {.pages = host_pages})),
                           {.eviction = eviction, .transfer = {.staging_bytes = kMiB}}));
  Tokens tokens;
  for (const TracedRequest& request : trace) {
    tokens.clear();
    for (const Token block : request.blocks)
      tokens.insert(tokens.end(), kBlockTokens / shrink, block);
    // A partial page stays partial.
    const int64_t whole = request.tokens / shrink;
    tokens.resize(whole + (request.tokens % shrink != 0 && whole % page_size == 0 ? 1 : 0));
    const Sequence sequence = Must(cache.Begin(Must(cache.Match(tokens))));
    const int64_t left = std::ssize(tokens) - sequence.cached_tokens();
    Must(Must(cache.Prepare({{sequence, left}}, Stream())).Commit(Stream()));
  }
  Must(cache.Drain());
  return cache.stats();
}

class ConversationTrace : public ::testing::Test {
 protected:
  void SetUp() override {
    if (trace_.empty()) GTEST_SKIP() << "set KVTIER_TRACE to Mooncake's conversation_trace.jsonl";
  }

  const std::vector<TracedRequest> trace_ = ReadTrace();
};

TEST_F(ConversationTrace, LruGivesTheSimulatorsHitsInEachTier) {
  constexpr double kInputTokens = 144793823;
  constexpr int kShrink = 128;
  const std::pair<int64_t, double> ratios[] = {{2000, .0564}, {10000, .2193}};
  for (const auto& [host_pages, ratio] : ratios) {
    const CacheStats stats =
        Replay(trace_, kShrink, kBlockTokens / kShrink, 500, host_pages, EvictionPolicy::kLru);
    const double device_hits = stats.device.hit_tokens * kShrink;
    const double host_hits = stats.host.hit_tokens * kShrink;
    EXPECT_NEAR((device_hits + host_hits) / kInputTokens, ratio, 0.001) << host_pages;
    EXPECT_NEAR(device_hits / kInputTokens, 6228480 / kInputTokens, 0.001);
    EXPECT_EQ(stats.dropped_backups, 0);
  }
}

// 16 GiB and 80 GiB of an eighth of a 70B model, in pages of 16 tokens.
TEST_F(ConversationTrace, HostRunsStayLongAsTheCacheEvictsAndRefills) {
  const CacheStats stats = Replay(absl::MakeSpan(trace_).subspan(0, 2000), 16, 1, 26214, 131072,
                                  EvictionPolicy::kLearned);
  EXPECT_GT(stats.host.evictions, 5 * 131072);
  EXPECT_GE(stats.transfers.backup.mean_run_pages, 32);
  EXPECT_GE(stats.transfers.load.mean_run_pages, 32);
}

}  // namespace
}  // namespace kvtier::test
