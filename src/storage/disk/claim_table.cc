#include "storage/disk/claim_table.h"

#include <algorithm>

namespace kvtier::internal {

bool ClaimTable::TryClaim(std::string_view key, absl::Duration lease) {
  const auto now = std::chrono::steady_clock::now();
  if (ends_.size() >= next_sweep_) {
    absl::erase_if(ends_, [&](const auto& claim) { return claim.second <= now; });
    next_sweep_ = 2 * ends_.size() + 1024;
  }
  const auto [claim, is_new] = ends_.try_emplace(std::string(key));
  if (!is_new && now < claim->second) return false;
  claim->second = now + absl::ToChronoNanoseconds(std::min(lease, absl::Hours(24 * 365)));
  return true;
}

}  // namespace kvtier::internal
