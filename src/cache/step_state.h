#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cache/cache_state.h"
#include "cache/sequence_state.h"

namespace kvtier::internal {

struct StepRow {
  std::shared_ptr<SequenceState> sequence;
  int64_t tokens = 0;

  int64_t length() const { return sequence->computed + tokens; }
};

// What a Step points to. The cache's lock guards it. Dropping a row can end its sequence, which
// takes that lock, so rows are dropped outside it.
class StepState {
 public:
  StepState(std::shared_ptr<CacheState> owner, Stream prepared_on)
      : cache(std::move(owner)), stream(prepared_on) {}
  // Takes the lock, and abandons the step if it is open.
  ~StepState();
  StepState(const StepState&) = delete;
  StepState& operator=(const StepState&) = delete;

  // Takes the lock.
  absl::Status Commit(Stream commit_stream);

  const std::shared_ptr<CacheState> cache;
  const Stream stream;
  std::vector<StepRow> rows;
  // Its own load, and earlier ones that may still be filling its pages.
  std::vector<Transfer> loads;
  bool open = false;
  // While it is among the cache's deferred steps, `stream` may no longer exist.
  bool deferred = false;

 private:
  // The point behind all that an abandoned step has queued, or null once that has run.
  EventPtr FindEnd();
  // Ends the rows' part in the step, behind `end`.
  void Close(const EventPtr& end);
};

// Abandons the deferred steps of `stream`, unless it is still being captured. Takes the lock.
void AbandonDeferredSteps(CacheState& cache, Stream stream);

// Gives every row of `step` its pages and opens it, or changes no sequence. Needs the lock.
absl::Status PrepareStep(StepState& step);

}  // namespace kvtier::internal
