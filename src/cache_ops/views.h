#pragma once

#include <array>
#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kvtier/cache_ops.h"
#include "runtime/backend.h"

// Checks of the views and lists that CacheOps is given. `name` is the argument's, for messages.
namespace kvtier::internal {

// One dimension of a view. The stride counts elements.
struct Axis {
  int64_t size = 1;
  int64_t stride = 0;
  const char* stride_name = "";
};

// Of a checked view: how many of a head's elements are adjacent in memory.
inline int AdjacentElements(const CacheView& view) {
  return view.group == 0 || view.group_stride == view.group ? view.head_dim : view.group;
}

// The dimensions of one page, in no particular order.
std::array<Axis, 4> PageAxes(const CacheView& view);

// OK if every element of the view has an address that kernels can use, and one of its own if it is
// to be written.
absl::Status CheckRows(Backend& backend, absl::string_view name, const RowsView& view,
                       bool written);
absl::Status CheckCache(Backend& backend, absl::string_view name, const CacheView& view);
absl::Status CheckPointer(Backend& backend, absl::string_view name, const void* data,
                          int alignment);
absl::Status CheckList(Backend& backend, absl::string_view name, IndexList list);
absl::Status CheckPageTables(Backend& backend, absl::string_view name, const PageTablesView& view);

// The pool's plane with that role, which is kKey, kValue or kLatent.
absl::StatusOr<CacheView> ViewOfPool(const DevicePool& pool, int layer, PlaneRole role);

}  // namespace kvtier::internal
