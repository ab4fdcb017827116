#pragma once

#include <memory>
#include <vector>

#include "cache/open_step.h"
#include "core/mutex.h"

namespace kvtier::internal {

// Steps that were dropped while their stream was being captured, when no event can mark their end.
// They keep the cache alive, so it is the KvCache handles that own this. Thread-safe, and called
// without the cache's lock.
class DeferredSteps {
 public:
  ~DeferredSteps();

  void Add(std::unique_ptr<OpenStep> step);
  // Abandons those of `stream`, unless it is still being captured.
  void Abandon(Stream stream);

 private:
  Mutex mutex_;
  std::vector<std::unique_ptr<OpenStep>> steps_ ABSL_GUARDED_BY(mutex_);
};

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
