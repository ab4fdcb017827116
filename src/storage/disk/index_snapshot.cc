#include "storage/disk/index_snapshot.h"

#include <sys/stat.h>

#include "absl/container/flat_hash_map.h"
#include "absl/time/clock.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

// Two writes this close may leave a file the same time of change.
constexpr absl::Duration kFileClockTick = absl::Seconds(2);

absl::Time ChangeTime(const DiskSegment& segment) {
  struct stat info {};
  if (fstat(segment.file().fd(), &info) != 0) return absl::InfiniteFuture();
  return absl::TimeFromTimespec(info.st_mtim);
}

}  // namespace

struct IndexSnapshot::Index {
  bool IsCurrent() const { return is_settled && ChangeTime(*segment) == changed; }

  std::unique_ptr<DiskSegment> segment;
  absl::Time changed;
  bool is_settled = false;  // Any later write has moved that time.
  std::vector<DiskSegment::Entry> entries;
  absl::flat_hash_map<std::string_view, const DiskSegment::Entry*> by_key;
};

// While a key is being replaced it has two pages, of which that with the greater stamp counts.
IndexSnapshot::Place IndexSnapshot::Find(std::string_view key) const {
  Place place;
  uint64_t stamp = 0;
  for (const std::shared_ptr<const Index>& index : indexes_) {
    const auto found = index->by_key.find(key);
    if (found == index->by_key.end() || found->second->header.stamp < stamp) continue;
    place = {index->segment.get(), found->second->cell};
    stamp = found->second->header.stamp;
  }
  return place;
}

absl::StatusOr<std::shared_ptr<const IndexSnapshot::Index>> IndexSnapshot::Read(
    const StoreDirectory& directory, const std::string& name) {
  auto index = std::make_shared<Index>();
  KVTIER_ASSIGN_OR_RETURN(index->segment, directory.OpenSegment(name));
  index->changed = ChangeTime(*index->segment);
  index->is_settled = index->changed + kFileClockTick < absl::Now();
  KVTIER_ASSIGN_OR_RETURN(index->entries, index->segment->ReadIndex());
  index->by_key.reserve(index->entries.size());
  for (const DiskSegment::Entry& entry : index->entries) {
    const DiskSegment::Entry*& newest = index->by_key[entry.header.key];
    if (newest == nullptr || newest->header.stamp < entry.header.stamp) newest = &entry;
  }
  return index;
}

absl::StatusOr<IndexSnapshot> IndexSnapshot::Renewed(const StoreDirectory& directory,
                                                     absl::Time deadline) const {
  KVTIER_ASSIGN_OR_RETURN(std::vector<std::string> due, directory.ListSegments());
  IndexSnapshot next;
  for (const std::shared_ptr<const Index>& index : indexes_) {
    const std::string& name = index->segment->name();
    if (!directory.Holds(*index->segment) || std::erase(due, name) == 0) continue;
    next.indexes_.push_back(index);
  }
  for (const std::shared_ptr<const Index>& index : next.indexes_) {
    if (!index->IsCurrent()) due.push_back(index->segment->name());
  }
  for (const std::string& name : due) {
    absl::StatusOr<std::shared_ptr<const Index>> index = Read(directory, name);
    // The writer is creating it, or has just deleted it.
    if (absl::IsDataLoss(index.status()) || absl::IsNotFound(index.status())) continue;
    KVTIER_RETURN_IF_ERROR(index.status());
    std::erase_if(next.indexes_, [&](const auto& old) { return old->segment->name() == name; });
    next.indexes_.push_back(*std::move(index));
    if (absl::Now() >= deadline) break;
  }
  return next;
}

}  // namespace kvtier::internal
