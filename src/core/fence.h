#pragma once

#include <memory>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace kvtier::internal {

// The end of some work, to ask for or to await. A device's event is one. Thread-safe.
class Fence {
 public:
  virtual ~Fence() = default;

  // An error means that the work has failed, and runs no further.
  virtual absl::StatusOr<bool> Reached() = 0;
  // DeadlineExceeded if it is not reached in time.
  virtual absl::Status Await(absl::Duration timeout) = 0;
  // True only if `other` is sure to be reached by the time that this is.
  virtual bool Follows(const Fence& other) const { return this == &other; }
};
// A null fence has always been reached.
using FencePtr = std::shared_ptr<Fence>;

// Distinct fences, in the order in which they were added. Not thread-safe.
class FenceSet {
 public:
  void Add(const FencePtr& fence) {
    if (!fence || (!fences_.empty() && fences_.back() == fence)) return;
    if (seen_.insert(fence.get()).second) fences_.push_back(fence);
  }

  auto begin() const { return fences_.begin(); }
  auto end() const { return fences_.end(); }

  // Awaits them all within one `timeout`, and returns the first error.
  absl::Status Await(absl::Duration timeout = absl::InfiniteDuration()) const;

 private:
  std::vector<FencePtr> fences_;
  absl::flat_hash_set<const Fence*> seen_;
};

}  // namespace kvtier::internal
