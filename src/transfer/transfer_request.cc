#include "transfer/transfer_request.h"

#include <algorithm>
#include <limits>

#include "core/page_ids.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

template <typename T>
absl::Status CopyInRange(const char* name, const T* list, int64_t size, int64_t first,
                         int64_t count, std::vector<int32_t>& entries) {
  const T* bad = std::find_if(list, list + size,
                              [&](T entry) { return entry < first || entry >= first + count; });
  if (bad != list + size)
    return CheckPageId(absl::StrCat(name, "[", bad - list, "]"), *bad, first, count);
  entries.resize(size);
  std::transform(list, list + size, entries.begin(), [&](T entry) { return entry - first; });
  return absl::OkStatus();
}

// Turns slots into pages if they run through whole pages in order.
void FoldIntoPages(CheckedList& list, int page_size) {
  std::vector<int32_t>& entries = list.entries;
  if (entries.size() % page_size != 0) return;
  for (size_t first = 0; first < entries.size(); first += page_size) {
    if (entries[first] % page_size != 0) return;
    for (int token = 1; token < page_size; ++token) {
      if (entries[first + token] != entries[first] + token) return;
    }
  }
  const size_t pages = entries.size() / page_size;
  for (size_t i = 0; i < pages; ++i) entries[i] = entries[i * page_size] / page_size;
  entries.resize(pages);
  list.tokens_per_entry = page_size;
}

absl::StatusOr<CheckedList> CheckList(const char* name, const IndexList& list, IndexUnit unit,
                                      const PoolShape& pool, const Topology& topology) {
  const bool slots = unit == IndexUnit::kSlots && topology.page_size > 1;
  CheckedList checked{.tokens_per_entry = slots ? 1 : topology.page_size};
  if (list.size() == 0) return checked;
  if (list.data() == nullptr) return InvalidArgument("the ", name, " list is null");
  if (list.on_device()) {
    if (pool.first_id != 0) {
      return InvalidArgument("the ", name,
                             " list is on the device; a server's pool needs it in host memory");
    }
    checked.on_device = list;
  } else {
    const int64_t scale = slots ? topology.page_size : 1;
    const int64_t first = pool.first_id * scale;
    const int64_t count = pool.pages * scale;
    KVTIER_RETURN_IF_ERROR(list.is_int64()
                               ? CopyInRange(name, static_cast<const int64_t*>(list.data()),
                                             list.size(), first, count, checked.entries)
                               : CopyInRange(name, static_cast<const int32_t*>(list.data()),
                                             list.size(), first, count, checked.entries));
    if (slots) FoldIntoPages(checked, topology.page_size);
  }
  if ((!topology.token_rows || topology.packed) && checked.tokens_per_entry != topology.page_size) {
    return InvalidArgument("the ", name, " list has slots, but ",
                           topology.packed ? "packed" : "these",
                           " planes move only as whole pages; "
                           "give pages, or slots in host memory that fill their pages");
  }
  return checked;
}

// `scale` and `first` turn an entry's position and value back into the caller's.
absl::Status CheckDistinct(const char* name, const std::vector<int32_t>& entries, int64_t scale,
                           int64_t first, std::vector<uint64_t>& seen) {
  size_t marked = 0;
  for (; marked < entries.size(); ++marked) {
    const uint32_t entry = entries[marked];
    if (entry / 64 >= seen.size()) seen.resize(entry / 64 + 1);
    uint64_t& word = seen[entry / 64];
    if ((word >> entry % 64 & 1) != 0) break;
    word |= uint64_t{1} << entry % 64;
  }
  for (size_t i = 0; i < marked; ++i) seen[static_cast<uint32_t>(entries[i]) / 64] = 0;
  if (marked == entries.size()) return absl::OkStatus();
  return InvalidArgument(name, "[", marked * scale, "] is ", first + entries[marked] * scale,
                         ", a destination that is listed twice");
}

}  // namespace

CheckedList CheckedList::Slice(int64_t first_token, int64_t tokens) const {
  const int64_t first = first_token / tokens_per_entry;
  const int64_t count = tokens / tokens_per_entry;
  CheckedList slice{.tokens_per_entry = tokens_per_entry};
  if (in_host_memory()) {
    slice.entries.assign(entries.begin() + first, entries.begin() + first + count);
  } else if (on_device.is_int64()) {
    slice.on_device =
        IndexList::OnDevice(static_cast<const int64_t*>(on_device.data()) + first, count);
  } else {
    slice.on_device =
        IndexList::OnDevice(static_cast<const int32_t*>(on_device.data()) + first, count);
  }
  return slice;
}

absl::StatusOr<CheckedLists> Check(const TransferRequest& request, const Topology& topology,
                                   CopyPath path, std::vector<uint64_t>& seen) {
  KVTIER_RETURN_IF_ERROR(CheckRange("layers.begin", request.layers.begin, 0, topology.layers - 1));
  KVTIER_RETURN_IF_ERROR(
      CheckRange("layers.end", request.layers.end, request.layers.begin + 1, topology.layers));
  KVTIER_RETURN_IF_ERROR(
      CheckRange("unit", static_cast<int>(request.unit), 0, static_cast<int>(IndexUnit::kSlots)));
  if (request.device.size() != request.host.size()) {
    return InvalidArgument("the device list has ", request.device.size(),
                           " entries and the host list ", request.host.size(),
                           "; they must be of one length");
  }
  const int tokens_per_entry = request.unit == IndexUnit::kPages ? topology.page_size : 1;
  KVTIER_RETURN_IF_ERROR(CheckRange("the lists' length", request.host.size(), 0,
                                    std::numeric_limits<int32_t>::max() / tokens_per_entry));
  if (path == CopyPath::kDirect && (request.device.on_device() || request.host.on_device())) {
    return InvalidArgument("path is kDirect, which needs both lists in host memory");
  }
  if (path == CopyPath::kStaged && request.host.on_device()) {
    return InvalidArgument("path is kStaged, which needs the host list in host memory");
  }

  CheckedLists lists{.tokens = request.host.size() * tokens_per_entry};
  KVTIER_ASSIGN_OR_RETURN(
      lists.device, CheckList("device", request.device, request.unit, topology.device, topology));
  KVTIER_ASSIGN_OR_RETURN(lists.host,
                          CheckList("host", request.host, request.unit, topology.host, topology));
  const bool load = request.direction == Direction::kLoad;
  const CheckedList& destination = load ? lists.device : lists.host;
  const int64_t first = load ? 0 : topology.host.first_id * (topology.page_size / tokens_per_entry);
  KVTIER_RETURN_IF_ERROR(CheckDistinct(load ? "device" : "host", destination.entries,
                                       destination.tokens_per_entry / tokens_per_entry, first,
                                       seen));
  return lists;
}

}  // namespace kvtier::internal
