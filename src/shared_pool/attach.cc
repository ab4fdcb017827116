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
                                          int64_t offset, HostLayout layout) {
  const KvGeometry& geometry = device_pool.geometry();
  if (!internal::HasWholePages(layout)) {
    return internal::InvalidArgument("layout is ", HostLayoutName(layout),
                                     "; a server's pool needs page_major or packed");
  }
  KVTIER_RETURN_IF_ERROR(internal::CheckLayout(layout, geometry));
  const int64_t page_bytes = internal::HostPageBytes(layout, geometry);
  if (offset < 0 || offset > cache.page_bytes() - page_bytes) {
    return internal::InvalidArgument(
        "offset is ", offset, ", and the device pool's pages have ", page_bytes,
        layout == HostLayout::kPacked ? " bytes when packed" : " bytes",
        "; they must lie within the cache's pages of ", cache.page_bytes());
  }
  KVTIER_RETURN_IF_ERROR(internal::CheckAligned(layout, "offset", offset));
  KVTIER_RETURN_IF_ERROR(
      internal::CheckAligned(layout, "the cache's page_bytes", cache.page_bytes()));
  KVTIER_ASSIGN_OR_RETURN(const std::shared_ptr<internal::ServerTenancy> tenancy,
                          internal::ServerTenancy::Create(device_pool.device(), geometry,
                                                          internal::Access::Impl(cache)));
  KVTIER_ASSIGN_OR_RETURN(const auto term, tenancy->Enter());
  BorrowedMemory memory = {internal::LayOut(layout, geometry, tenancy->base() + offset, term->pages,
                                            internal::PageStride(cache.page_bytes())),
                           term->pages, tenancy};
  return HostPool(std::make_shared<internal::HostPoolState>(device_pool, std::move(memory),
                                                            term->pages * page_bytes, layout,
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
