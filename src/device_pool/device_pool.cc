#include "kvtier/device_pool.h"

#include <utility>

#include "core/access.h"
#include "core/arithmetic.h"
#include "core/status.h"
#include "runtime/pool_state.h"

namespace kvtier {
namespace {

using internal::Access;
using internal::InvalidArgument;

constexpr int64_t kPlaneAlignment = 256;

int64_t PlaneBytes(const PlaneSpec& plane, int64_t pages) {
  return internal::RoundUp(plane.page_bytes * pages, kPlaneAlignment);
}

absl::StatusOr<int64_t> CountPages(const KvGeometry& geometry, const DevicePoolOptions& options) {
  if ((options.bytes != 0) == (options.pages != 0)) {
    return InvalidArgument("bytes is ", options.bytes, " and pages is ", options.pages,
                           "; set exactly one");
  }
  if (options.pages != 0) return options.pages;
  KVTIER_RETURN_IF_ERROR(internal::CheckRange("bytes", options.bytes, geometry.page_bytes(),
                                              internal::kMaxAllocationBytes));
  return options.bytes / geometry.page_bytes();
}

}  // namespace

absl::StatusOr<DevicePool> DevicePool::Create(const Device& device, const KvGeometry& geometry,
                                              const DevicePoolOptions& options) {
  BorrowedMemory memory{.padding_page = options.padding_page};
  KVTIER_ASSIGN_OR_RETURN(memory.pages, CountPages(geometry, options));
  KVTIER_RETURN_IF_ERROR(internal::CheckPageCount(geometry, memory.pages));
  int64_t bytes = 0;
  for (const PlaneSpec& plane : geometry.planes()) bytes += PlaneBytes(plane, memory.pages);

  internal::Backend& backend = *Access::Impl(device);
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> owner,
                          backend.Allocate(internal::MemoryKind::kDevice, bytes));
  std::byte* next = owner.get();
  KVTIER_ASSIGN_OR_RETURN(const OwnedStream stream, device.CreateStream());
  KVTIER_RETURN_IF_ERROR(backend.Zero({next, next + bytes}, stream));
  KVTIER_RETURN_IF_ERROR(backend.Synchronize(stream));

  for (const PlaneSpec& plane : geometry.planes()) {
    memory.planes.push_back({next, plane.page_bytes, plane.page_bytes / geometry.page_size()});
    next += PlaneBytes(plane, memory.pages);
  }
  memory.owner = std::move(owner);
  return Borrow(device, geometry, std::move(memory));
}

absl::StatusOr<DevicePool> DevicePool::Borrow(const Device& device, const KvGeometry& geometry,
                                              BorrowedMemory memory) {
  KVTIER_RETURN_IF_ERROR(internal::CheckPoolMemory(geometry, memory));
  for (int i = 0; i < std::ssize(memory.planes); ++i) {
    const internal::AddressRange extent = internal::PlaneExtent(geometry, memory, i);
    if (!Access::Impl(device)->KernelsReach(extent.begin) ||
        !Access::Impl(device)->KernelsReach(extent.end - 1)) {
      return InvalidArgument("planes[", i, "] is not all in the memory of ", device.name());
    }
  }
  const int64_t bytes = memory.pages * geometry.page_bytes();
  return DevicePool(
      std::make_shared<internal::PoolState>(device, geometry, std::move(memory), bytes));
}

}  // namespace kvtier
