#include <algorithm>
#include <memory>
#include <utility>

#include "core/access.h"
#include "core/host_memory.h"
#include "core/page_ids.h"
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

absl::StatusOr<std::shared_ptr<void>> HostPool::KeepPinned(absl::Span<const int64_t> ids) const {
  internal::Tenancy* const tenancy = internal::StateOf(*this).tenancy;
  if (tenancy == nullptr) {
    return absl::FailedPreconditionError("this pool is no server's, and so is always pinned");
  }
  KVTIER_ASSIGN_OR_RETURN(auto term, tenancy->Prolong());
  const auto bad = std::ranges::find_if(
      ids, [&](int64_t id) { return id < term->first_id || id >= term->first_id + term->pages; });
  if (bad != ids.end()) {
    return internal::CheckPageId(absl::StrCat("ids[", bad - ids.begin(), "]"), *bad, term->first_id,
                                 term->pages);
  }
  return std::const_pointer_cast<internal::Tenancy::Term>(std::move(term));
}

}  // namespace kvtier
