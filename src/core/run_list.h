#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "kvtier/types.h"

namespace kvtier::internal {

// Free page ids, kept as maximal runs so that allocations stay contiguous under churn.
// Deterministic. Not thread-safe.
class RunList {
 public:
  // Pages `begin` to `end - 1` start free.
  RunList(PageId begin, PageId end);

  int64_t size() const { return size_; }

  // Takes `count <= size()` pages in the fewest runs, each ascending: the longest runs whole, and
  // the rest from the shortest run that holds it.
  std::vector<PageId> Take(int64_t count);
  // `pages` are distinct and not free, in any order.
  void Give(absl::Span<const PageId> pages);

 private:
  using RunsByStart = std::map<PageId, PageId>;

  void Insert(PageId begin, PageId length);
  void Erase(RunsByStart::iterator run);
  void InsertMerged(PageId begin, PageId end);

  RunsByStart lengths_;
  std::set<std::pair<PageId, PageId>> by_length_;  // (length, begin)
  int64_t size_ = 0;
};

}  // namespace kvtier::internal
