#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "storage/disk/store_directory.h"

namespace kvtier::internal {

// Where the indexes of a directory said that its pages are, when they were read. A writer may have
// changed any cell since. Immutable, and cheap to copy.
class IndexSnapshot {
 public:
  struct Place {
    const DiskSegment* segment =
        nullptr;  // Null for an absent key. It lives as long as the snapshot.
    int64_t cell = 0;
  };

  Place Find(std::string_view key) const;

  // Reads the indexes that are new or may have changed, the longest unread first. After `deadline`
  // it starts on none but the first.
  absl::StatusOr<IndexSnapshot> Renewed(const StoreDirectory& directory, absl::Time deadline) const;

 private:
  struct Index;

  static absl::StatusOr<std::shared_ptr<const Index>> Read(const StoreDirectory& directory,
                                                           const std::string& name);

  std::vector<std::shared_ptr<const Index>> indexes_;  // The longest unread first.
};

}  // namespace kvtier::internal
