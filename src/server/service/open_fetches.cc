#include "server/service/open_fetches.h"

#include <algorithm>

#include "core/status.h"
#include "tier/key_checks.h"

namespace kvtier::internal {
namespace {

constexpr absl::Duration kKeptWhenDone = absl::Seconds(10);
// In keys. A fetch counts as some more, since each plan looks at all of them.
constexpr int64_t kMaxCost = int64_t{1} << 22;
constexpr int64_t kCostOfAFetch = 255;

}  // namespace

bool OpenFetches::Open::done() const { return std::ranges::all_of(parts, &Fetch::done); }

absl::Status OpenFetches::Start(int64_t number, const KeyList& list) {
  if (open_.contains(number)) return InvalidArgument("fetch ", number, " is open already");
  // Those that are present now may be absent by their turn.
  KVTIER_RETURN_IF_ERROR(
      CheckAbsentAreDistinct(list.keys, std::vector(list.keys.size(), kNoEntry)));
  Open open;
  const size_t length = list.each ? 1 : list.keys.size();
  const int64_t cost = kCostOfAFetch + length;
  for (size_t first = 0; first < list.keys.size() && cost_ + open.cost + cost <= kMaxCost;
       first += length) {
    StoreFetcher::Handle part =
        fetcher_.Begin(list.keys.subspan(first, length), /*generation=*/0, /*elsewhere=*/0);
    if (part->done()) continue;
    open.parts.push_back(std::move(part));
    open.cost += cost;
  }
  if (open.parts.empty()) return absl::OkStatus();
  cost_ += open.cost;
  open_.emplace(number, std::move(open));
  return absl::OkStatus();
}

void OpenFetches::Stop(int64_t number) {
  const auto stopped = open_.extract(number);
  if (stopped.empty()) return;
  cost_ -= stopped.mapped().cost;
  for (const StoreFetcher::Handle& part : stopped.mapped().parts) fetcher_.Stop(*part);
}

void OpenFetches::StopAll() {
  while (!open_.empty()) Stop(open_.begin()->first);
}

std::vector<int64_t> OpenFetches::Running() const {
  std::vector<int64_t> numbers;
  for (const auto& [number, open] : open_) {
    if (!open.done()) numbers.push_back(number);
  }
  return numbers;
}

void OpenFetches::Sweep(absl::Time now) {
  for (auto next = open_.begin(); next != open_.end();) {
    auto& [number, open] = *next++;
    if (open.done()) open.end = std::min(open.end, now + kKeptWhenDone);
    if (now >= open.end) Stop(number);
  }
}

}  // namespace kvtier::internal
