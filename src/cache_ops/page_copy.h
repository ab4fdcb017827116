#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvtier/cache_ops.h"
#include "runtime/backend.h"
#include "runtime/cache_kernels.h"

namespace kvtier::internal {

// Memory whose pages are copied together.
struct PagedPlanes {
  struct Plane {
    PageShape shape;
    std::byte* base = nullptr;

    auto operator<=>(const Plane&) const = default;  // NOLINT(modernize-use-nullptr)
  };

  int64_t pages = 0;
  std::vector<Plane> planes;
};

PagedPlanes PlanesOfPool(const DevicePool& pool);
absl::StatusOr<PagedPlanes> PlanesOfCaches(Backend& backend, absl::Span<const CacheView> keys,
                                           absl::Span<const CacheView> values);

// Pair i is entry `i * stride` of each list.
struct PairLists {
  IndexList sources;
  IndexList destinations;
  int64_t count = 0;
  int stride = 1;
};

absl::StatusOr<PairLists> PairsOfTwoLists(Backend& backend, IndexList sources,
                                          IndexList destinations);
absl::StatusOr<PairLists> PairsOfOneList(Backend& backend, IndexList pairs);

// Queues as few launches as their arguments have room for, or none if a host pair is out of range.
absl::Status CopyPages(Backend& backend, PagedPlanes memory, const PairLists& lists,
                       IndexFault* fault, Stream stream);

}  // namespace kvtier::internal
