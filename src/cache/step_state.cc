#include "cache/step_state.h"

#include <utility>

#include "core/status.h"

namespace kvtier::internal {

StepState::StepState(std::shared_ptr<CacheState> cache, std::weak_ptr<DeferredSteps> deferred,
                     std::unique_ptr<OpenStep> step)
    : cache_(std::move(cache)),
      deferred_(std::move(deferred)),
      mutex_(cache_->mutex()),
      step_(std::move(step)) {}

StepState::~StepState() {
  if (!step_) return;
  if (absl::IsFailedPrecondition(step_->CheckNotCapturing())) {
    if (const std::shared_ptr<DeferredSteps> deferred = deferred_.lock()) {
      deferred->Add(std::move(step_));
      return;
    }
  }
  const MutexLock lock(mutex_);
  step_->Abandon();
}

OpenStep::Sizes StepState::sizes() const {
  const MutexLock lock(mutex_);
  return step_ ? step_->sizes() : OpenStep::Sizes();
}

absl::Status StepState::WhileOpen(absl::FunctionRef<absl::Status(const OpenStep&)> read) const {
  const MutexLock lock(mutex_);
  return step_ ? read(*step_) : Ended();
}

absl::Status StepState::Commit(Stream stream) {
  std::unique_ptr<OpenStep> ended;  // outlives the lock
  const MutexLock lock(mutex_);
  if (!step_) return Ended();
  KVTIER_RETURN_IF_ERROR(step_->Commit(stream));
  ended = std::move(step_);
  return absl::OkStatus();
}

}  // namespace kvtier::internal
