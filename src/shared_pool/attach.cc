#include <memory>
#include <utility>

#include "core/access.h"
#include "core/host_memory.h"
#include "core/status.h"
#include "host_pool/host_layout.h"
#include "host_pool/host_pool_state.h"
#include "kvtier/host_cache.h"
#include "kvtier/host_pool.h"
#include "shared_pool/server_tenancy.h"

namespace kvtier {

absl::StatusOr<HostPool> HostPool::Attach(const DevicePool& device_pool, const HostCache& cache,
                                          int64_t offset) {
  const KvGeometry& geometry = device_pool.geometry();
  if (offset < 0 || offset > cache.page_bytes() - geometry.page_bytes()) {
    return internal::InvalidArgument(
        "offset is ", offset, ", and the device pool's pages have ", geometry.page_bytes(),
        " bytes; they must lie within the cache's pages of ", cache.page_bytes());
  }
  KVTIER_ASSIGN_OR_RETURN(const std::shared_ptr<internal::ServerTenancy> tenancy,
                          internal::ServerTenancy::Create(device_pool.device(), geometry,
                                                          internal::Access::Impl(cache)));
  KVTIER_ASSIGN_OR_RETURN(const auto term, tenancy->Enter());
  BorrowedMemory memory = {
      internal::LayOut(HostLayout::kPageMajor, geometry, tenancy->base() + offset, term->pages,
                       internal::PageStride(cache.page_bytes())),
      term->pages, tenancy};
  return HostPool(std::make_shared<internal::HostPoolState>(
      device_pool, std::move(memory), term->pages * geometry.page_bytes(), HostLayout::kPageMajor,
      internal::Pinning(), tenancy.get()));
}

}  // namespace kvtier
