#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "kvtier/page_store.h"

namespace kvtier::internal {

// What the disk and Valkey stores offer the cache beyond PageStore. Thread-safe.
class BuiltInStore : public PageStore {
 public:
  // One user's pools, each with its size of page.
  struct Pool {
    int64_t page_bytes = 0;
    int64_t pages = 0;
  };

  // For logs and gauges, and never with a password: "file:///dir", "redis://host:port".
  virtual std::string name() const = 0;
  // It was opened to refuse every Put and Erase.
  virtual bool read_only() const = 0;
  // For a store that divides its room by size of page. It must not block.
  virtual void ExpectPagesOf(absl::Span<const Pool> /*pools*/) {}

  // Contains, which also settles who writes an absent page. The keys must be within the limits.
  //   OK        present; it counts as a use, in the same order as in Contains
  //   NotFound  absent, and the caller is to write it
  //   Aborted   absent, and another writer has claimed it
  // Any other status means that the store cannot tell. A claim ends at Unclaim, or by itself after
  // `lease`. Claims only save work: a store that cannot keep them answers as Contains does.
  virtual std::vector<absl::Status> Claim(absl::Span<const std::string_view> keys,
                                          absl::Duration lease, absl::Time deadline) = 0;
  // For keys that Claim gave to the caller, whether or not they were then written.
  virtual void Unclaim(absl::Span<const std::string_view> keys, absl::Time deadline) = 0;
};

inline absl::Status ClaimedPage() { return absl::AbortedError("another writer has claimed it"); }

}  // namespace kvtier::internal
