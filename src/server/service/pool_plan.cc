#include "server/service/pool_plan.h"

#include <algorithm>

#include "core/host_memory.h"
#include "index/entry_table.h"

namespace kvtier::internal {
namespace {

// A pool starts on a huge page, so that its clients map it in huge pages, unless the memory is so
// small that the gaps would count.
int64_t GrainOf(int64_t total) { return total >= 128 * kHugePage ? kHugePage : kSystemPage; }

// The index of tiny pages would take more memory than they do.
int64_t MostPages(int64_t bytes) {
  return std::clamp<int64_t>(bytes / kKiB, 1 << 20, EntryTable::kMaxCapacity);
}

Extent LargestGap(int64_t total, std::vector<Extent> taken) {
  taken.push_back({total, 0});
  std::ranges::sort(taken, {}, &Extent::offset);
  Extent largest;
  int64_t from = 0;
  for (const Extent& next : taken) {
    if (next.offset - from > largest.bytes) largest = {from, next.offset - from};
    from = RoundUp(next.offset + next.bytes, GrainOf(total));
  }
  return largest;
}

}  // namespace

std::optional<std::vector<Extent>> PlanPools(absl::Span<const PoolWish> wishes, int64_t budget,
                                             int64_t total, std::vector<Extent> taken) {
  const Extent gap = LargestGap(total, std::move(taken));
  const int64_t end = gap.offset + std::min(gap.bytes, budget);
  std::vector<Extent> extents;
  for (int64_t offset = gap.offset; !wishes.empty(); wishes.remove_prefix(1)) {
    double weights = 0;
    for (const PoolWish& wish : wishes) weights += wish.weight;
    const auto [stride, weight] = wishes.front();
    const auto bytes = static_cast<int64_t>((end - offset) * (weight / weights));
    const int64_t pages = std::min(bytes / stride, MostPages(bytes));
    if (pages < 1) return std::nullopt;
    extents.push_back({offset, pages * stride});
    offset = RoundUp(offset + pages * stride, GrainOf(total));
  }
  return extents;
}

}  // namespace kvtier::internal
