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

}  // namespace kvtier::internal
