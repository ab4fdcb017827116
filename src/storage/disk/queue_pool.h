#pragma once

#include <memory>
#include <vector>

#include "core/mutex.h"
#include "storage/disk/page_queue.h"

namespace kvtier::internal {

// The queues of a store's calls, kept for later ones. Thread-safe.
class QueuePool {
 public:
  explicit QueuePool(bool use_io_uring) : use_io_uring_(use_io_uring) {}

  // A queue for the length of one call. However that ends, no page stays with the kernel.
  class Lease {
   public:
    explicit Lease(QueuePool& pool) : pool_(pool) {
      const MutexLock lock(pool_.mutex_);
      if (pool_.idle_.empty()) {
        queue_ = std::make_unique<PageQueue>(pool_.use_io_uring_);
      } else {
        queue_ = std::move(pool_.idle_.back());
        pool_.idle_.pop_back();
      }
    }
    ~Lease() {
      while (!queue_->empty()) queue_->Finish();
      if (queue_->is_spent()) return;
      const MutexLock lock(pool_.mutex_);
      pool_.idle_.push_back(std::move(queue_));
    }
    PageQueue* operator->() const { return queue_.get(); }

   private:
    QueuePool& pool_;
    std::unique_ptr<PageQueue> queue_;
  };

 private:
  const bool use_io_uring_;
  Mutex mutex_;
  std::vector<std::unique_ptr<PageQueue>> idle_ ABSL_GUARDED_BY(mutex_);
};

inline absl::Status TooLateForDisk() {
  return absl::DeadlineExceededError("the deadline passed before the disk store reached this key");
}

}  // namespace kvtier::internal
