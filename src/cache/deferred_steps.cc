#include "cache/deferred_steps.h"

#include <utility>

namespace kvtier::internal {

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
    if (step->stream() != stream || !step->CheckNotCapturing().ok()) return false;
    const MutexLock cache_lock(step->cache().mutex());
    step->Abandon();
    return true;
  });
}

}  // namespace kvtier::internal
