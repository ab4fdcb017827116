#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvtier/transfer_engine.h"
#include "transfer/topology.h"

namespace kvtier::internal {

// A transfer as the caller states it.
struct TransferRequest {
  Direction direction = Direction::kBackup;
  IndexList device;
  IndexList host;
  IndexUnit unit = IndexUnit::kPages;
  LayerRange layers;
  bool layer_by_layer = false;
};

// One of a checked request's lists. Slots in host memory that fill their pages have become pages.
struct CheckedList {
  int tokens_per_entry = 1;  // the page size, or 1 for slots
  // Exactly one is in use, unless the list is empty.
  std::vector<int32_t> entries;
  IndexList on_device;

  bool in_host_memory() const { return !on_device.on_device(); }
  // For a list in host memory: the slot of the transfer's token number `token`.
  int32_t SlotAt(int32_t token) const {
    if (tokens_per_entry == 1) return entries[token];
    return entries[token / tokens_per_entry] * tokens_per_entry + token % tokens_per_entry;
  }
  // The part for these tokens, which start and end on entries.
  CheckedList Slice(int64_t first_token, int64_t tokens) const;
};

struct CheckedLists {
  CheckedList device;
  CheckedList host;
  int64_t tokens = 0;
};

// Refuses a request that is wrong, or that `path` cannot serve. `seen` is scratch space that is
// kept between calls: a bit for each destination, all zero.
absl::StatusOr<CheckedLists> Check(const TransferRequest& request, const Topology& topology,
                                   CopyPath path, std::vector<uint64_t>& seen);

}  // namespace kvtier::internal
