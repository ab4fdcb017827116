#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvtier/page_hasher.h"
#include "kvtier/types.h"

namespace kvtier {

namespace internal {
class LiveRequest;
}

// The leading tokens of a request that need no compute, by the fastest tier that has them. A token
// counts for the slowest tier that any layer group takes its page from.
struct Hit {
  int64_t device_tokens = 0;
  int64_t host_tokens = 0;
  // Those that its prefetch brought to the host.
  int64_t storage_tokens = 0;

  int64_t tokens() const { return device_tokens + host_tokens + storage_tokens; }
  bool operator==(const Hit&) const = default;
};

// A request's tokens and the cached pages found for them, which stay where they are while it
// lives. So that ranks stay alike, it also holds what the device has past the hit, until Begin or
// Truncate. It keeps its cache alive. Move-only; `Prefix()` and a moved-from one are empty.
// Thread-safe.
class Prefix {
 public:
  Prefix() = default;
  Prefix(Prefix&&) = default;
  Prefix& operator=(Prefix&&) = default;

  Hit hit() const;
  int64_t cached_tokens() const { return hit().tokens(); }
  // Falls back to the longest hit within the first `tokens`. With windows or states not every
  // length is one, so ranks repeat "minimum, then Truncate" until they agree.
  absl::Status Truncate(int64_t tokens) const;
  // Matches again, and returns how many tokens past the hit a running sequence has yet to compute
  // of its own prompt. That sequence will then cache them, so a request that stays queued until
  // this is 0 computes no common prefix twice.
  absl::StatusOr<int64_t> CatchUp() const;

 private:
  friend struct internal::Access;
  explicit Prefix(std::shared_ptr<internal::LiveRequest> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<internal::LiveRequest> impl_;
};

// A running request: its token ids, and pages for the tokens computed so far. Dropping it ends the
// request without blocking: its full pages stay cached, and no page is reused before its last step
// has run. It keeps its cache alive. Move-only; `Sequence()` and a moved-from one are empty.
// Thread-safe.
//
// While it is in a step that is neither committed nor dropped, Truncate, Fork and Suspend answer
// FailedPrecondition.
//
// It holds its pages' host copies only until a backup or an expedited fetch needs the room, unless
// it is suspended. Two sequences that compute the same page at once each keep their copy while both
// run, because page ids do not move. A cached page is never written again: a sequence that is
// rolled back into one copies it in its next step, which takes one more page.
class Sequence {
 public:
  Sequence() = default;
  Sequence(Sequence&&) = default;
  Sequence& operator=(Sequence&&) = default;

  // What the cache had when the sequence began.
  Hit hit() const;
  int64_t cached_tokens() const { return hit().tokens(); }
  // Tokens with KV: the cached ones and those of committed steps. The next step starts here.
  int64_t computed_tokens() const;
  // Tokens whose ids the cache has: the prompt and what was appended.
  int64_t known_tokens() const;
  // The known tokens that are not computed, up to the next point where a recurrent group wants a
  // step to end, so as to get a snapshot. A longer step is right too, but costs later hits.
  int64_t next_step_tokens() const;
  // From Suspend until the next Prepare that names it.
  bool suspended() const;
  // The device pages, in order. Pages that wait on the host for the next step are left out. An id
  // changes only when a shared page is copied on write, or on resuming.
  std::vector<PageId> pages() const { return pages(0); }
  // The same in any group, and empty for one that the model lacks. A window has kNoPage for the
  // pages that it has passed or that wait on the host. A recurrent group has only its state.
  std::vector<PageId> pages(int group) const;
  // Not OK once a transfer or the device has failed: the sequence's KV is then not to be trusted.
  absl::Status status() const;

  // Adds the ids of generated tokens, before or after the step that computes them. A full page
  // whose ids are known is cached at the next commit, or when the sequence ends.
  absl::Status Append(absl::Span<const Token> tokens) const;
  // Keeps at most the first `tokens`, both ids and KV: rolls back rejected speculative tokens.
  // A window is sure to allow that for the generated tokens of its last step, up to 64, and a
  // recurrent state never: FailedPrecondition. Fork first in that case. 0 is always allowed.
  absl::Status Truncate(int64_t tokens) const;

  // A second sequence with the same tokens, which shares all pages. A partial page is copied when
  // one of the two next writes to it. FailedPrecondition while the sequence is suspended, or has a
  // full page whose ids it lacks.
  absl::StatusOr<Sequence> Fork() const;

  // Backs up what the host lacks, the partial page included, and gives up the device pages at
  // once. The next step that names the sequence resumes it. ResourceExhausted, and no change, if
  // too few host pages can be had.
  absl::Status Suspend() const;

 private:
  friend struct internal::Access;
  explicit Sequence(std::shared_ptr<internal::LiveRequest> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<internal::LiveRequest> impl_;
};

}  // namespace kvtier
