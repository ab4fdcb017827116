#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "host_pool/tenancy.h"
#include "kvtier/host_pool.h"
#include "runtime/move.h"

namespace kvtier::internal {

struct PlanePair {
  int layer = 0;
  int64_t page_bytes = 0;  // that cross the link
  StripSide device;
  StripSide host;
  // If not 0, the plane is packed, and its page has so many bytes on the device.
  int64_t unpacked_bytes = 0;
  Spill spill{};

  bool packed() const { return unpacked_bytes != 0; }
};

// What holds for all planes of one pool.
struct PoolShape {
  int64_t pages = 0;
  // The rows of a page are one piece.
  bool contiguous_pages = true;
  // The first row of a page is one token stride after the last row of the page before.
  bool linear_slots = true;
  // What the caller calls the first page.
  int64_t first_id = 0;
};

// All that the planner knows of a pair of pools.
struct Topology {
  static absl::StatusOr<Topology> Of(const DevicePool& device_pool, const HostPool& host_pool);

  // The same with the memory that a server's pool has now.
  Topology During(const Tenancy::Term& term) const;

  std::vector<PlanePair> planes;  // in the order of host memory
  int layers = 0;
  int page_size = 0;
  bool token_rows = true;  // in every plane
  bool packed = false;     // the host pool, though not each of its planes
  int64_t largest_plane_page_bytes = 0;
  PoolShape device;
  PoolShape host;
  bool has_copy_engine = false;
  // Otherwise no copy may span two planes of the device pool.
  bool device_is_one_allocation = false;
  std::vector<uint64_t> registration_ends;  // ascending
};

}  // namespace kvtier::internal
