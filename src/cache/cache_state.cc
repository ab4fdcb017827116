#include "cache/cache_state.h"

#include <utility>

namespace kvtier::internal {

CacheState::CacheState(Parts parts, const KvCacheOptions& options)
    : engine(std::move(parts.engine)),
      ops(std::move(parts.ops)),
      backend(*Access::Impl(ops.device())),
      backup_gate(std::move(parts.backup_gate)),
      load_gate(std::move(parts.load_gate)),
      page_size(engine.device_pool().geometry().page_size()),
      backup_policy(options.backup),
      identity(options.identity),
      hasher(parts.hasher),
      feed(options.max_events),
      device(Tier::kDevice, engine.device_pool(), std::move(parts.device_table), feed),
      host(Tier::kHost, engine.host_pool(), std::move(parts.host_table), feed) {}

EventPtr CacheState::RecordOrWait(Stream stream) {
  absl::Status status = backend.CheckNotCapturing(stream);
  if (status.ok()) {
    if (auto event = backend.Record(stream, Timing::kUntimed); event.ok()) return *std::move(event);
    status = backend.Synchronize(stream);
  }
  // Pages whose last use is unknown must not be handed out again.
  if (!status.ok()) monitor->Fail(status);
  return nullptr;
}

}  // namespace kvtier::internal
