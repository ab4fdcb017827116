#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "kvtier/host_pool.h"

namespace kvtier::internal {

// Refuses a layout that is unknown, or that cannot hold `geometry`.
absl::Status CheckLayout(HostLayout layout, const KvGeometry& geometry);

// Whether each page is one piece of memory, as stores and servers need it.
bool HasWholePages(std::optional<HostLayout> layout);

// The bytes of a page without padding.
int64_t HostPageBytes(std::optional<HostLayout> layout, const KvGeometry& geometry);

// Refuses a `name` of `bytes` that would put pages where kernels cannot take them in `layout`.
absl::Status CheckAligned(HostLayout layout, const char* name, uint64_t bytes);

// The bytes that a page takes in an owned pool.
int64_t PaddedPageBytes(HostLayout layout, const KvGeometry& geometry);

// The views of `pages` pages at `base`, each taking `page_bytes`. Only whole pages have padding.
std::vector<PlaneView> LayOut(HostLayout layout, const KvGeometry& geometry, std::byte* base,
                              int64_t pages, int64_t page_bytes);

}  // namespace kvtier::internal
