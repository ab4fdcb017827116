#include "storage/disk/file_size_limit.h"

#include <pthread.h>
#include <sys/resource.h>

#include <algorithm>

namespace kvtier::internal {

int64_t FileSizeLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0) return INT64_MAX;
  return std::min<rlim_t>(limit.rlim_cur, INT64_MAX);
}

NoFileSizeSignal::NoFileSizeSignal() {
  sigemptyset(&signal_);
  sigaddset(&signal_, SIGXFSZ);
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &signal_, &before);
  was_blocked_ = sigismember(&before, SIGXFSZ) == 1;
}

// The kernel sends the signal to the thread that wrote.
NoFileSizeSignal::~NoFileSizeSignal() {
  const timespec no_wait{};
  sigtimedwait(&signal_, nullptr, &no_wait);
  if (!was_blocked_) pthread_sigmask(SIG_UNBLOCK, &signal_, nullptr);
}

}  // namespace kvtier::internal
