#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/backend.h"

namespace kvtier::internal {

// Keeps host memory pinned. Registrations that the library made are shared among the pools that
// use them, and undone when the last one goes.
struct Pinning {
  std::vector<std::shared_ptr<void>> registrations;
  // Where each registration ends, whoever made it, in ascending order. No copy may cross one.
  std::vector<const std::byte*> ends;
};

// Registers the parts of `ranges` that are not registered yet. A piece is at most `max_piece_bytes`
// and smaller if the driver refuses that, and it is a multiple of `page_stride` where that can be
// aligned. On failure nothing stays registered.
absl::StatusOr<Pinning> Pin(Backend& backend, std::vector<AddressRange> ranges, int64_t page_stride,
                            int64_t max_piece_bytes);

}  // namespace kvtier::internal
