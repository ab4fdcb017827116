#include "server/service/leases.h"

#include <algorithm>

#include "absl/time/clock.h"

namespace kvtier::internal {
namespace {

// Any number of leases can share their pages, so the quota alone does not bound them.
constexpr int64_t kMaxTips = 65536;

}  // namespace

int64_t Leases::Set(const std::string& name, absl::Span<const PageKey> keys, absl::Duration time) {
  Lease lease = {.end = absl::Now() + time};
  if (const auto old = leases_.extract(name)) {
    lease.end = std::max(lease.end, old.mapped().end);
    LetGo(old.mapped());
  }
  std::vector<EntryId> found;
  if (time > absl::ZeroDuration()) tier_.table().FindRun(keys, found);
  pins_.Recount();
  int64_t kept = 0;
  for (const EntryId id : found) {
    if (tips_ == kMaxTips || !pins_.TryAdd(id, quota_)) break;
    if (kept++ > 0 && tier_[id].parent() == lease.tips.back()) {
      pins_.Remove(std::exchange(lease.tips.back(), id));
    } else {
      lease.tips.push_back(id);
      ++tips_;
    }
  }
  if (kept == 0) return 0;
  first_end_ = std::min(first_end_, lease.end);
  leases_.emplace(name, std::move(lease));
  return kept;
}

void Leases::LetGo(const Lease& lease) {
  for (const EntryId id : lease.tips) pins_.Remove(id);
  tips_ -= std::ssize(lease.tips);
}

void Leases::Expire(absl::Time now) {
  if (now < first_end_) return;
  first_end_ = absl::InfiniteFuture();
  for (auto lease = leases_.begin(); lease != leases_.end();) {
    if (lease->second.end > now) {
      first_end_ = std::min(first_end_, lease++->second.end);
    } else {
      LetGo(lease->second);
      lease = leases_.erase(lease);
    }
  }
}

}  // namespace kvtier::internal
