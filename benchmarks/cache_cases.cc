#include <malloc.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "harness.h"
#include "kvtier/kv_cache.h"

// KvCache's bookkeeping, on the CPU device. Pages are tiny, since no case here times their bytes.
namespace kvtier::bench {
namespace {

constexpr int kPageSize = 16;
constexpr int64_t kRequestTokens = 100'000;
constexpr int64_t kDevicePages = 32'768;
constexpr int64_t kMillion = 1'000'000;
constexpr Rounds kRounds = {.warm_up = 3, .measured = 41};

// A cache with default options whose tiers are full, after requests of 512 to 32,768 tokens.
class FullCache {
 public:
  // `fills` is how many times over the requests fill the host.
  FullCache(int64_t host_pages, double fills) : cache_(Create(host_pages)) {
    for (int64_t pages = 0; pages < host_pages * fills;) {
      const std::vector<Token> tokens = NewTokens(512 + random_() % (32'768 - 511));
      Serve(tokens);
      pages += tokens.size() / kPageSize;
    }
    Require(cache_.stats().host.evictions > 0, "the cache is not full");
  }

  const KvCache& cache() const { return cache_; }

  std::vector<Token> NewTokens(int64_t count) {
    std::vector<Token> tokens(count);
    FillRandom(tokens.data(), count * sizeof(Token), random_());
    return tokens;
  }

  // The caller's seconds to match, prepare, commit and release.
  double Serve(const std::vector<Token>& tokens) {
    const double seconds = Seconds([&] {
      const Sequence sequence = Must(cache_.Begin(Must(cache_.Match(tokens))));
      Require(sequence.cached_tokens() == 0, "new tokens were a hit");
      Must(Must(cache_.Prepare({{sequence, std::ssize(tokens)}}, Stream())).Commit(Stream()));
    });
    Must(cache_.Drain());
    return seconds;
  }

  // Every page is new, so each tier evicts and inserts one for each.
  double ServeMiss() { return Serve(NewTokens(kRequestTokens)); }

 private:
  static KvCache Create(int64_t host_pages) {
    const KvGeometry geometry = Must(KvGeometry::Mha({.layers = 1,
                                                      .kv_heads = 1,
                                                      .head_dim = 1,
                                                      .dtype = DType::kFloat8E4M3,
                                                      .page_size = kPageSize}));
    const DevicePool pool =
        Must(DevicePool::Create(Must(Device::Open("cpu")), geometry, {.pages = kDevicePages}));
    return Must(KvCache::Create(pool, Must(HostPool::Create(pool, {.pages = host_pages})),
                                {.transfer = {.staging_bytes = kMiB}}));
  }

  const KvCache cache_;
  std::mt19937_64 random_;
};

Result Request(Context& /*context*/) {
  FullCache full(4 * kDevicePages, 10);
  const PageHasher hasher = Must(PageHasher::Create({}, full.cache().device_pool().geometry()));
  const auto hash = [&] {
    const std::vector<Token> tokens = full.NewTokens(kRequestTokens);
    return Seconds([&] { Must(hasher.Keys(tokens)); });
  };
  const auto [ours, hashing] = Compare([&] { return full.ServeMiss(); }, hash, kRounds);
  return {.value = ours * 1e3, .baseline = hashing * 1e3, .unit = "ms"};
}

Result Scale(Context& /*context*/) {
  FullCache large(10 * kMillion, 1.1);
  FullCache small(kMillion, 1.1);
  const auto [with_large, with_small] =
      Compare([&] { return large.ServeMiss(); }, [&] { return small.ServeMiss(); }, kRounds);
  constexpr double kNanosecondsPerPage = 1e9 * kPageSize / kRequestTokens;
  return {.value = with_large * kNanosecondsPerPage,
          .baseline = with_small * kNanosecondsPerPage,
          .unit = "ns/page"};
}

int64_t ResidentBytes() {
  malloc_trim(0);
  int64_t mapped = 0;
  int64_t resident = 0;
  if (!(std::ifstream("/proc/self/statm") >> mapped >> resident)) throw Skip("no /proc/self/statm");
  return resident * sysconf(_SC_PAGESIZE);
}

// All that the process gains, but for the pages themselves.
Result Metadata(Context& /*context*/) {
  const int64_t before = ResidentBytes();
  const FullCache full(kMillion, 5);
  const KvCache& cache = full.cache();
  const double bytes =
      ResidentBytes() - before - cache.device_pool().bytes() - cache.host_pool().bytes();
  const CacheStats stats = cache.stats();
  return {.value = bytes / (stats.device.cached_pages + stats.host.cached_pages), .unit = "B/page"};
}

const bool registered = Register([](Suite& suite) {
  suite.Add("cache/request", RatioAtMost(2.5), Needs::kNothing, Request);
  suite.Add("cache/scale", RatioAtMost(1.5), Needs::kNothing, Scale);
  suite.Add("cache/metadata", ValueAtMost(256), Needs::kNothing, Metadata);
});

}  // namespace
}  // namespace kvtier::bench
