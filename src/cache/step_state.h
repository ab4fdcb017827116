#pragma once

#include <memory>

#include "cache/deferred_steps.h"
#include "cache/open_step.h"
#include "core/mutex.h"

namespace kvtier::internal {

// What a Step points to. Its calls take the cache's lock.
class StepState {
 public:
  StepState(std::shared_ptr<CacheState> cache, std::weak_ptr<DeferredSteps> deferred,
            std::unique_ptr<OpenStep> step);
  // Abandons the step if it is open.
  ~StepState();
  StepState(const StepState&) = delete;
  StepState& operator=(const StepState&) = delete;

  static absl::Status Ended() { return absl::FailedPreconditionError("the step has ended"); }

  // Zeros once it has ended.
  OpenStep::Sizes sizes() const;
  absl::Status WhileOpen(absl::FunctionRef<absl::Status(const OpenStep&)> read) const;
  absl::Status Commit(Stream stream);

 private:
  const std::shared_ptr<CacheState> cache_;
  const std::weak_ptr<DeferredSteps> deferred_;
  Mutex& mutex_;
  // Null once it has ended.
  std::unique_ptr<OpenStep> step_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::internal
