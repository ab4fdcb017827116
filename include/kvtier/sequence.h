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

// The leading tokens of a request that need no compute, by the fastest tier that has them.
struct Hit {
  int64_t device_tokens = 0;
  int64_t host_tokens = 0;
  // Those that its prefetch brought to the host.
  int64_t storage_tokens = 0;

  int64_t tokens() const { return device_tokens + host_tokens + storage_tokens; }
  bool operator==(const Hit&) const = default;
};

// A request's tokens and the cached pages found for them, which stay where they are while it
// lives. It keeps its cache alive. Move-only; `Prefix()` and a moved-from one are empty.
// Thread-safe.
class Prefix {
 public:
  Prefix() = default;
  Prefix(Prefix&&) = default;
  Prefix& operator=(Prefix&&) = default;

  Hit hit() const;
  int64_t cached_tokens() const { return hit().tokens(); }
  // Lets go of all but the whole pages within the first `tokens`. Ranks use it to agree.
  absl::Status Truncate(int64_t tokens) const;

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
  // The device pages, in order. Pages that wait on the host for the next step are left out. An id
  // changes only when a shared page is copied on write, or on resuming.
  std::vector<PageId> pages() const;
  // Not OK once a transfer or the device has failed: the sequence's KV is then not to be trusted.
  absl::Status status() const;

  // Adds the ids of generated tokens, before or after the step that computes them. A full page
  // whose ids are known is cached at the next commit, or when the sequence ends.
  absl::Status Append(absl::Span<const Token> tokens) const;
  // Keeps at most the first `tokens`, both ids and KV: rolls back rejected speculative tokens.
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
