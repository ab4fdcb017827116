// Keys, PageIndex and KvCache.

#include <algorithm>
#include <set>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"
#include "kvtier/cache_stats.h"
#include "kvtier/kv_cache.h"
#include "kvtier/page_hasher.h"
#include "kvtier/page_index.h"
#include "kvtier/page_key.h"
#include "kvtier/prefetch.h"
#include "kvtier/sequence.h"
#include "kvtier/step.h"
#include "program.h"

namespace release {
namespace {

using Keys = std::vector<PageKey>;

// Pages of 4 tokens and 256 bytes.
KvGeometry SmallPages() { return Must(KvGeometry::Mha({2, 1, 8, 0, DType::kBFloat16, 4})); }

KvCache NewCache(const KvCacheOptions& options = {}, int64_t device_pages = 16) {
  const DevicePool gpu =
      Must(DevicePool::Create(Must(Device::Open("cpu")), SmallPages(), {.pages = device_pages}));
  return Must(KvCache::Create(gpu, Must(HostPool::Create(gpu, {.pages = 32})), options));
}

Sequence Run(const KvCache& cache, const std::vector<Token>& prompt) {
  return Serve(cache, Must(cache.Match(prompt)), prompt);
}

void Hashing() {
  const PageHasher hasher = Must(PageHasher::Create({"model", "v1", 1, 2, 3}, SmallPages()));
  const PageHasher named = Must(PageHasher::Create(
      {.model = "model", .weights_version = "v1", .rank = 1, .ranks = 2, .first_layer = 3},
      SmallPages()));
  const RequestScope scope = {"adapter", "salt", {Media{"image", 5, 2}}};
  const Keys keys = Must(hasher.Keys(Count(0, 13), scope));
  CHECK(keys == Must(named.Keys(Count(0, 12),
                                {.adapter = "adapter",
                                 .salt = "salt",
                                 .media = {{.digest = "image", .position = 5, .tokens = 2}}})));
  CHECK(keys.size() == 3 && keys != Must(hasher.Keys(Count(0, 13))));
  Keys grown = {keys[0]};
  Must(hasher.Extend(Count(0, 13), scope, grown));
  CHECK(grown == keys && Must(hasher.KeysFromDigests({"a", "b"})).size() == 2);

  const PageKey low = {{0x0a}};
  const PageKey high = {.bytes = {0xb0}};
  static_assert(PageKey::kBytes == 32 && sizeof(low.bytes) == 32 && sizeof(Token) == 4);
  CHECK(low < high && low != high && low.ToHex() == "0a" + std::string(62, '0'));
  static_assert(std::is_default_constructible_v<absl::Hash<PageKey>>);
}

void Indexing(const PageIndexOptions& options) {
  const PageIndex index = Must(PageIndex::Create(options));
  Keys keys(6);
  for (int i = 0; i < 6; ++i) keys[i].bytes[0] = i + 1;
  const Keys head = {keys[0], keys[1]};

  const Reservation first = Must(index.Reserve(head));
  CHECK(first.keys == head && first.pages.size() == 2 && first.evicted.empty());
  CHECK(index.Lookup(keys) == 0);
  Must(index.Publish(first.keys));
  index.Touch(head);
  CHECK(index.Lookup(keys) == 2 && index.Hold(keys) == first.pages);

  const Reservation rest = Must(index.Reserve(keys));
  CHECK(rest.positions == std::vector<int64_t>{2, 3} && rest.unplaced == 2);
  Must(index.Abandon(rest.keys));
  Must(index.Publish(Must(index.Reserve({keys[2]}, keys[1])).keys));
  Must(index.Release(head));
  CHECK(!index.Release(head).ok());
  CHECK(index.Evict(1) == Keys{keys[2]});

  const PageIndexStats stats = index.stats();
  CHECK(stats.pages == 4 && stats.free_pages == 2);
  CHECK(stats.evictable_pages == 2 && stats.evictions == 1);
  CHECK(Must(index.Reserve({keys[3], keys[4], keys[5]})).evicted == Keys{keys[1]});
}

void Tiers(EvictionPolicy eviction) {
  const KvCache cache = NewCache({.identity = {.model = "model"},
                                  .backup = BackupPolicy::kWriteThrough,
                                  .eviction = eviction,
                                  .transfer = {.staging_bytes = kMiB},
                                  .max_events = 100,
                                  .storage = {}},
                                 4);
  CHECK(cache.device_pool().pages() == 4 && cache.host_pool().pages() == 32);
  CHECK(cache.available_pages() == 4);
  const std::vector<Token> prompt = Count(0, 13);
  CHECK(Run(cache, prompt).hit() == Hit{});
  CHECK(Run(cache, prompt).hit() == Hit{12, 0, 0});
  CHECK(Run(cache, Count(100, 16)).cached_tokens() == 0);
  const Hit hit = Must(cache.Lookup(prompt));
  CHECK(hit == Hit{.device_tokens = 0, .host_tokens = 12, .storage_tokens = 0});
  CHECK(hit.tokens() == 12 && Must(cache.Lookup(prompt, {.salt = "other"})).tokens() == 0);
  CHECK(Must(cache.Match(prompt, {.adapter = "other"})).cached_tokens() == 0);
  CHECK(Run(cache, prompt).hit() == hit);
  Must(cache.Drain());

  const CacheStats stats = cache.stats();
  CHECK(stats.requests == 4 && stats.input_tokens == 55 && stats.dropped_backups == 0);
  const TierStats& device = stats.device;
  CHECK(device.pages == 4 && device.free_pages == 1 && device.evictable_pages == 3);
  CHECK(device.cached_pages == 3 && device.hit_tokens == 12 && device.evictions == 7);
  CHECK(stats.host.cached_pages == 7 && stats.host.hit_tokens == 12);
  CHECK(stats.storage.stored_pages == 0 && stats.transfers.load.bytes() == 3 * 256);
  const LatencyHistogram& loads = stats.load_latency;
  CHECK(loads.count() == 1 && loads.sum > absl::ZeroDuration() && stats.backup_latency.count() > 0);
  CHECK(loads.counts.size() == LatencyHistogram::kBuckets);

  // A router's picture of the cache.
  const PageHasher hasher = Must(PageHasher::Create({.model = "model"}, SmallPages()));
  const Keys keys = Must(hasher.Keys(prompt));
  const CacheEvents feed = cache.TakeEvents();
  std::set<PageKey> on_device, on_host;
  for (const CacheEvent& event : feed.events) {
    std::set<PageKey>& tier = event.tier == Tier::kDevice ? on_device : on_host;
    if (event.kind == CacheEvent::Kind::kStored) tier.insert(event.key);
    if (event.kind == CacheEvent::Kind::kRemoved) tier.erase(event.key);
    CHECK(event.key != keys[0] || !event.parent);
    CHECK(event.key != keys[1] || event.parent == keys[0]);
  }
  CHECK(on_device == std::set(keys.begin(), keys.end()) && on_host.size() == 7);
  CHECK(feed.lost == 0 && cache.TakeEvents().events.empty());
}

void BackupPolicies() {
  const std::vector<Token> prompt = Count(0, 13);
  const KvCache back = NewCache({{"model"}, BackupPolicy::kWriteBack, EvictionPolicy::kLru}, 4);
  Run(back, prompt);
  Run(back, Count(100, 16));
  CHECK(Run(back, prompt).hit() == Hit{0, 12, 0});

  const KvCache selective = NewCache({.backup = BackupPolicy::kSelective}, 4);
  Run(selective, prompt);
  Run(selective, prompt);
  Run(selective, Count(100, 16));
  CHECK(Run(selective, prompt).hit() == Hit{0, 12, 0});
  CHECK(Must(selective.Lookup(Count(100, 16))).host_tokens == 0);
}

void Prefixes() {
  const DevicePool gpu =
      Must(DevicePool::Create(Must(Device::Open("cpu")), SmallPages(), {.pages = 16}));
  const KvCache cache = Must(KvCache::Create(gpu, Must(HostPool::Create(gpu, {.ratio = 2}))));
  const std::vector<Token> prompt = Count(0, 12);
  Run(cache, prompt);

  Prefix prefix;
  CHECK(prefix.cached_tokens() == 0);
  prefix = Must(cache.Match(prompt));
  CHECK(prefix.hit() == Hit{8, 0, 0});
  Must(prefix.Truncate(7));
  CHECK(Serve(cache, std::move(prefix), prompt).cached_tokens() == 4);

  Prefetch prefetch;
  prefetch = Must(cache.StartPrefetch(prompt));
  CHECK(prefetch.done() && Must(prefetch.Take(absl::ZeroDuration())).cached_tokens() == 8);
  CHECK(absl::IsFailedPrecondition(prefetch.Take(absl::ZeroDuration()).status()));

  Must(cache.Drain(absl::Minutes(1)));
  {
    const Prefix pinned = Must(cache.Pin(Count(0, 4)));
    CHECK(pinned.cached_tokens() == 4 && Must(cache.Pin(prompt, {.salt = "s"})).hit() == Hit{});
    Must(cache.Clear(Tier::kDevice));
    CHECK(Must(cache.Lookup(prompt)) == Hit{4, 4, 0});
    Must(cache.Clear(Tier::kHost));
    CHECK(Must(cache.Lookup(prompt)) == Hit{4, 0, 0});
  }
  Prefix stale = Must(cache.Match(prompt));
  Must(cache.SetWeightsVersion("v2"));
  CHECK(absl::IsFailedPrecondition(cache.Begin(std::move(stale)).status()));
  CHECK(Run(cache, prompt).cached_tokens() == 0 && Run(cache, prompt).cached_tokens() == 8);
}

void Steps() {
  const KvCache cache = NewCache();
  const OwnedStream stream = Must(cache.device_pool().device().CreateStream());
  const Sequence one = Must(cache.Begin(Must(cache.Match(Count(0, 6)))));
  Sequence two;
  two = Must(cache.Begin(Must(cache.Match(Count(100, 2)))));
  CHECK(absl::IsResourceExhausted(cache.Prepare({{one, 100}}, stream).status()));
  Must(cache.Prepare({{one, 6}}, stream));  // dropped, and so abandoned
  CHECK(one.computed_tokens() == 0 && one.known_tokens() == 6);

  std::vector<StepItem> batch = {StepItem(one, 6)};
  batch.emplace_back(two, 2);
  CHECK(batch[1].sequence == &two && batch[1].tokens == 2);
  Step step;
  step = Must(cache.Prepare(batch, stream));
  CHECK(step.rows() == 2 && step.tokens() == 8 && step.max_pages() == 2 && step.total_pages() == 3);
  using Ints = std::vector<int32_t>;
  Ints tables(6), offsets(3), pages(3), lengths(3), slots(9);
  std::vector<int64_t> wide_slots(9);
  Must(step.FillPageTables(absl::MakeSpan(tables), 3, -7));
  Must(step.FillPageTablesCsr(absl::MakeSpan(offsets), absl::MakeSpan(pages)));
  Must(step.FillLengths(absl::MakeSpan(lengths)));
  Must(step.FillSlots(absl::MakeSpan(slots)));
  Must(step.FillSlots(absl::MakeSpan(wide_slots)));
  Must(step.Wait(stream));
  CHECK(absl::IsFailedPrecondition(one.Suspend()));
  Must(step.Commit(stream));
  CHECK(absl::IsFailedPrecondition(step.Commit(stream)));

  const PageId a = one.pages().at(0), b = one.pages().at(1), c = two.pages().at(0);
  CHECK(tables == Ints{a, b, -7, c, -7, -7} && lengths == Ints{6, 2, 0});
  CHECK(offsets == Ints{0, 2, 3} && pages == Ints{a, b, c});
  CHECK(slots ==
        Ints{4 * a, 4 * a + 1, 4 * a + 2, 4 * a + 3, 4 * b, 4 * b + 1, 4 * c, 4 * c + 1, -1});
  CHECK(std::equal(slots.begin(), slots.end(), wide_slots.begin()));
  Must(cache.device_pool().device().Synchronize());
}

void Sequences() {
  const KvCache cache = NewCache();
  const auto advance = [&](const Sequence& sequence, int64_t tokens) {
    const Step step = Must(cache.Prepare({{sequence, tokens}}, Stream()));
    Must(step.Wait(Stream()));
    Must(step.Commit(Stream()));
    Must(cache.device_pool().device().Synchronize());
  };
  const auto first_row = [&](PageId page) {
    const std::byte* row = cache.device_pool().planes()[3].At(page);
    return std::vector(row, row + 16);
  };
  const Sequence sequence = Run(cache, Count(0, 6));
  const std::vector<std::byte> partial = first_row(sequence.pages()[1]);

  const Sequence fork = Must(sequence.Fork());
  CHECK(fork.pages() == sequence.pages());
  Must(fork.Append({6, 7, 8}));
  advance(fork, 3);
  CHECK(fork.pages()[0] == sequence.pages()[0] && fork.pages()[1] != sequence.pages()[1]);
  CHECK(first_row(fork.pages()[1]) == partial && Must(cache.Lookup(Count(0, 9))).tokens() == 8);
  Must(fork.Truncate(7));
  CHECK(fork.computed_tokens() == 7 && fork.known_tokens() == 7);

  Must(sequence.Suspend());
  CHECK(sequence.pages().empty());
  Run(cache, Count(100, 4 * static_cast<int>(cache.available_pages())));
  advance(sequence, 0);
  CHECK(sequence.computed_tokens() == 6 && first_row(sequence.pages().at(1)) == partial);
  Must(sequence.status());
}

}  // namespace

void UseKeysAndIndex() {
  Hashing();
  Indexing({.pages = 4, .page_size = 256, .eviction = EvictionPolicy::kLearned});
  Indexing({4, 256, EvictionPolicy::kLru});
}

void UseCache() {
  Tiers(EvictionPolicy::kLearned);
  Tiers(EvictionPolicy::kLru);
  BackupPolicies();
  Prefixes();
  Steps();
  Sequences();
}

}  // namespace release
