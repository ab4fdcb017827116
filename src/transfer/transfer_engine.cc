#include "kvtier/transfer_engine.h"

#include <limits>
#include <utility>

#include "core/access.h"
#include "core/status.h"
#include "host_pool/host_pool_state.h"
#include "runtime/packed_format.h"
#include "transfer/lane.h"
#include "transfer/shared_lanes.h"
#include "transfer/tuning.h"

namespace kvtier {

using internal::CheckRange;

namespace internal {

// Members go in reverse order: the lanes' memory waits for the device, then the completion thread
// makes its last reports, and only then are the pools let go.
struct SharedLanes {
  std::vector<PoolPair> pools;
  std::unique_ptr<Completions> completions;
  std::unique_ptr<Lane> backups;
  std::unique_ptr<Lane> loads;
};

struct EngineState {
  std::shared_ptr<SharedLanes> lanes;
  const DevicePool& device_pool;
  const HostPool& host_pool;
  Topology topology;
};

}  // namespace internal

namespace {

absl::Status CheckForPackedPool(const TransferEngineOptions& options) {
  if (options.path == CopyPath::kDirect) {
    return internal::InvalidArgument("path is kDirect, but a packed host pool needs a kernel");
  }
  // Each staging buffer must hold a segment.
  constexpr int kStages = internal::kLoadStages + internal::kBackupStages;
  return CheckRange("staging_bytes for a packed host pool", options.staging_bytes,
                    int64_t{kStages} * internal::packed::kSegmentBytes, kGiB);
}

absl::StatusOr<Transfer> Submit(const internal::EngineState& engine,
                                const internal::TransferRequest& request, Stream stream) {
  internal::Lane& lane =
      request.direction == Direction::kLoad ? *engine.lanes->loads : *engine.lanes->backups;
  internal::Tenancy* const tenancy = internal::StateOf(engine.host_pool).tenancy;
  if (tenancy == nullptr) return lane.Submit(engine.topology, request, stream);
  KVTIER_ASSIGN_OR_RETURN(const auto term, tenancy->Enter());
  KVTIER_ASSIGN_OR_RETURN(Transfer transfer,
                          lane.Submit(engine.topology.During(*term), request, stream));
  if (const auto& state = internal::Access::Impl(transfer)) {
    state->OnEnd([kept_until_the_end = term](const absl::Status&) {});
  }
  return transfer;
}

}  // namespace

absl::StatusOr<std::vector<TransferEngine>> internal::CreateEngines(
    std::vector<PoolPair> pools, const TransferEngineOptions& options) {
  KVTIER_RETURN_IF_ERROR(CheckRange("staging_bytes", options.staging_bytes, 4 * kKiB, kGiB));
  KVTIER_RETURN_IF_ERROR(
      CheckRange("path", static_cast<int>(options.path), 0, static_cast<int>(CopyPath::kMapped)));
  KVTIER_RETURN_IF_ERROR(CheckRange("max_kernel_blocks", options.max_kernel_blocks, 0,
                                    std::numeric_limits<int>::max()));
  const auto lanes = std::make_shared<SharedLanes>();
  lanes->pools = std::move(pools);
  std::vector<TransferEngine> engines;
  for (const auto& [device_pool, host_pool] : lanes->pools) {
    KVTIER_ASSIGN_OR_RETURN(Topology topology, Topology::Of(device_pool, host_pool));
    if (topology.packed) KVTIER_RETURN_IF_ERROR(CheckForPackedPool(options));
    engines.push_back(Access::Make<TransferEngine>(std::make_shared<EngineState>(
        EngineState{lanes, device_pool, host_pool, std::move(topology)})));
  }

  Backend& backend = *Access::Impl(lanes->pools.front().first.device());
  KVTIER_ASSIGN_OR_RETURN(lanes->completions, Completions::Start(backend, options.observer));
  KVTIER_ASSIGN_OR_RETURN(lanes->backups,
                          Lane::Create(backend, *lanes->completions, Direction::kBackup, options));
  KVTIER_ASSIGN_OR_RETURN(lanes->loads,
                          Lane::Create(backend, *lanes->completions, Direction::kLoad, options));
  return engines;
}

absl::StatusOr<TransferEngine> TransferEngine::Create(const DevicePool& device_pool,
                                                      const HostPool& host_pool,
                                                      const TransferEngineOptions& options) {
  KVTIER_ASSIGN_OR_RETURN(std::vector<TransferEngine> engines,
                          internal::CreateEngines({{device_pool, host_pool}}, options));
  return std::move(engines.front());
}

absl::StatusOr<Transfer> TransferEngine::Backup(IndexList device, IndexList host, Stream stream,
                                                IndexUnit unit) const {
  return Submit(*impl_, {Direction::kBackup, device, host, unit, {0, impl_->topology.layers}},
                stream);
}

absl::StatusOr<Transfer> TransferEngine::Load(IndexList host, IndexList device, Stream stream,
                                              IndexUnit unit) const {
  return Submit(
      *impl_,
      {Direction::kLoad, device, host, unit, {0, impl_->topology.layers}, /*layer_by_layer=*/true},
      stream);
}

absl::StatusOr<Transfer> TransferEngine::LoadLayers(IndexList host, IndexList device,
                                                    LayerRange layers, Stream stream,
                                                    IndexUnit unit) const {
  return Submit(*impl_, {Direction::kLoad, device, host, unit, layers}, stream);
}

TransferStats TransferEngine::stats() const {
  const internal::SharedLanes& lanes = *impl_->lanes;
  return {.device_bytes = lanes.backups->device_bytes() + lanes.loads->device_bytes(),
          .staging_bytes = lanes.backups->staging_bytes() + lanes.loads->staging_bytes(),
          .backup = lanes.completions->counters(Direction::kBackup).Read(),
          .load = lanes.completions->counters(Direction::kLoad).Read()};
}

const DevicePool& TransferEngine::device_pool() const { return impl_->device_pool; }
const HostPool& TransferEngine::host_pool() const { return impl_->host_pool; }

}  // namespace kvtier
