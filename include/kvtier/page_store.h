#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "kvtier/types.h"

namespace kvtier {

// The storage tier: pages of bytes under opaque keys. It is a cache, and may forget any page at any
// time, but it never returns part of a page, a damaged one or another key's. kvtier/stores.h opens
// the built-in stores; an engine adds its own by overriding the four private functions.
//
// Calls block, may come from many threads at once, and return one status for each key, in order.
// They borrow keys and pages until they return and never touch them afterwards, even when they end
// by their deadline; work not done by then gets DeadlineExceeded. Pages are host memory, and no
// call is ordered with a stream. A key or a page outside the limits below fails the whole call with
// InvalidArgument. List a prefix's pages first to last: a store that must choose keeps a call's
// earlier keys longer.
//
// ResourceExhausted means that the store is full or smaller than the page, Unavailable that it is
// down, and FailedPrecondition that it is read-only. A KvCache takes NotFound to mean that the page
// should be written, and any other failure that the store is unwell. A store knows nothing of
// models: whatever tells two pages apart must be in their keys.
//
// Every page that a KvCache passes lies in its host pool, in the `bytes()` from
// `planes().front().At(0)`, so a store that uses RDMA can keep that pool and register it once.
// MemoryStore in tests/storage/store_support.cc is a whole example of a store.
//
// A later release may add fields with defaults to the end of Read and Write, and virtual functions
// that need no override. A store that wraps another should pass its items on whole.
class PageStore {
 public:
  // Neither may be empty. A key may hold any bytes.
  static constexpr int64_t kMaxKeyBytes = 64;
  static constexpr int64_t kMaxPageBytes = kGiB;

  struct Read {
    std::string_view key;
    absl::Span<std::byte> page;
  };
  struct Write {
    std::string_view key;
    absl::Span<const std::byte> page;
  };

  PageStore() = default;
  PageStore(const PageStore&) = delete;
  PageStore& operator=(const PageStore&) = delete;
  // No call may be in progress.
  virtual ~PageStore() = default;

  // OK, NotFound, or why the store cannot tell. A hint: only Get checks a page. It counts as a use
  // of the page, as Get and Put do.
  std::vector<absl::Status> Contains(absl::Span<const std::string_view> keys, absl::Time deadline);

  // OK if `page` now holds exactly what was put. NotFound if the key is absent, or its page is
  // damaged or of another size. After any status but OK the bytes of `page` are unspecified. The
  // pages must not overlap.
  std::vector<absl::Status> Get(absl::Span<const Read> reads, absl::Time deadline);

  // Adds or replaces pages; of two with one key, the later counts. After a failure the key has its
  // old page, the new one or none.
  std::vector<absl::Status> Put(absl::Span<const Write> writes, absl::Time deadline);

  // OK also for a key that was absent.
  std::vector<absl::Status> Erase(absl::Span<const std::string_view> keys, absl::Time deadline);

 private:
  // Each runs on the caller's thread, must keep the promises above, and sets `results[i]` for item
  // `i`. Its batch is not empty and is within the limits, and that of DoPut has no key twice. A
  // result left unset is a failure. If one throws, the items that it left unset are passed again
  // one by one, and those that throw again fail with Internal.
  virtual void DoContains(absl::Span<const std::string_view> keys, absl::Time deadline,
                          absl::Span<absl::Status> results) = 0;
  virtual void DoGet(absl::Span<const Read> reads, absl::Time deadline,
                     absl::Span<absl::Status> results) = 0;
  virtual void DoPut(absl::Span<const Write> writes, absl::Time deadline,
                     absl::Span<absl::Status> results) = 0;
  virtual void DoErase(absl::Span<const std::string_view> keys, absl::Time deadline,
                       absl::Span<absl::Status> results) = 0;
};

}  // namespace kvtier
