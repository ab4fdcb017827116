#include "replay/replay.h"

#include <algorithm>
#include <chrono>

#include "common/errors.h"
#include "kvtier/stores.h"
#include "replay/progress.h"
#include "replay/stand_in_model.h"
#include "replay/timeline.h"

namespace kvtier::tools::replay {
namespace {

constexpr int64_t kDefaultHostRatio = 4;

// By default, room for the longest prompts of real traces, or for few enough chats that both tiers
// get hits. A large model gets less, but always room for one chat.
absl::StatusOr<int64_t> DevicePages(const Options& options, const KvGeometry& geometry) {
  if (options.device_size.given()) {
    return At("--device-size", options.device_size.InPages(geometry.page_bytes()));
  }
  const auto pages_for = [&](int64_t tokens) {
    return (tokens + geometry.page_size() - 1) / geometry.page_size();
  };
  const int64_t wanted = pages_for(options.workload.trace.empty() ? 8 * kChatTokens : 256 << 10);
  return std::clamp(kGiB / geometry.page_bytes(), pages_for(kChatTokens), wanted);
}

absl::StatusOr<KvCache> CreateCache(const Options& options, const Device& device,
                                    const KvGeometry& geometry, int64_t device_pages,
                                    const KvCacheOptions& cache_options) {
  HostPoolOptions host{.bytes = options.host_size.bytes, .pages = options.host_size.pages};
  if (options.host_size.given()) {
    RETURN_IF_ERROR(At("--host-size", options.host_size.InPages(geometry.page_bytes()).status()));
  } else {
    host.ratio = kDefaultHostRatio;
  }
  ASSIGN_OR_RETURN(
      const DevicePool device_pool,
      At("the device pool", DevicePool::Create(device, geometry, {.pages = device_pages})));
  ASSIGN_OR_RETURN(const HostPool host_pool,
                   At("the host pool", HostPool::Create(device_pool, host)));
  return KvCache::Create(device_pool, host_pool, cache_options);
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

// Where a Corruption's byte is.
absl::StatusOr<std::byte*> FindHostByte(const HostPool& pool, int64_t byte) {
  const KvGeometry& geometry = pool.geometry();
  const int64_t page = byte / geometry.page_bytes();
  if (page >= pool.pages()) {
    return BadInput("--corrupt: byte ", byte, " is past the host pool's ",
                    pool.pages() * geometry.page_bytes(), " bytes of KV");
  }
  int64_t offset = byte % geometry.page_bytes();
  size_t plane = 0;
  for (; offset >= geometry.planes()[plane].page_bytes; ++plane) {
    offset -= geometry.planes()[plane].page_bytes;
  }
  const int64_t row_bytes = geometry.planes()[plane].page_bytes / geometry.page_size();
  return pool.planes()[plane].At(page, offset / row_bytes) + offset % row_bytes;
}

absl::Status Play(const Options& options, const KvCache& cache, const Workload& workload,
                  Engine& engine, Timeline* timeline) {
  std::byte* victim = nullptr;
  if (options.corruption) {
    ASSIGN_OR_RETURN(victim, FindHostByte(cache.host_pool(), options.corruption->byte));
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

absl::StatusOr<ReplayResult> Replay(const Options& options, const KvGeometry& geometry) {
  ASSIGN_OR_RETURN(const int64_t device_pages, DevicePages(options, geometry));
  const int64_t chat_tokens = std::min(device_pages, kChatTokens) * geometry.page_size();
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
                      .eviction = cache_options.eviction};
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
                     CreateCache(options, device, geometry, device_pages, cache_options));
    ASSIGN_OR_RETURN(StandInModel model,
                     StandInModel::Create(cache.device_pool(), stream, timeline.get()));
    Engine engine(cache, *workload, model, stream, options.concurrency,
                  /*prefetches=*/!options.stores.empty());

    const auto start = std::chrono::steady_clock::now();
    RETURN_IF_ERROR(Play(options, cache, *workload, engine, timeline.get()));
    result.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    ASSIGN_OR_RETURN(result.checks, model.ReadCounts());
    result.engine = engine.counts();
    result.cache = cache.stats();
  }
  if (timeline) RETURN_IF_ERROR(timeline->Finish());
  return result;
}

}  // namespace kvtier::tools::replay
