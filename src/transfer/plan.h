#pragma once

#include <cstdint>
#include <vector>

#include "kvtier/transfer_engine.h"
#include "runtime/move.h"
#include "transfer/dma.h"

namespace kvtier::internal {

// A move whose pointers, and limit on blocks, the lane has yet to fill in.
struct Launch {
  int32_t first_strip = 0;  // in Plan::strips
  MoveArgs args;
};

// One turn on the link. A staged burst fills one staging buffer, and drains it.
struct Burst {
  CopyPath path = CopyPath::kMapped;
  int64_t bytes = 0;  // unpacked
  std::vector<DmaCopy> copies;
  std::vector<Launch> launches;
  // If not 0, the layers below it have arrived once this burst and those before it have ended.
  int completes_layers = 0;
};

// Whether a burst on `path` takes the other link stream than the burst before it, which was on
// `last`.
constexpr bool ChangesLink(CopyPath last, CopyPath path) {
  return last != CopyPath::kMapped || path != CopyPath::kMapped;
}

struct Plan {
  std::vector<Strip> strips;  // at most one for each plane
  std::vector<Burst> bursts;
};

}  // namespace kvtier::internal
