#pragma once

#include <memory>

#include "core/fence.h"

namespace kvtier::internal {

// Jobs that end in any order, and fences for those begun so far. Thread-safe, and takes no lock but
// its own.
class Backlog {
 public:
  // A job lasts until the last copy of its ticket is dropped.
  using Ticket = std::shared_ptr<void>;

  // `what` names the jobs when a wait times out.
  explicit Backlog(const char* what);

  Ticket Begin();
  // Reached once the jobs that have begun by now have ended.
  FencePtr SoFar() const;

 private:
  class Jobs;
  class Mark;

  const std::shared_ptr<Jobs> jobs_;
};

}  // namespace kvtier::internal
