#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "storage/disk/file.h"
#include "storage/disk/segment.h"

namespace kvtier::internal {

// A disk store's directory, locked against every other opener. Not thread-safe.
class StoreDirectory {
 public:
  // What the directory itself and its format file are reckoned to take.
  static constexpr int64_t kOverheadBytes = 4 * kBlockBytes;

  // Makes an empty or missing directory a store. Refuses anything else that is not one.
  static absl::StatusOr<StoreDirectory> Open(const std::string& path, bool direct_io,
                                             const FileCalls& calls);

  StoreDirectory(StoreDirectory&&) = default;
  ~StoreDirectory();

  // This process is a forked child of the opener, whose store it still is.
  bool is_inherited() const { return getpid() != opener_; }

  // Opens all segments. If none is refused, deletes those without a valid header.
  absl::StatusOr<std::vector<std::unique_ptr<Segment>>> OpenSegments();

  absl::StatusOr<std::unique_ptr<Segment>> CreateSegment(SegmentShape shape);
  absl::Status Delete(const std::string& name);

 private:
  StoreDirectory(File directory, bool direct_io)
      : directory_(std::move(directory)), direct_io_(direct_io) {}

  absl::StatusOr<std::vector<std::string>> List() const;
  absl::Status CheckFormat() const;
  absl::Status WriteFormat() const;

  File directory_;
  bool direct_io_;
  pid_t opener_ = getpid();
};

}  // namespace kvtier::internal
