#pragma once

#include "absl/status/statusor.h"
#include "kvtier/cache_ops.h"
#include "runtime/backend.h"
#include "runtime/cache_kernels.h"

namespace kvtier::internal {

// K or V of one call, with its arguments' names for messages.
struct SlotOperand {
  const char* rows_name;
  const RowsView& rows;
  const char* cache_name;
  const CacheView& cache;
  const char* scale_name;
  ScaleView scale;
};

// Checks a call, and finds the widest units that suit all its pointers and strides. The result has
// no `fault` yet, and no tokens if there is nothing to do.
absl::StatusOr<SlotArgs> PlanSlots(Backend& backend, SlotDirection direction,
                                   const SlotOperand& key, const SlotOperand& value,
                                   IndexList slots);

// The same for FindSlots. The result has no rows if there is nothing to do.
absl::StatusOr<SlotLookupArgs> PlanSlotLookup(Backend& backend, const PageTablesView& tables,
                                              absl::Span<int64_t> slots);

}  // namespace kvtier::internal
