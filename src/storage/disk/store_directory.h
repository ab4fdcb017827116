#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "storage/disk/file.h"
#include "storage/disk/segment.h"

namespace kvtier::internal {

// A disk store's directory. A writer's is locked against other writers, where the file system has
// locks. One thread at a time may change it, and must hold a NoFileSizeSignal.
class StoreDirectory {
 public:
  // What the directory itself and its format file are reckoned to take.
  static constexpr int64_t kOverheadBytes = 4 * kBlockBytes;

  // Refuses what is neither a store nor empty. A writer makes an empty or missing directory a
  // store.
  static absl::StatusOr<StoreDirectory> Open(const std::string& path, FileAccess access,
                                             const FileCalls& calls);

  StoreDirectory(StoreDirectory&&) = default;
  ~StoreDirectory();

  // This process is a forked child of the opener, whose store it still is.
  bool is_inherited() const { return getpid() != opener_; }

  const std::string& path() const { return path_; }

  bool HasFormatFile() const;
  absl::StatusOr<std::vector<std::string>> ListSegments() const;
  absl::StatusOr<std::unique_ptr<DiskSegment>> OpenSegment(const std::string& name) const;
  // False once somebody has removed its file.
  bool Holds(const DiskSegment& segment) const;

  // The rest are for a writer.

  // Opens all segments. If none is refused, deletes those without a valid header.
  absl::StatusOr<std::vector<std::unique_ptr<DiskSegment>>> OpenSegments();
  absl::StatusOr<std::unique_ptr<DiskSegment>> CreateSegment(SegmentShape shape);
  // Spares a file that has taken the segment's name.
  absl::Status Delete(const DiskSegment& segment);

 private:
  StoreDirectory(std::string path, File directory, FileAccess access)
      : path_(std::move(path)), directory_(std::move(directory)), access_(access) {}

  absl::Status Lock();
  absl::StatusOr<std::vector<std::string>> List() const;
  absl::Status CheckContent() const;
  absl::Status CheckIsSegment(const std::string& name) const;
  absl::Status CheckFormat() const;
  // Writes the format file if it is missing.
  absl::Status EnsureFormat();
  absl::Status Unlink(const std::string& name);

  std::string path_;
  File directory_;
  FileAccess access_;
  bool is_locked_ = false;
  pid_t opener_ = getpid();
};

}  // namespace kvtier::internal
