#pragma once

#include <cassert>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "core/page_allocator.h"

namespace kvtier::internal {

// Allocated pages that no key names. They are freed when dropped, behind the uses noted for them.
class OwnedPages {
 public:
  OwnedPages() = default;
  OwnedPages(PageAllocator& allocator, std::vector<PageId> pages)
      : allocator_(&allocator), pages_(std::move(pages)) {}
  OwnedPages(OwnedPages&& other) noexcept : allocator_(other.allocator_), pages_(other.Release()) {}
  OwnedPages& operator=(OwnedPages&& other) noexcept {
    Cut(0);
    allocator_ = other.allocator_;
    pages_ = other.Release();
    return *this;
  }
  ~OwnedPages() { Cut(0); }

  absl::Span<const PageId> ids() const { return pages_; }
  int64_t size() const { return std::ssize(pages_); }

  // Frees all but the first `keep`.
  void Cut(int64_t keep) {
    if (keep >= size()) return;
    [[maybe_unused]] const absl::Status freed = allocator_->Release(ids().subspan(keep));
    assert(freed.ok());
    pages_.resize(keep);
  }
  // The caller owns them from now on.
  std::vector<PageId> Release() { return std::exchange(pages_, {}); }

 private:
  PageAllocator* allocator_ = nullptr;
  std::vector<PageId> pages_;
};

}  // namespace kvtier::internal
