#include "cache/step_state.h"

#include <utility>

#include "core/status.h"

namespace kvtier::internal {
namespace {

absl::Status CheckNotCapturing(const OpenStep& step) {
  return step.cache().link().backend().CheckNotCapturing(step.stream());
}

}  // namespace

DeferredSteps::~DeferredSteps() {
  for (const std::unique_ptr<OpenStep>& step : steps_) {
    const MutexLock lock(step->cache().mutex());
    step->AbandonWithoutStream();
  }
}

void DeferredSteps::Add(std::unique_ptr<OpenStep> step) {
  const MutexLock lock(mutex_);
  steps_.push_back(std::move(step));
}

void DeferredSteps::Abandon(Stream stream) {
  const MutexLock lock(mutex_);
  std::erase_if(steps_, [&](const std::unique_ptr<OpenStep>& step) {
    if (step->stream() != stream || !CheckNotCapturing(*step).ok()) return false;
    const MutexLock cache_lock(step->cache().mutex());
    step->Abandon();
    return true;
  });
}

StepState::StepState(std::shared_ptr<CacheState> cache, std::weak_ptr<DeferredSteps> deferred,
                     std::unique_ptr<OpenStep> step)
    : cache_(std::move(cache)),
      deferred_(std::move(deferred)),
      mutex_(cache_->mutex()),
      step_(std::move(step)) {}

StepState::~StepState() {
  if (!step_) return;
  if (absl::IsFailedPrecondition(CheckNotCapturing(*step_))) {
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
