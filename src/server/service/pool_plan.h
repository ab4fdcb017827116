#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"

// Where in the server's memory an engine's new pools go.
namespace kvtier::internal {

struct Extent {
  int64_t offset = 0;
  int64_t bytes = 0;
};

struct PoolWish {
  int64_t stride;
  double weight;
};

// Divides up to `budget` bytes of the largest stretch of 0 to `total` that `taken` leaves. Each
// extent is a whole number of its pages. Empty if one would have none.
std::optional<std::vector<Extent>> PlanPools(absl::Span<const PoolWish> wishes, int64_t budget,
                                             int64_t total, std::vector<Extent> taken);

}  // namespace kvtier::internal
