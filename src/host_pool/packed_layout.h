#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "kvtier/geometry.h"
#include "runtime/move.h"

namespace kvtier::internal {

// Where a geometry's planes lie in a packed page: the heads of all, then the tails of those that
// are packed, then their marks (see runtime/packed_format.h). The head of any other is its bytes.
struct PackedLayout {
  struct Plane {
    bool packed = false;
    int64_t offset = 0;
    int64_t head_bytes = 0;
    Spill spill;
  };

  // Refuses a geometry that the kernels cannot take, or of which nothing would be packed.
  static absl::Status Check(const KvGeometry& geometry);
  static PackedLayout Of(const KvGeometry& geometry);

  std::vector<Plane> planes;  // in the geometry's order
  int64_t page_bytes = 0;
};

}  // namespace kvtier::internal
