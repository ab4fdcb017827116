#pragma once

#include <optional>
#include <string>
#include <utility>

#include "host_pool/pinning.h"
#include "host_pool/tenancy.h"
#include "kvtier/host_pool.h"
#include "runtime/pool_state.h"

namespace kvtier::internal {

struct HostPoolState final : PoolState {
  HostPoolState(const DevicePool& device_pool, BorrowedMemory memory, int64_t bytes,
                std::optional<HostLayout> layout, Pinning pinning, Tenancy* tenancy = nullptr)
      : PoolState(device_pool.device(), device_pool.geometry(), std::move(memory), bytes,
                  /*allocates=*/tenancy == nullptr),
        layout(layout),
        pinning(std::move(pinning)),
        tenancy(tenancy) {}

  bool packed() const override { return layout == HostLayout::kPacked; }

  const std::optional<HostLayout> layout;
  const Pinning pinning;
  // For a server's pool, in place of `pinning`. The memory's owner keeps it.
  Tenancy* const tenancy;
};

const HostPoolState& StateOf(const HostPool& pool);

// What HostPool::Create takes from the machine.
struct HostEnvironment {
  // The folder that holds /proc and /sys.
  std::string root;
  // One registration of 512 GiB or more can fail.
  int64_t max_piece_bytes = 256 * kGiB;
};

absl::StatusOr<HostPool> CreateHostPool(const DevicePool& device_pool,
                                        const HostPoolOptions& options,
                                        const HostEnvironment& environment);

}  // namespace kvtier::internal
