#include "storage/disk/store_directory.h"

#include <dirent.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/log.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

constexpr char kFormatFile[] = "kvtier-store";
constexpr char kUnfinishedFormatFile[] = "kvtier-store.new";
constexpr char kFormatPrefix[] = "kvtier disk store, format ";
constexpr char kSegmentPrefix[] = "segment-";

bool IsSegmentName(absl::string_view name) {
  return absl::ConsumePrefix(&name, kSegmentPrefix) && !name.empty() &&
         std::all_of(name.begin(), name.end(), absl::ascii_isdigit);
}

// Like mkdir -p. Only the last directory is private.
absl::Status MakeDirectories(std::string path) {
  while (path.size() > 1 && path.back() == '/') path.pop_back();
  for (size_t end = path.find('/', 1); end != std::string::npos; end = path.find('/', end + 1)) {
    mkdir(path.substr(0, end).c_str(), 0777);  // A failure that matters shows below.
  }
  if (mkdir(path.c_str(), 0700) == 0 || errno == EEXIST) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot create the directory");
}

}  // namespace

absl::StatusOr<StoreDirectory> StoreDirectory::Open(const std::string& path, FileAccess access,
                                                    const FileCalls& calls) {
  if (!access.read_only) KVTIER_RETURN_IF_ERROR(MakeDirectories(path));
  File file(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), calls);
  if (!file.is_open()) return absl::ErrnoToStatus(errno, "cannot open the directory");
  StoreDirectory directory(path, std::move(file), access);
  if (!access.read_only) KVTIER_RETURN_IF_ERROR(directory.Lock());
  KVTIER_RETURN_IF_ERROR(directory.CheckContent());
  if (!access.read_only) KVTIER_RETURN_IF_ERROR(directory.EnsureFormat());
  return directory;
}

absl::Status StoreDirectory::Lock() {
  is_locked_ = directory_.calls().lock(directory_.fd(), LOCK_EX | LOCK_NB) == 0;
  if (is_locked_) return absl::OkStatus();
  if (errno == EWOULDBLOCK) {
    return absl::FailedPreconditionError(
        "it is already open, in this process or another; give each rank a directory of its own, or "
        "open it with read_only");
  }
  // Two writers would overwrite each other's pages, which their checksums turn into misses.
  const absl::Status cause = absl::ErrnoToStatus(errno, "flock");
  Log(LogLevel::kWarning,
      absl::StrCat("the disk store ", path_, " cannot be locked (", cause.message(),
                   "); make sure that it has no other writer"));
  return absl::OkStatus();
}

// Segments prove by their headers that they are a store's, even once the format file is gone.
absl::Status StoreDirectory::CheckContent() const {
  KVTIER_ASSIGN_OR_RETURN(const std::vector<std::string> names, List());
  if (std::find(names.begin(), names.end(), kFormatFile) != names.end()) return CheckFormat();
  for (const std::string& name : names) {
    if (name == kUnfinishedFormatFile || name == "lost+found") continue;
    KVTIER_RETURN_IF_ERROR(CheckIsSegment(name));
  }
  return absl::OkStatus();
}

// A file that has been removed since it was listed passes.
absl::Status StoreDirectory::CheckIsSegment(const std::string& name) const {
  if (IsSegmentName(name)) {
    const absl::Status status = DiskSegment::Open(directory_, name, {.read_only = true}).status();
    if (status.ok() || absl::IsNotFound(status)) return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the directory is neither a store nor empty: it holds \"", name, "\""));
}

// Closing alone would leave the lock with any forked child, and a child must not give it away.
StoreDirectory::~StoreDirectory() {
  if (directory_.is_open() && is_locked_ && !is_inherited())
    directory_.calls().lock(directory_.fd(), LOCK_UN);
}

absl::StatusOr<std::vector<std::string>> StoreDirectory::List() const {
  const int fd = openat(directory_.fd(), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  DIR* listing = fd < 0 ? nullptr : fdopendir(fd);
  if (listing == nullptr) {
    const int error = errno;
    if (fd >= 0) close(fd);
    return absl::ErrnoToStatus(error, "cannot list the directory");
  }
  std::vector<std::string> names;
  while (const dirent* entry = (errno = 0, readdir(listing))) {
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  const int error = errno;
  closedir(listing);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot list the directory");
  std::sort(names.begin(), names.end());
  return names;
}

absl::Status StoreDirectory::CheckFormat() const {
  const File file = directory_.OpenChild(kFormatFile, O_RDONLY | O_NONBLOCK);
  if (!file.is_open()) return absl::ErrnoToStatus(errno, absl::StrCat("cannot open ", kFormatFile));
  std::array<std::byte, 64> bytes{};
  KVTIER_ASSIGN_OR_RETURN(const int64_t size, file.Read(0, absl::MakeSpan(bytes)));
  absl::string_view text(reinterpret_cast<const char*>(bytes.data()), size);
  int version = 0;
  if (!absl::ConsumePrefix(&text, kFormatPrefix) ||
      !absl::SimpleAtoi(text.substr(0, text.find('\n')), &version)) {
    return absl::FailedPreconditionError(
        absl::StrCat("the directory is not a store: its file ", kFormatFile, " names no format"));
  }
  if (version == kFormatVersion) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("it is of format ", version, "; this release reads format ", kFormatVersion));
}

bool StoreDirectory::HasFormatFile() const {
  return faccessat(directory_.fd(), kFormatFile, F_OK, 0) == 0;
}

absl::Status StoreDirectory::EnsureFormat() {
  if (HasFormatFile()) return absl::OkStatus();
  // Beside the format file, somebody's own "segment-0" would pass for a leftover and be deleted.
  KVTIER_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListSegments());
  for (const std::string& name : names) KVTIER_RETURN_IF_ERROR(CheckIsSegment(name));
  unlinkat(directory_.fd(), kUnfinishedFormatFile, 0);
  const File file = directory_.OpenChild(kUnfinishedFormatFile, O_WRONLY | O_CREAT | O_EXCL);
  if (!file.is_open()) return absl::ErrnoToStatus(errno, "cannot write in the directory");
  KVTIER_RETURN_IF_ERROR(file.Write(0, AsBytes(absl::StrCat(kFormatPrefix, kFormatVersion, "\n"))));
  // An unfinished segment without this file would be refused, so it reaches the disk before any
  // exists.
  if (fsync(file.fd()) != 0 ||
      renameat(directory_.fd(), kUnfinishedFormatFile, directory_.fd(), kFormatFile) != 0 ||
      (fsync(directory_.fd()) != 0 && errno != EINVAL)) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", kFormatFile));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> StoreDirectory::ListSegments() const {
  KVTIER_ASSIGN_OR_RETURN(std::vector<std::string> names, List());
  std::erase_if(names, [](const std::string& name) { return !IsSegmentName(name); });
  return names;
}

absl::StatusOr<std::unique_ptr<DiskSegment>> StoreDirectory::OpenSegment(
    const std::string& name) const {
  return DiskSegment::Open(directory_, name, access_);
}

bool StoreDirectory::Holds(const DiskSegment& segment) const {
  return directory_.HasChild(segment.name().c_str(), segment.file());
}

absl::StatusOr<std::vector<std::unique_ptr<DiskSegment>>> StoreDirectory::OpenSegments() {
  KVTIER_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListSegments());
  std::vector<std::unique_ptr<DiskSegment>> segments;
  std::vector<std::string> leftovers;
  for (const std::string& name : names) {
    absl::StatusOr<std::unique_ptr<DiskSegment>> segment = OpenSegment(name);
    if (segment.ok()) {
      segments.push_back(*std::move(segment));
    } else if (absl::IsDataLoss(segment.status())) {
      leftovers.push_back(name);
    } else if (!absl::IsNotFound(segment.status())) {
      return segment.status();
    }
  }
  for (const std::string& name : leftovers) KVTIER_RETURN_IF_ERROR(Unlink(name));
  return segments;
}

absl::StatusOr<std::unique_ptr<DiskSegment>> StoreDirectory::CreateSegment(SegmentShape shape) {
  if (const absl::Status status = EnsureFormat(); !status.ok()) {
    return absl::IsResourceExhausted(status) ? status : absl::UnavailableError(status.message());
  }
  for (int number = 0;; ++number) {
    absl::StatusOr<std::unique_ptr<DiskSegment>> segment = DiskSegment::Create(
        directory_, absl::StrCat(kSegmentPrefix, number), shape, access_.direct_io);
    if (!absl::IsAlreadyExists(segment.status())) return segment;
  }
}

absl::Status StoreDirectory::Delete(const DiskSegment& segment) {
  return Holds(segment) ? Unlink(segment.name()) : absl::OkStatus();
}

absl::Status StoreDirectory::Unlink(const std::string& name) {
  if (unlinkat(directory_.fd(), name.c_str(), 0) == 0 || errno == ENOENT) return absl::OkStatus();
  return DiskError(errno, absl::StrCat("cannot delete ", name));
}

}  // namespace kvtier::internal
