#include "core/pool_ledger.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace kvtier::internal {
namespace {

// The file is an array of entries. One counts while its first byte is locked, and the kernel drops
// the locks of a process that ends. The lock on the unused entry 0 guards the whole.
constexpr int64_t kEntryBytes = sizeof(PoolLedger::Entry);
constexpr int64_t kFirstLedgerPage = 4096;
constexpr rlim_t kLedgerBytes = 1 << 20;
// A check takes milliseconds, so whoever keeps the lock for this long has been stopped.
constexpr absl::Duration kLedgerPatience = absl::Seconds(2);

bool SetLock(int file, int64_t offset, int16_t type) {
  struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
  return fcntl(file, F_OFD_SETLK, &lock) == 0;
}

bool IsLocked(int file, int64_t offset) {
  struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
  return fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

}  // namespace

std::unique_ptr<PoolLedger> PoolLedger::Open(const std::string& root) {
  const std::string path = absl::StrCat(root, "/dev/shm/kvtier-pools-1-", geteuid());
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
  if (file < 0) return nullptr;
  std::unique_ptr<PoolLedger> ledger(new PoolLedger(file));
  struct stat status = {};
  if (fstat(file, &status) != 0 || status.st_uid != geteuid()) return nullptr;
  // Where the file has no room, or ulimit -f allows none, ranks could not see each other.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < kLedgerBytes ||
                      posix_fallocate(file, 0, kFirstLedgerPage) != 0) {
    return nullptr;
  }
  for (const absl::Time end = absl::Now() + kLedgerPatience; !SetLock(file, 0, F_WRLCK);) {
    if (errno != EAGAIN || absl::Now() >= end) return nullptr;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return ledger;
}

PoolLedger::~PoolLedger() {
  SetLock(file_, 0, F_UNLCK);  // Closing would not do, if another thread has forked.
  close(file_);
}

std::vector<PoolLedger::Entry> PoolLedger::Others() const {
  std::vector<Entry> entries;
  Entry entry;
  for (int64_t at = kEntryBytes; pread(file_, &entry, kEntryBytes, at) == kEntryBytes;
       at += kEntryBytes) {
    if (IsLocked(file_, at)) entries.push_back(entry);
  }
  return entries;
}

bool PoolLedger::Add(const Entry& entry) {
  offset_ = kEntryBytes;
  while (IsLocked(file_, offset_)) offset_ += kEntryBytes;
  return pwrite(file_, &entry, kEntryBytes, offset_) == kEntryBytes &&
         SetLock(file_, offset_, F_WRLCK) && SetLock(file_, 0, F_UNLCK);
}

void PoolLedger::NoteFilled(int64_t bytes) const {
  std::ignore = pwrite(file_, &bytes, sizeof(bytes), offset_ + offsetof(Entry, filled_bytes));
}

}  // namespace kvtier::internal
