#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "kvtier/host_pool.h"

namespace kvtier::internal {

// Refuses a layout that is unknown, or that cannot hold `geometry`.
absl::Status CheckLayout(HostLayout layout, const KvGeometry& geometry);

// The bytes that a page takes in an owned pool.
int64_t PaddedPageBytes(HostLayout layout, const KvGeometry& geometry);

// The views of `pages` pages at `base`, each taking `page_bytes`. Only kPageMajor has padding.
std::vector<PlaneView> LayOut(HostLayout layout, const KvGeometry& geometry, std::byte* base,
                              int64_t pages, int64_t page_bytes);

}  // namespace kvtier::internal
