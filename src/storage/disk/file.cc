#include "storage/disk/file.h"

#include <sys/stat.h>

#include <cerrno>

namespace kvtier::internal {

absl::Status DiskError(int error, absl::string_view action) {
  const absl::Status status = absl::ErrnoToStatus(error, action);
  if (error == EFBIG) return absl::ResourceExhaustedError(status.message());
  return absl::IsResourceExhausted(status) ? status : absl::UnavailableError(status.message());
}

File::~File() {
  if (is_open()) close(fd_);
}

File File::OpenChild(const char* name, int flags) const {
  return {openat(fd_, name, flags | O_CLOEXEC | O_NOFOLLOW, 0600), *calls_};
}

bool File::HasChild(const char* name, const File& file) const {
  struct stat named {};
  struct stat held {};
  if (fstatat(fd_, name, &named, AT_SYMLINK_NOFOLLOW) != 0)
    return errno != ENOENT && errno != ESTALE;
  if (fstat(file.fd(), &held) != 0) return errno != ENOENT && errno != ESTALE;
  return named.st_dev == held.st_dev && named.st_ino == held.st_ino;
}

absl::StatusOr<int64_t> File::Read(int64_t offset, absl::Span<std::byte> bytes) const {
  int64_t done = 0;
  while (done < bytes.size()) {
    const iovec rest{bytes.data() + done, bytes.size() - done};
    const ssize_t count = calls_->read(fd_, &rest, 1, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return DiskError(errno, "cannot read from the disk store");
    if (count == 0) break;
    done += count;
  }
  return done;
}

absl::Status File::Write(int64_t offset, absl::Span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const iovec rest{const_cast<std::byte*>(bytes.data()), bytes.size()};
    const ssize_t count = calls_->write(fd_, &rest, 1, offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return DiskError(count < 0 ? errno : EIO, "cannot write to the disk store");
    bytes.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

}  // namespace kvtier::internal
