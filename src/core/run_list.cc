#include "core/run_list.h"

#include <algorithm>
#include <iterator>

namespace kvtier::internal {

RunList::RunList(PageId begin, PageId end) {
  if (end > begin) Insert(begin, end - begin);
}

std::vector<PageId> RunList::Take(int64_t count) {
  std::vector<PageId> pages;
  pages.reserve(count);
  while (std::ssize(pages) < count) {
    const auto wanted = static_cast<PageId>(count - pages.size());
    auto run = by_length_.lower_bound({wanted, 0});
    if (run == by_length_.end()) --run;
    const auto [length, begin] = *run;
    const PageId taken = std::min(length, wanted);
    Erase(lengths_.find(begin));
    if (taken < length) Insert(begin + taken, length - taken);
    for (PageId page = begin; page < begin + taken; ++page) pages.push_back(page);
  }
  return pages;
}

void RunList::Give(absl::Span<const PageId> pages) {
  for (size_t i = 0; i < pages.size();) {
    // Eviction returns a prefix last page first, so a run may grow at either end.
    PageId begin = pages[i];
    PageId end = begin + 1;
    for (++i; i < pages.size(); ++i) {
      if (pages[i] == end) {
        ++end;
      } else if (pages[i] == begin - 1) {
        --begin;
      } else {
        break;
      }
    }
    InsertMerged(begin, end);
  }
}

void RunList::Insert(PageId begin, PageId length) {
  lengths_.emplace(begin, length);
  by_length_.emplace(length, begin);
  size_ += length;
}

void RunList::Erase(RunsByStart::iterator run) {
  size_ -= run->second;
  by_length_.erase({run->second, run->first});
  lengths_.erase(run);
}

void RunList::InsertMerged(PageId begin, PageId end) {
  const auto after = lengths_.lower_bound(begin);
  if (after != lengths_.begin()) {
    if (const auto before = std::prev(after); before->first + before->second == begin) {
      begin = before->first;
      Erase(before);
    }
  }
  if (after != lengths_.end() && after->first == end) {
    end += after->second;
    Erase(after);
  }
  Insert(begin, end - begin);
}

}  // namespace kvtier::internal
