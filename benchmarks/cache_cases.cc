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
constexpr Rounds kManyRounds = {.warm_up = 3, .measured = 41};

// A cache with default options whose tiers are full, after requests of 512 to 32,768 tokens.
class FullCache {
 public:
  // `fills` is how many times over the requests fill the host.
  // `with_tails` adds a window and a recurrent group.
  FullCache(int64_t host_pages, double fills, int64_t device_pages = kDevicePages,
            bool with_tails = false)
      : cache_(Create(device_pages, host_pages, with_tails)) {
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
      while (const int64_t count = sequence.next_step_tokens()) {
        Must(Must(cache_.Prepare({{sequence, count}}, Stream())).Commit(Stream()));
      }
    });
    Must(cache_.Drain());
    return seconds;
  }

  // Every page is new, so each tier evicts and inserts one for each.
  double ServeMiss() { return Serve(NewTokens(kRequestTokens)); }

 private:
  static KvCache Create(int64_t device_pages, int64_t host_pages, bool with_tails) {
    const KvGeometry geometry = Must(KvGeometry::Mha({.layers = 1,
                                                      .kv_heads = 1,
                                                      .head_dim = 1,
                                                      .dtype = DType::kFloat8E4M3,
                                                      .page_size = kPageSize}));
    const Device device = Must(Device::Open("cpu"));
    std::vector<LayerGroup> groups;
    std::vector<GroupPools> pools;
    const auto add = [&](LayerGroup group, int64_t on_device, int64_t on_host) {
      const DevicePool pool =
          Must(DevicePool::Create(device, group.geometry, {.pages = on_device}));
      pools.push_back({pool, Must(HostPool::Create(pool, {.pages = on_host}))});
      groups.push_back(std::move(group));
    };
    add({geometry}, device_pages, host_pages);
    if (with_tails) {
      add({geometry, GroupKind::kWindow, 1024}, device_pages / 4, host_pages / 16);
      add({Must(KvGeometry::FromPlanes({{0, 32}}, DType::kFloat32, kPageSize)),
           GroupKind::kRecurrent},
          device_pages / 1024, host_pages / 1024);
    }
    return Must(KvCache::Create(Must(ModelGeometry::Create(groups)), pools,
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
  const auto [ours, hashing] = Compare([&] { return full.ServeMiss(); }, hash, kManyRounds);
  return {.value = ours * 1e3, .baseline = hashing * 1e3, .unit = "ms"};
}

Result Groups(Context& /*context*/) {
  FullCache mixed(4 * kDevicePages, 10, kDevicePages, /*with_tails=*/true);
  FullCache plain(4 * kDevicePages, 10);
  const auto [with_groups, with_one] =
      Compare([&] { return mixed.ServeMiss(); }, [&] { return plain.ServeMiss(); }, kManyRounds);
  return {.value = with_groups * 1e3, .baseline = with_one * 1e3, .unit = "ms"};
}

Result Scale(Context& /*context*/) {
  FullCache large(10 * kMillion, 1.1);
  FullCache small(kMillion, 1.1);
  const auto [with_large, with_small] =
      Compare([&] { return large.ServeMiss(); }, [&] { return small.ServeMiss(); }, kManyRounds);
  constexpr double kNanosecondsPerPage = 1e9 * kPageSize / kRequestTokens;
  return {.value = with_large * kNanosecondsPerPage,
          .baseline = with_small * kNanosecondsPerPage,
          .unit = "ns/page"};
}

// Running requests that have computed all their tokens.
class Batch {
 public:
  Batch(FullCache& full, int64_t rows, int64_t tokens) : cache_(full.cache()) {
    sequences_.reserve(rows);
    for (int64_t row = 0; row < rows; ++row) {
      const Sequence& sequence =
          sequences_.emplace_back(Must(cache_.Begin(Must(cache_.Match(full.NewTokens(tokens))))));
      Must(Must(cache_.Prepare({{sequence, tokens}}, Stream())).Commit(Stream()));
      items_.emplace_back(sequence, 1);
    }
    Must(cache_.Drain());
  }

  const std::vector<Sequence>& sequences() const { return sequences_; }
  // One token for each.
  Step Prepare() const { return Must(cache_.Prepare(items_, Stream())); }

 private:
  const KvCache& cache_;
  std::vector<Sequence> sequences_;
  std::vector<StepItem> items_;
};

// A sample is the mean of as many steps as a page has tokens, so every row takes and fills a page.
// With `staggered` they do so in turn, and every step starts a backup.
Result DecodeStep(bool staggered) {
  constexpr int64_t kRows = 256;
  constexpr int64_t kWidth = 4096 / kPageSize + kManyRounds.warm_up + kManyRounds.measured + 1;
  FullCache full(8 * kDevicePages, 2, /*device_pages=*/4 * kDevicePages);
  const Batch batch(full, kRows, 4096);
  for (int64_t row = 0; staggered && row < kRows; ++row) {
    Must(batch.sequences()[row].Truncate(4096 - row % kPageSize));
  }
  std::vector<PageId> tables(kRows * kWidth);
  const auto decode = [&] {
    double seconds = 0;
    for (int i = 0; i < kPageSize; ++i) {
      const std::vector<Token> tokens = full.NewTokens(kRows);
      for (int row = 0; row < kRows; ++row) Must(batch.sequences()[row].Append({tokens[row]}));
      seconds += Seconds([&] {
        const Step step = batch.Prepare();
        Must(step.FillPageTables(absl::MakeSpan(tables), step.max_pages()));
        Must(step.Commit(Stream()));
      });
      Must(full.cache().Drain());
    }
    return seconds / kPageSize;
  };
  const auto copy = [&] {
    std::vector<std::vector<PageId>> rows;
    for (const Sequence& sequence : batch.sequences()) rows.push_back(sequence.pages());
    const auto copy_rows = [&] {
      for (int i = 0; i < kPageSize; ++i) {
        PageId* out = tables.data();
        for (const std::vector<PageId>& row : rows) out = std::copy(row.begin(), row.end(), out);
      }
    };
    return Seconds(copy_rows) / kPageSize;
  };
  const auto [ours, copying] = Compare(decode, copy, kManyRounds);
  return {.value = ours * 1e6, .baseline = copying * 1e6, .unit = "us"};
}

Result DropStep(Context& /*context*/) {
  FullCache large_cache(kDevicePages, 2);
  FullCache small_cache(kDevicePages, 2);
  const Batch large(large_cache, 10'240, kPageSize);
  const Batch small(small_cache, 1'024, kPageSize);
  const auto drop = [](const Batch& batch) {
    Step step = batch.Prepare();
    return Seconds([&] { step = Step(); });
  };
  const auto [with_large, with_small] =
      Compare([&] { return drop(large); }, [&] { return drop(small); }, kManyRounds);
  return {.value = with_large * 1e6, .baseline = with_small * 1e6, .unit = "us"};
}

// Each cache is filled anew, since only the first change finds it full.
Result WeightsVersion(Context& /*context*/) {
  const auto change = [](int64_t host_pages) {
    const FullCache full(host_pages, 1.1);
    return Seconds([&] { Must(full.cache().SetWeightsVersion("next")); });
  };
  const auto [with_large, with_small] =
      Compare([&] { return change(2 * kMillion); }, [&] { return change(kMillion / 5); });
  return {.value = with_large * 1e6, .baseline = with_small * 1e6, .unit = "us"};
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

const bool cache_registered = Register([](Suite& suite) {
  suite.Add("cache/request", RatioAtMost(2.5), Needs::kNothing, Request);
  suite.Add("cache/groups", RatioAtMost(2), Needs::kNothing, Groups);
  suite.Add("cache/scale", RatioAtMost(1.5), Needs::kNothing, Scale);
  suite.Add("cache/decode_step", RatioAtMost(10), Needs::kNothing,
            [](Context&) { return DecodeStep(false); });
  suite.Add("cache/decode_step/staggered", {}, Needs::kNothing,
            [](Context&) { return DecodeStep(true); });
  suite.Add("cache/drop_step", RatioAtMost(13), Needs::kNothing, DropStep);
  suite.Add("cache/weights_version", RatioAtMost(2), Needs::kNothing, WeightsVersion);
  suite.Add("cache/metadata", ValueAtMost(256), Needs::kNothing, Metadata);
});

}  // namespace
}  // namespace kvtier::bench
