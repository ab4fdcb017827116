#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kvtier/sequence.h"

namespace kvtier {

namespace internal {
class PrefetchState;
}

// A queued request whose pages are being fetched from storage into host pages, which it holds
// unless a backup needs the room. Dropping it stops the fetch without blocking; what has come stays
// cached. It keeps its cache alive. Move-only; `Prefetch()` and a moved-from one are empty.
// Thread-safe.
//
// Prefetches go oldest first, and give way youngest first. All stores of a stack are asked at once.
// A page is read from the nearest that has it, and copied to those nearer still; one that has not
// answered in 50 ms is passed over if another has the page. With several layer groups it takes one
// more round trip, to find the longest hit that is whole in all, and falls back to an earlier one
// if a page fails to come.
class Prefetch {
 public:
  Prefetch() = default;
  Prefetch(Prefetch&&) = default;
  Prefetch& operator=(Prefetch&&) = default;

  // Whether waiting would bring nothing more. One that waits at the quota is not done, unless it
  // fills the quota alone, or no room has been made for StorageOptions::timeout.
  bool done() const;
  // Blocks until it is done, without taking it, or returns DeadlineExceeded.
  absl::Status Await(absl::Duration timeout = absl::InfiniteDuration()) const;
  // Its request is the next to be admitted. From now on the fetch goes first, has no quota and
  // gives way to nobody, and it also brings what memory has lost since it began. Like a Prefix, it
  // holds the pages that both tiers have. Does not block. If the host has no room the fetch ends
  // early, and Take or another Expedite starts it again.
  void Expedite() const;

  // Expedites the fetch and waits up to `timeout` for it, stops it, and matches the request as
  // KvCache::Match does. So a zero timeout takes what has arrived, and an infinite one all that can
  // be had. A page that storage fails to deliver only ends the hit. FailedPrecondition on a second
  // call.
  absl::StatusOr<Prefix> Take(absl::Duration timeout) const;

 private:
  friend struct internal::Access;
  explicit Prefetch(std::shared_ptr<internal::PrefetchState> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<internal::PrefetchState> impl_;
};

}  // namespace kvtier
