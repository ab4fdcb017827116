#include "kvtier/transfer_engine.h"

#include <limits>
#include <utility>

#include "core/access.h"
#include "core/status.h"
#include "host_pool/host_pool_state.h"
#include "transfer/lane.h"

namespace kvtier {

using internal::CheckRange;

// Members go in reverse order: the lanes' memory waits for the device, then the completion thread
// makes its last reports, and only then are the pools let go.
struct internal::EngineState {
  DevicePool device_pool;
  HostPool host_pool;
  internal::Topology topology;
  std::unique_ptr<internal::Completions> completions;
  std::unique_ptr<internal::Lane> backups;
  std::unique_ptr<internal::Lane> loads;
};

namespace {

absl::StatusOr<Transfer> Submit(const internal::EngineState& engine,
                                const internal::TransferRequest& request, Stream stream) {
  internal::Lane& lane = request.direction == Direction::kLoad ? *engine.loads : *engine.backups;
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

absl::StatusOr<TransferEngine> TransferEngine::Create(const DevicePool& device_pool,
                                                      const HostPool& host_pool,
                                                      const TransferEngineOptions& options) {
  KVTIER_RETURN_IF_ERROR(CheckRange("staging_bytes", options.staging_bytes, 4 * kKiB, kGiB));
  KVTIER_RETURN_IF_ERROR(
      CheckRange("path", static_cast<int>(options.path), 0, static_cast<int>(CopyPath::kMapped)));
  KVTIER_RETURN_IF_ERROR(CheckRange("max_kernel_blocks", options.max_kernel_blocks, 0,
                                    std::numeric_limits<int>::max()));
  KVTIER_ASSIGN_OR_RETURN(internal::Topology topology,
                          internal::Topology::Of(device_pool, host_pool));

  internal::Backend& backend = *internal::Access::Impl(device_pool.device());
  auto impl = std::make_shared<internal::EngineState>(
      internal::EngineState{device_pool, host_pool, std::move(topology)});
  KVTIER_ASSIGN_OR_RETURN(impl->completions,
                          internal::Completions::Start(backend, options.observer));
  KVTIER_ASSIGN_OR_RETURN(impl->backups, internal::Lane::Create(backend, *impl->completions,
                                                                Direction::kBackup, options));
  KVTIER_ASSIGN_OR_RETURN(
      impl->loads, internal::Lane::Create(backend, *impl->completions, Direction::kLoad, options));
  return TransferEngine(std::move(impl));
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
  return {.device_bytes = impl_->backups->device_bytes() + impl_->loads->device_bytes(),
          .staging_bytes = impl_->backups->staging_bytes() + impl_->loads->staging_bytes(),
          .backup = impl_->completions->counters(Direction::kBackup).Read(),
          .load = impl_->completions->counters(Direction::kLoad).Read()};
}

const DevicePool& TransferEngine::device_pool() const { return impl_->device_pool; }
const HostPool& TransferEngine::host_pool() const { return impl_->host_pool; }

}  // namespace kvtier
