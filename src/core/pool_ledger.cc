#include "core/pool_ledger.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kvtier/types.h"

namespace kvtier::internal {
namespace {

// The file is an array of entries. One counts while its first byte is locked, and the kernel drops
// the locks of a process that ends. The lock on the unused entry 0 guards the whole.
constexpr int64_t kEntryBytes = sizeof(PoolLedger::Entry);
constexpr int64_t kLedgerBytes = 64 * kKiB;
// A check takes milliseconds, so whoever keeps the lock for this long has been stopped.
constexpr absl::Duration kLedgerPatience = absl::Seconds(2);

bool SetLock(int file, int64_t offset, int16_t type) {
  struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
  return fcntl(file, F_OFD_SETLK, &lock) == 0;
}

// A pool also locks one byte of the folder, which says for how many ranks it is and in which file
// it is listed. That needs no room and no right to write, and outlasts the file's removal.
constexpr int64_t kMarksPerRanks = int64_t{1} << 40;
int64_t UnlistedMark(int64_t ranks) { return ranks * kMarksPerRanks; }
int64_t ListedMark(int64_t ranks, int file) {
  struct stat status = {};
  fstat(file, &status);
  return UnlistedMark(ranks) + 1 + static_cast<int64_t>(status.st_ino % (kMarksPerRanks - 2));
}

bool IsLocked(int file, int64_t offset, int64_t bytes = 1) {
  struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = offset, .l_len = bytes};
  return fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

bool PrepareAndLock(int file) {
  struct stat status = {};
  if (fstat(file, &status) != 0 || status.st_uid != geteuid()) return false;
  // Past ulimit -f the kernel would send SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 ||
                      std::cmp_less(limit.rlim_cur, kLedgerBytes) ||
                      posix_fallocate(file, 0, kLedgerBytes) != 0) {
    return false;
  }
  for (const absl::Time end = absl::Now() + kLedgerPatience; !SetLock(file, 0, F_WRLCK);) {
    if (errno != EAGAIN || absl::Now() >= end) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

int OpenLedgerFile(int folder) {
  const std::string name = absl::StrCat("kvtier-pools-1-", geteuid());
  const int file = openat(folder, name.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
  if (file < 0 || PrepareAndLock(file)) return file;
  close(file);
  return -1;
}

bool IsPlausible(const PoolLedger::Entry& entry) {
  constexpr int64_t kMostBytes = int64_t{1} << 50;  // so that the sum of all entries fits
  return entry.bytes > 0 && entry.bytes <= kMostBytes && entry.ranks > 0 &&
         entry.filled_bytes >= 0 && entry.filled_bytes <= entry.bytes;
}

}  // namespace

PoolLedger::PoolLedger(const std::string& root)
    : folder_(open((root + "/dev/shm").c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)),
      file_(OpenLedgerFile(folder_)) {}

PoolLedger::~PoolLedger() {
  if (folder_ >= 0) close(folder_);
  if (file_ < 0) return;
  SetLock(file_, 0, F_UNLCK);  // Closing would not do, if another thread has forked.
  close(file_);
}

PoolLedger::Listing PoolLedger::Others(int ranks) const {
  if (file_ < 0) return {};
  const int64_t first = UnlistedMark(ranks);
  const int64_t own = ListedMark(ranks, file_);
  Listing listing;
  listing.has_all_ranks = !IsLocked(folder_, first, own - first) &&
                          !IsLocked(folder_, own + 1, first + kMarksPerRanks - (own + 1));
  for (int64_t at = kEntryBytes; at < kLedgerBytes && IsLocked(file_, at, kLedgerBytes - at);
       at += kEntryBytes) {
    if (!IsLocked(file_, at)) continue;
    if (Entry entry; pread(file_, &entry, kEntryBytes, at) == kEntryBytes && IsPlausible(entry)) {
      listing.entries.push_back(entry);
    } else {
      listing.has_all_ranks = false;
    }
  }
  return listing;
}

void PoolLedger::Add(const Entry& entry) {
  if (file_ >= 0) {
    int64_t at = kEntryBytes;
    while (at < kLedgerBytes && IsLocked(file_, at)) at += kEntryBytes;
    if (at < kLedgerBytes && pwrite(file_, &entry, kEntryBytes, at) == kEntryBytes &&
        SetLock(file_, at, F_WRLCK)) {
      offset_ = at;
    }
  }
  SetLock(folder_, offset_ == 0 ? UnlistedMark(entry.ranks) : ListedMark(entry.ranks, file_),
          F_RDLCK);
  if (file_ >= 0) SetLock(file_, 0, F_UNLCK);
}

void PoolLedger::NoteFilled(int64_t bytes) const {
  if (offset_ == 0) return;
  std::ignore = pwrite(file_, &bytes, sizeof(bytes), offset_ + offsetof(Entry, filled_bytes));
}

}  // namespace kvtier::internal
