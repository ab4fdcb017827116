#include "kvtier/host_pool.h"

#include <cmath>
#include <limits>
#include <utility>

#include "core/access.h"
#include "core/host_memory.h"
#include "core/memory_budget.h"
#include "core/status.h"
#include "host_pool/host_layout.h"
#include "host_pool/host_pool_state.h"

namespace kvtier {
namespace internal {
namespace {

absl::StatusOr<int64_t> CountPages(const DevicePool& device_pool, const HostPoolOptions& options,
                                   int64_t page_bytes) {
  if ((options.ratio != 0) + (options.bytes != 0) + (options.pages != 0) != 1) {
    return InvalidArgument("ratio is ", options.ratio, ", bytes is ", options.bytes,
                           " and pages is ", options.pages, "; set exactly one");
  }
  if (options.pages != 0) return options.pages;
  if (options.bytes != 0) {
    KVTIER_RETURN_IF_ERROR(CheckRange("bytes", options.bytes, page_bytes, kMaxAllocationBytes));
    return options.bytes / page_bytes;
  }
  const double pages = std::round(options.ratio * device_pool.pages());
  if (!(pages >= 1 && pages <= std::numeric_limits<PageId>::max())) {
    return InvalidArgument("ratio is ", options.ratio, "; times the device pool's ",
                           device_pool.pages(), " pages it must be from 1 to 2^31 - 1");
  }
  return static_cast<int64_t>(pages);
}

absl::StatusOr<HostPool> PinAndWrap(const DevicePool& device_pool, BorrowedMemory memory,
                                    std::vector<AddressRange> extents, int64_t page_bytes,
                                    std::optional<HostLayout> layout, int64_t max_piece_bytes) {
  KVTIER_ASSIGN_OR_RETURN(Pinning pinning,
                          Pin(*Access::Impl(device_pool.device()), std::move(extents),
                              memory.planes.front().page_stride, max_piece_bytes));
  const int64_t bytes = memory.pages * page_bytes;
  return Access::Make<HostPool>(std::make_shared<HostPoolState>(device_pool, std::move(memory),
                                                                bytes, layout, std::move(pinning)));
}

absl::StatusOr<HostPool> WrapBuffer(const DevicePool& device_pool, HostLayout layout,
                                    std::byte* buffer, int64_t pages, int64_t page_bytes,
                                    std::shared_ptr<void> owner, int64_t max_piece_bytes) {
  return PinAndWrap(
      device_pool,
      {LayOut(layout, device_pool.geometry(), buffer, pages, page_bytes), pages, std::move(owner)},
      {{buffer, buffer + pages * page_bytes}}, page_bytes, layout, max_piece_bytes);
}

}  // namespace

const HostPoolState& StateOf(const HostPool& pool) {
  return static_cast<const HostPoolState&>(*Access::Impl(pool));
}

absl::StatusOr<HostPool> CreateHostPool(const DevicePool& device_pool,
                                        const HostPoolOptions& options,
                                        const HostEnvironment& environment) {
  const KvGeometry& geometry = device_pool.geometry();
  KVTIER_RETURN_IF_ERROR(CheckLayout(options.layout, geometry));
  KVTIER_RETURN_IF_ERROR(CheckRange("ranks_on_machine", options.ranks_on_machine, 1, 1024));
  const int64_t page_bytes = PaddedPageBytes(options.layout, geometry);
  KVTIER_ASSIGN_OR_RETURN(const int64_t pages, CountPages(device_pool, options, page_bytes));
  KVTIER_RETURN_IF_ERROR(CheckPageCount(geometry, pages));
  KVTIER_ASSIGN_OR_RETURN(
      MemoryGrant grant,
      GrantPoolMemory(pages * page_bytes, options.ranks_on_machine, environment.root));
  const int node = Access::Impl(device_pool.device())->info().numa_node;
  KVTIER_ASSIGN_OR_RETURN(const std::shared_ptr<std::byte> memory,
                          MapHostMemory(pages * page_bytes, node, grant));
  std::shared_ptr<void> owner = memory;
  if (options.ranks_on_machine > 1) {
    // Ranks that start later must see that this one has its memory, until that is unmapped.
    owner =
        std::make_shared<std::pair<MemoryGrant, std::shared_ptr<void>>>(std::move(grant), memory);
  }
  return WrapBuffer(device_pool, options.layout, memory.get(), pages, page_bytes, std::move(owner),
                    environment.max_piece_bytes);
}

}  // namespace internal

absl::StatusOr<HostPool> HostPool::Create(const DevicePool& device_pool,
                                          const HostPoolOptions& options) {
  return internal::CreateHostPool(device_pool, options, {});
}

absl::StatusOr<HostPool> HostPool::Borrow(const DevicePool& device_pool, BorrowedMemory memory) {
  const KvGeometry& geometry = device_pool.geometry();
  KVTIER_RETURN_IF_ERROR(internal::CheckPoolMemory(geometry, memory));
  std::vector<internal::AddressRange> extents;
  extents.reserve(memory.planes.size());
  for (int i = 0; i < std::ssize(memory.planes); ++i) {
    extents.push_back(internal::PlaneExtent(geometry, memory, i));
  }
  return internal::PinAndWrap(device_pool, std::move(memory), std::move(extents),
                              geometry.page_bytes(), std::nullopt,
                              internal::HostEnvironment().max_piece_bytes);
}

absl::StatusOr<HostPool> HostPool::Borrow(const DevicePool& device_pool, HostLayout layout,
                                          void* buffer, int64_t pages,
                                          std::shared_ptr<void> owner) {
  const KvGeometry& geometry = device_pool.geometry();
  KVTIER_RETURN_IF_ERROR(internal::CheckLayout(layout, geometry));
  KVTIER_RETURN_IF_ERROR(internal::CheckPageCount(geometry, pages));
  if (buffer == nullptr) return internal::InvalidArgument("buffer is null");
  KVTIER_RETURN_IF_ERROR(
      internal::CheckAligned(layout, "buffer's address", reinterpret_cast<uint64_t>(buffer)));
  return internal::WrapBuffer(device_pool, layout, static_cast<std::byte*>(buffer), pages,
                              internal::HostPageBytes(layout, geometry), std::move(owner),
                              internal::HostEnvironment().max_piece_bytes);
}

std::optional<HostLayout> HostPool::layout() const { return internal::StateOf(*this).layout; }

}  // namespace kvtier
