#include "core/backlog.h"

#include <cstdint>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/mutex.h"

namespace kvtier::internal {

class Backlog::Jobs {
 public:
  explicit Jobs(const char* what) : what_(what) {}

  int64_t begun() {
    const MutexLock lock(mutex_);
    return begun_;
  }

  int64_t Begin() {
    const MutexLock lock(mutex_);
    return *running_.insert(running_.end(), begun_++);
  }

  void End(int64_t job) {
    const MutexLock lock(mutex_);
    if (job == *running_.begin()) oldest_ended_.NotifyAll();
    running_.erase(job);
  }

  absl::Status AwaitFirst(int64_t count, absl::Duration timeout) {
    const MutexLock lock(mutex_);
    const auto ended = [&] {
      mutex_.AssertHeld();
      return running_.empty() || *running_.begin() >= count;
    };
    if (oldest_ended_.Await(mutex_, ended, timeout)) return absl::OkStatus();
    return absl::DeadlineExceededError(absl::StrCat(what_, " are still running"));
  }

 private:
  const char* const what_;
  Mutex mutex_;
  Condition oldest_ended_;
  std::set<int64_t> running_ ABSL_GUARDED_BY(mutex_);
  int64_t begun_ ABSL_GUARDED_BY(mutex_) = 0;
};

class Backlog::Mark final : public Fence {
 public:
  explicit Mark(std::shared_ptr<Jobs> jobs) : jobs_(std::move(jobs)), count_(jobs_->begun()) {}

  absl::StatusOr<bool> Reached() override { return Await(absl::ZeroDuration()).ok(); }
  absl::Status Await(absl::Duration timeout) override { return jobs_->AwaitFirst(count_, timeout); }

 private:
  const std::shared_ptr<Jobs> jobs_;
  const int64_t count_;
};

Backlog::Backlog(const char* what) : jobs_(std::make_shared<Jobs>(what)) {}

Backlog::Ticket Backlog::Begin() {
  return {jobs_.get(), [jobs = jobs_, job = jobs_->Begin()](void*) { jobs->End(job); }};
}

FencePtr Backlog::SoFar() const { return std::make_shared<Mark>(jobs_); }

}  // namespace kvtier::internal
