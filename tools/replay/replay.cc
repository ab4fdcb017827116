#include "replay/replay.h"

#include <algorithm>
#include <chrono>

#include "common/errors.h"
#include "common/output.h"
#include "kvtier/stores.h"
#include "replay/pool_sizes.h"
#include "replay/progress.h"
#include "replay/stand_in_model.h"
#include "replay/timeline.h"

namespace kvtier::tools::replay {
namespace {

constexpr int64_t kDefaultHostRatio = 4;

// Under --packed, a group that cannot be packed stays plain, unless that is so for all.
absl::StatusOr<std::vector<HostLayout>> HostLayouts(const Options& options, const Model& model) {
  const absl::Span<const LayerGroup> groups = model.geometry.groups();
  std::vector<HostLayout> layouts(groups.size(), HostLayout::kPageMajor);
  if (!options.packed) return layouts;
  const auto packs = [](const LayerGroup& group) { return PackedPageBytes(group.geometry).ok(); };
  for (size_t i = 0; i < groups.size(); ++i) {
    const absl::Status refusal = PackedPageBytes(groups[i].geometry).status();
    if (refusal.ok()) {
      layouts[i] = HostLayout::kPacked;
    } else if (std::ranges::any_of(groups, packs)) {
      Complain(absl::StrCat("warning: --packed leaves group ", i, " plain: ", refusal.message()));
    } else {
      return BadInput("--packed: ", refusal.message());
    }
  }
  return layouts;
}

// Fills in the sizes that `result` reports, given its device_pages.
absl::StatusOr<KvCache> CreateCache(const Options& options, const Device& device,
                                    const Model& model, const KvCacheOptions& cache_options,
                                    ReplayResult& result) {
  ASSIGN_OR_RETURN(const std::vector<int64_t> on_device,
                   At("--device-size",
                      DivideDevice(options, model, result.device_pages, result.sequence_tokens)));
  if (options.host_size.given()) {
    ASSIGN_OR_RETURN(result.host_pages,
                     At("--host-size", options.host_size.InPages(model.page_bytes())));
  } else {
    // Enough for as many states too, where the device's came on top of its pages.
    const int64_t states =
        options.device_size.pages > 0 && on_device.size() > 1 ? on_device.back() : 0;
    result.host_pages = kDefaultHostRatio *
                        (result.device_pages + states * model.state_bytes() / model.page_bytes());
  }
  ASSIGN_OR_RETURN(const std::vector<int64_t> on_host,
                   At("--host-size", DivideHost(model, result.host_pages, result.sequence_tokens)));

  ASSIGN_OR_RETURN(const std::vector<HostLayout> layouts, HostLayouts(options, model));
  // A lone pool takes its bytes as they were given, and fits its padding into them.
  const int64_t lone_bytes = on_host.size() == 1 ? options.host_size.bytes : 0;
  std::vector<GroupPools> pools;
  for (size_t i = 0; i < on_host.size(); ++i) {
    const KvGeometry& geometry = model.geometry.groups()[i].geometry;
    ASSIGN_OR_RETURN(
        const DevicePool device_pool,
        At("the device pool", DevicePool::Create(device, geometry, {.pages = on_device[i]})));
    const HostPoolOptions host{
        .bytes = lone_bytes, .pages = lone_bytes > 0 ? 0 : on_host[i], .layout = layouts[i]};
    ASSIGN_OR_RETURN(const HostPool host_pool,
                     At("the host pool", HostPool::Create(device_pool, host)));
    pools.push_back({device_pool, host_pool});
    result.group_pages.push_back({device_pool.pages(), host_pool.pages()});
  }
  if (pools.size() == 1) result.host_pages = pools[0].host.pages();
  return KvCache::Create(model.geometry, pools, cache_options);
}

// Null if there are no URLs.
absl::StatusOr<std::shared_ptr<PageStore>> OpenStores(const std::vector<std::string>& urls) {
  std::vector<std::shared_ptr<PageStore>> stores;
  for (const std::string& url : urls) {
    ASSIGN_OR_RETURN(stores.emplace_back(), At("--store", OpenStore(url)));
  }
  if (stores.size() > 1) return At("--store", StackStores(std::move(stores)));
  return stores.empty() ? nullptr : stores.front();
}

std::byte* FindByte(const HostPool& pool, int64_t byte) {
  const KvGeometry& geometry = pool.geometry();
  const int64_t page = byte / geometry.page_bytes();
  int64_t offset = byte % geometry.page_bytes();
  size_t plane = 0;
  for (; offset >= geometry.planes()[plane].page_bytes; ++plane) {
    offset -= geometry.planes()[plane].page_bytes;
  }
  if (!geometry.planes()[plane].token_rows) return pool.planes()[plane].At(page) + offset;
  const int64_t row_bytes = geometry.planes()[plane].page_bytes / geometry.page_size();
  return pool.planes()[plane].At(page, offset / row_bytes) + offset % row_bytes;
}

// Where a Corruption's byte is.
absl::StatusOr<std::byte*> FindHostByte(const KvCache& cache, int64_t byte) {
  int64_t start = 0;
  for (const GroupPools& pools : cache.pools()) {
    const int64_t bytes = pools.host.pages() * pools.host.geometry().page_bytes();
    if (byte < start + bytes) return FindByte(pools.host, byte - start);
    start += bytes;
  }
  return BadInput("--corrupt: byte ", byte, " is past the host pool's ", start, " bytes of KV");
}

absl::Status Play(const Options& options, const KvCache& cache, const Workload& workload,
                  Engine& engine, Timeline* timeline) {
  std::byte* victim = nullptr;
  if (options.corruption) {
    ASSIGN_OR_RETURN(victim, FindHostByte(cache, options.corruption->byte));
  }
  for (Progress progress;;) {
    ASSIGN_OR_RETURN(const bool more, engine.Advance());
    if (!more) return engine.Drain();
    const int64_t finished = engine.counts().finished_requests;
    if (victim != nullptr && finished >= options.corruption->after_requests) {
      RETURN_IF_ERROR(engine.Drain());
      *std::exchange(victim, nullptr) ^= std::byte{1};
    }
    if (timeline != nullptr) RETURN_IF_ERROR(timeline->Flush());
    progress.Update(workload.fraction_done(), finished);
  }
}

}  // namespace

int64_t ReplayResult::mismatched_pages() const {
  int64_t pages = 0;
  for (const CheckCounts& group : checks) pages += static_cast<int64_t>(group.mismatched_pages);
  return pages;
}

absl::StatusOr<ReplayResult> Replay(const Options& options, const Model& model) {
  ASSIGN_OR_RETURN(const int64_t device_pages, DevicePages(options, model));
  const int64_t chat_tokens = std::min(device_pages, kChatTokens) * model.geometry.page_size();
  ASSIGN_OR_RETURN(const std::unique_ptr<Workload> workload,
                   OpenWorkload(options.workload, chat_tokens));
  ASSIGN_OR_RETURN(const Device device, At("--device", Device::Open(options.device)));
  ASSIGN_OR_RETURN(const OwnedStream stream, device.CreateStream());

  KvCacheOptions cache_options{
      .identity = {.model = options.model, .ranks = static_cast<int>(options.ranks)},
      .backup = options.backup};
  cache_options.eviction = options.eviction.value_or(cache_options.eviction);
  ASSIGN_OR_RETURN(cache_options.storage.store, OpenStores(options.stores));
  ReplayResult result{.workload = workload->name(),
                      .device = device.name(),
                      .device_description = device.description(),
                      .eviction = cache_options.eviction,
                      .device_pages = device_pages};
  ASSIGN_OR_RETURN(result.sequence_tokens, SequenceTokens(options, model, *workload));
  if (device.is_cuda()) {
    ASSIGN_OR_RETURN(result.ceiling, MeasureLinkCeiling(device, stream));
  }

  std::unique_ptr<Timeline> timeline;
  if (!options.timeline.empty()) {
    const std::string title =
        absl::StrCat(result.workload, ", ", options.model, ", ", device.name());
    ASSIGN_OR_RETURN(timeline, Timeline::Create(options.timeline, title, device, stream));
    cache_options.transfer.observer = [&](const TransferReport& report) {
      timeline->AddTransfer(report);
    };
  }

  // The observer's last call has been made only once the cache is gone.
  {
    ASSIGN_OR_RETURN(const KvCache cache,
                     CreateCache(options, device, model, cache_options, result));
    ASSIGN_OR_RETURN(StandInModel stand_in, StandInModel::Create(cache, stream, timeline.get()));
    Engine engine(cache, *workload, stand_in, stream, options.concurrency,
                  /*prefetches=*/!options.stores.empty());

    const auto start = std::chrono::steady_clock::now();
    RETURN_IF_ERROR(Play(options, cache, *workload, engine, timeline.get()));
    result.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    ASSIGN_OR_RETURN(result.checks, stand_in.ReadCounts());
    result.notes = workload->notes();
    result.engine = engine.counts();
    result.cache = cache.stats();
  }
  if (timeline) RETURN_IF_ERROR(timeline->Finish());
  return result;
}

}  // namespace kvtier::tools::replay
