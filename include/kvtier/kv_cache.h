#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "kvtier/cache_stats.h"
#include "kvtier/device_pool.h"
#include "kvtier/host_pool.h"
#include "kvtier/model_geometry.h"
#include "kvtier/page_hasher.h"
#include "kvtier/page_index.h"
#include "kvtier/page_store.h"
#include "kvtier/prefetch.h"
#include "kvtier/sequence.h"
#include "kvtier/step.h"
#include "kvtier/storage_options.h"
#include "kvtier/transfer_engine.h"

namespace kvtier {

namespace internal {
class CacheRoot;
}

// When a full page is backed up. Those of its ancestors that the host lacks go with it. If the host
// pool is no larger than the device pool, kWriteThrough and kSelective send none a second time:
// they would only push out other pages.
enum class BackupPolicy {
  kWriteThrough,  // when it is committed
  kWriteBack,     // when the device evicts it
  kSelective,     // when a second request uses it on the device
  // Shortly before the device needs its room. The tiers keep each page once, as one cache of their
  // sum, so ancestors go along only for a store, for which up to a quarter of the host is kept.
  // The host's copy of a page that was loaded is the first to leave, and in events a host page has
  // no parent. Prepare keeps about a sixteenth of the device free. Match, Pin, CatchUp, Expedite
  // and Take also free what their prompt lacks in each full group, up to half of the device. A step
  // that needs more waits for backups, and counts in CacheStats::backup_waits.
  kExclusive,
};

struct KvCacheOptions {
  // With a store, its `model` must not be empty.
  ModelIdentity identity{};
  BackupPolicy backup = BackupPolicy::kWriteThrough;
  // For both tiers, each of which evicts on its own unless `backup` is kExclusive.
  EvictionPolicy eviction = EvictionPolicy::kLearned;
  // Its observer must not call the cache or own one of its handles.
  TransferEngineOptions transfer{};
  // How many events the feed keeps for TakeEvents, up to 2^24. 0 turns it off.
  int64_t max_events = 0;
  StorageOptions storage{};
};

// One layer group's pools.
struct GroupPools {
  DevicePool device;
  HostPool host;
};

// A prefix cache over a device pool and a host pool for each layer group: tokens in, page tables
// out.
//
// Answers depend only on the calls made, never on how far a transfer has got, so ranks that make
// the same calls stay alike. With a store that still holds for the device, but what the host has
// depends on timing: ranks must then agree on each hit's length and on whether Suspend succeeded.
//
// Calls queue work and return; only Drain, Flush and a Prefetch wait for it. Bad input changes
// nothing, and nor does a Prepare, Commit or Suspend that the device refuses. Once a transfer has
// ended with an error, the device counts as failed: calls that would find or compute pages return
// that error, and handles can still be dropped.
//
// Copies share the cache, which keeps its pools and its store. Thread-safe. When the last copy and
// the last of its handles are dropped, the cache gives its queued stores one more timeout, returns
// its pages to the pools, and waits for the whole device, which CUDA forbids while any of its
// streams is being captured.
class KvCache {
 public:
  // The cache takes pages from the pools' allocators as it needs them. Each pool may have at most
  // 2^28 pages, and serves one cache. With pages of fewer than 256 tokens, a host pool that has
  // filled up keeps one page in 128 free, so that holes can merge into the runs that DMA needs.
  static absl::StatusOr<KvCache> Create(const DevicePool& device_pool, const HostPool& host_pool,
                                        const KvCacheOptions& options = {});
  // The same with pools for each of the model's groups, of that group's geometry and all of one
  // device. ModelGeometry::Split gives their sizes. The groups share the staging ring. Without a
  // store, a window's page or a snapshot is dropped once both tiers have lost the full page there.
  static absl::StatusOr<KvCache> Create(const ModelGeometry& model,
                                        absl::Span<const GroupPools> pools,
                                        const KvCacheOptions& options = {});

  // Finds and holds the longest run of whole pages that every group can serve, and that leaves at
  // least one of `tokens` to compute. Copies `tokens`, of which there are from 1 to 2^30.
  absl::StatusOr<Prefix> Match(absl::Span<const Token> tokens,
                               const RequestScope& scope = {}) const;
  // What Match would find, with no side effects. Neither asks storage.
  absl::StatusOr<Hit> Lookup(absl::Span<const Token> tokens, const RequestScope& scope = {}) const;
  // Like Match, but up to the last token: keeps what is cached now of a system prompt, say, in the
  // tiers that have it, for as long as the result lives.
  absl::StatusOr<Prefix> Pin(absl::Span<const Token> tokens, const RequestScope& scope = {}) const;

  // In place of Match, when the request is queued: fetches in the background what storage has
  // beyond the pages in memory. Without a store it is done at once.
  absl::StatusOr<Prefetch> StartPrefetch(absl::Span<const Token> tokens,
                                         const RequestScope& scope = {}) const;

  // Starts the request. It takes no page yet. FailedPrecondition if the weights version has changed
  // since the match.
  absl::StatusOr<Sequence> Begin(Prefix prefix) const;

  // Finds device pages for the whole batch and starts at most one load in each group, or answers
  // ResourceExhausted and changes nothing. Work queued on `stream` from now on may use the step's
  // pages, after Step::WaitLayer. A sequence is in one open step at a time, and may run ahead of
  // its known tokens. Refuses a stream that is being captured. `stream` is ordered behind the last
  // uses of the fresh pages, the steps that wrote the cached ones, and the sequences' last steps.
  absl::StatusOr<Step> Prepare(absl::Span<const StepItem> batch, Stream stream) const;
  // The device pages that Prepare could have now: the free ones and the evictable ones. The second
  // gives 0 for a group that the model lacks.
  int64_t available_pages() const { return available_pages(0); }
  int64_t available_pages(int group) const;
  // How many of those the batch would take in each group. It fits if none is more than there are.
  absl::StatusOr<std::vector<int64_t>> PagesNeeded(absl::Span<const StepItem> batch) const;
  // Appends `tokens[i]` to `sequences[i]`: what a decode step has sampled.
  absl::Status Append(absl::Span<const Sequence* const> sequences,
                      absl::Span<const Token> tokens) const;

  // From now on, matches find only pages computed under `version`. The others count as free at
  // once, and leave as their room is needed. Sequences that have begun keep their pages and may go
  // on, but nothing more of theirs is cached.
  absl::Status SetWeightsVersion(const std::string& version) const;
  // Removes the tier's pages, without backing them up, except those that a handle holds or that are
  // being stored.
  absl::Status Clear(Tier tier) const;
  // Blocks until the transfers, stores and fetches queued so far have ended, or returns
  // DeadlineExceeded. It does not wait for a fetch that waits at the quota.
  absl::Status Drain(absl::Duration timeout = absl::InfiniteDuration()) const;
  // Backs up every cached page that only the device has, and blocks until the stores have all that
  // the device has, and what the host could not store earlier: call it before an engine stops. With
  // a store the host may be of any size. Otherwise says what was left out: ResourceExhausted if the
  // host had no room, Unavailable if a store refused pages, or DeadlineExceeded. It can be called
  // again. A slow store of a stack gets half of `timeout`, and then the others go on without it. A
  // store that is too small evicts, which Flush cannot see.
  absl::Status Flush(absl::Duration timeout = absl::InfiniteDuration()) const;

  CacheStats stats() const;
  // Empties the feed of events.
  CacheEvents TakeEvents() const;

  const ModelGeometry& model() const;
  absl::Span<const GroupPools> pools() const;
  // The first group's.
  const DevicePool& device_pool() const;
  const HostPool& host_pool() const;

 private:
  friend struct internal::Access;
  explicit KvCache(std::shared_ptr<internal::CacheRoot> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<internal::CacheRoot> impl_;
};

}  // namespace kvtier
