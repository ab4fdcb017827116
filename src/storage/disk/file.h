#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace kvtier::internal {

// The unit of direct I/O, and of the disk store's layout.
inline constexpr int64_t kBlockBytes = 4096;

constexpr int64_t RoundUpToBlock(int64_t bytes) {
  return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
}

// A failed system call as a store's callers see it: ResourceExhausted if room ran out, and
// otherwise Unavailable, never a code that would blame their key or their input.
absl::Status DiskError(int error, absl::string_view action);

// The system calls that tests replace in order to make a disk slow, full or particular.
struct FileCalls {
  std::function<ssize_t(int, const iovec*, int, off_t)> read = ::preadv;
  std::function<ssize_t(int, const iovec*, int, off_t)> write = ::pwritev;
  std::function<int(int, int, off_t, off_t)> allocate = ::fallocate;
  std::function<int(int, int)> lock = ::flock;
};

// Owns a descriptor, or none if that is negative. `calls` must outlive it.
class File {
 public:
  File(int fd, const FileCalls& calls) : fd_(fd), calls_(&calls) {}
  File(File&& other) noexcept : fd_(std::exchange(other.fd_, -1)), calls_(other.calls_) {}
  ~File();

  int fd() const { return fd_; }
  bool is_open() const { return fd_ >= 0; }
  const FileCalls& calls() const { return *calls_; }

  // Opens a file of this directory, never through a link. On failure errno says why.
  File OpenChild(const char* name, int flags) const;

  // False if this directory's `name` is gone or is another file. True if that cannot be told.
  bool HasChild(const char* name, const File& file) const;

  // Returns the bytes read, which are fewer than asked only at the end of the file.
  absl::StatusOr<int64_t> Read(int64_t offset, absl::Span<std::byte> bytes) const;
  absl::Status Write(int64_t offset, absl::Span<const std::byte> bytes) const;

 private:
  int fd_;
  const FileCalls* calls_;
};

}  // namespace kvtier::internal
