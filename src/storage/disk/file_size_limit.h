#pragma once

#include <csignal>
#include <cstdint>

namespace kvtier::internal {

// The length beyond which this process cannot write in any file: what `ulimit -f` sets.
int64_t FileSizeLimit();

// While it lives, a write of this thread's beyond that limit only fails with EFBIG. The SIGXFSZ
// that comes with it, and would end the process, is held back and dropped.
class NoFileSizeSignal {
 public:
  NoFileSizeSignal();
  NoFileSizeSignal(const NoFileSizeSignal&) = delete;
  ~NoFileSizeSignal();

 private:
  sigset_t signal_{};
  bool was_blocked_ = false;
};

}  // namespace kvtier::internal
