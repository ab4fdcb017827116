#include "kvtier/pool.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "core/access.h"
#include "core/log.h"
#include "core/status.h"
#include "runtime/pool_state.h"

namespace kvtier {
namespace internal {
namespace {

// The bytes from a page's first row to the end of its last.
int64_t PageSpan(const PlaneSpec& spec, const PlaneView& view, int page_size) {
  if (!spec.token_rows) return spec.page_bytes;
  return (page_size - 1) * view.token_stride + spec.page_bytes / page_size;
}

BorrowedMemory WithContiguousOpaquePages(const KvGeometry& geometry, BorrowedMemory memory) {
  for (size_t i = 0; i < memory.planes.size(); ++i) {
    const PlaneSpec& spec = geometry.planes()[i];
    if (!spec.token_rows || geometry.page_size() == 1) {
      memory.planes[i].token_stride = spec.page_bytes / geometry.page_size();
    }
  }
  return memory;
}

// Planes may interleave, so only the first rows are compared. That finds a tensor given twice.
absl::Status CheckPlanesAreDistinct(const KvGeometry& geometry, const BorrowedMemory& memory) {
  std::vector<int> order(memory.planes.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return memory.planes[a].base < memory.planes[b].base; });
  for (size_t i = 1; i < order.size(); ++i) {
    const PlaneSpec& spec = geometry.planes()[order[i - 1]];
    const int64_t first_row = spec.page_bytes / (spec.token_rows ? geometry.page_size() : 1);
    if (memory.planes[order[i]].base - memory.planes[order[i - 1]].base < first_row) {
      return InvalidArgument("planes[", order[i - 1], "] and planes[", order[i], "] overlap");
    }
  }
  return absl::OkStatus();
}

}  // namespace

PoolState::PoolState(Device pool_device, KvGeometry pool_geometry, BorrowedMemory pool_memory,
                     int64_t pool_bytes, bool pool_allocates)
    : device(std::move(pool_device)),
      geometry(std::move(pool_geometry)),
      memory(WithContiguousOpaquePages(geometry, std::move(pool_memory))),
      bytes(pool_bytes),
      allocates(pool_allocates),
      allocator(memory.padding_page ? 1 : 0, allocates ? static_cast<PageId>(memory.pages) : 0) {}

PoolState::~PoolState() {
  if (const absl::Status status = backend().Synchronize(); !status.ok()) {
    Log(LogLevel::kWarning,
        absl::StrCat("a pool is dropped without waiting for the device: ", status.ToString()));
  }
}

Backend& PoolState::backend() const { return *Access::Impl(device); }

absl::Status CheckPageCount(const KvGeometry& geometry, int64_t pages) {
  return CheckRange("pages", pages, 1,
                    std::min<int64_t>(std::numeric_limits<int32_t>::max() / geometry.page_size(),
                                      kMaxAllocationBytes / geometry.page_bytes()));
}

absl::Status CheckPoolMemory(const KvGeometry& geometry, const BorrowedMemory& memory) {
  KVTIER_RETURN_IF_ERROR(CheckPageCount(geometry, memory.pages));
  if (memory.padding_page && memory.pages == 1) {
    return InvalidArgument("pages is 1; with a padding page it must be at least 2");
  }
  if (memory.planes.size() != geometry.planes().size()) {
    return InvalidArgument("planes has ", memory.planes.size(), " views; the geometry needs ",
                           geometry.planes().size());
  }
  const int page_size = geometry.page_size();
  for (size_t i = 0; i < memory.planes.size(); ++i) {
    const PlaneSpec& spec = geometry.planes()[i];
    const PlaneView& view = memory.planes[i];
    const std::string name = absl::StrCat("planes[", i, "].");
    if (view.base == nullptr) return InvalidArgument(name, "base is null");
    if (spec.token_rows && page_size > 1) {
      KVTIER_RETURN_IF_ERROR(CheckRange(name + "token_stride", view.token_stride,
                                        spec.page_bytes / page_size,
                                        kMaxAllocationBytes / page_size));
    }
    KVTIER_RETURN_IF_ERROR(CheckRange(name + "page_stride", view.page_stride,
                                      PageSpan(spec, view, page_size),
                                      2 * kMaxAllocationBytes / memory.pages));
  }
  return CheckPlanesAreDistinct(geometry, memory);
}

AddressRange PlaneExtent(const KvGeometry& geometry, const BorrowedMemory& memory, int plane) {
  const PlaneView& view = memory.planes[plane];
  return {view.base, view.At(memory.pages - 1) +
                         PageSpan(geometry.planes()[plane], view, geometry.page_size())};
}

}  // namespace internal

const Device& Pool::device() const { return impl_->device; }
const KvGeometry& Pool::geometry() const { return impl_->geometry; }
int64_t Pool::pages() const { return impl_->memory.pages; }
int64_t Pool::free_pages() const { return impl_->allocator.free_pages(); }
int64_t Pool::bytes() const { return impl_->bytes; }
absl::Span<const PlaneView> Pool::planes() const { return impl_->memory.planes; }

absl::StatusOr<PlaneView> Pool::View(int layer, PlaneRole role) const {
  if (impl_->packed()) {
    return absl::FailedPreconditionError("the pool is packed; load its pages to read them");
  }
  KVTIER_RETURN_IF_ERROR(internal::CheckRange("layer", layer, 0, geometry().layers() - 1));
  const absl::Span<const PlaneSpec> specs = geometry().planes();
  for (size_t i = 0; i < specs.size(); ++i) {
    if (specs[i].layer == layer && specs[i].role == role) return planes()[i];
  }
  return internal::InvalidArgument("layer ", layer, " has no plane with that role in a pool of ",
                                   geometry().ToString());
}

absl::StatusOr<std::vector<PageId>> Pool::Allocate(int64_t count, Stream stream) const {
  if (!impl_->allocates) {
    return absl::FailedPreconditionError("the pool is a server's; its HostCache reserves pages");
  }
  KVTIER_RETURN_IF_ERROR(impl_->backend().CheckNotCapturing(stream));
  KVTIER_ASSIGN_OR_RETURN(std::vector<PageId> pages, impl_->allocator.Allocate(count));
  internal::FenceSet last_uses;
  impl_->allocator.CollectUses(pages, last_uses);
  if (absl::Status status = internal::WaitInStream(stream, last_uses); !status.ok()) {
    impl_->allocator.Release(pages).IgnoreError();
    return status;
  }
  return pages;
}

absl::Status Pool::Free(absl::Span<const PageId> pages, Stream last_use) const {
  KVTIER_RETURN_IF_ERROR(impl_->backend().CheckNotCapturing(last_use));
  KVTIER_ASSIGN_OR_RETURN(const internal::EventPtr event,
                          impl_->backend().Record(last_use, internal::Timing::kUntimed));
  return impl_->allocator.Release(pages, event);
}

absl::Status Pool::Free(absl::Span<const PageId> pages, const Event& last_use) const {
  const internal::EventPtr& event = internal::Access::Impl(last_use);
  if (event && event->backend().info().name != device().name()) {
    return internal::InvalidArgument("last_use is of ", event->backend().info().name,
                                     "; the pool is of ", device().name());
  }
  return impl_->allocator.Release(pages, event);
}

}  // namespace kvtier
