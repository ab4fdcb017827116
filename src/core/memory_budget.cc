#include "core/memory_budget.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "core/memory_limits.h"
#include "core/status.h"
#include "kvtier/types.h"

namespace kvtier::internal {
namespace {

struct Demand {
  absl::string_view what;
  int64_t bytes;
  int ranks;
};

// What other pools hold, or have been granted.
struct OtherPools {
  // The ranks that are missing from the ledger. Empty if any rank may be there already.
  std::optional<int64_t> unlisted_ranks;
  // Granted, but not yet missing from what is available.
  int64_t unfilled_on_machine = 0;
  int64_t unfilled_in_container = 0;
};

std::string InGiB(double bytes) { return absl::StrFormat("%.2f GiB", bytes / kGiB); }

absl::Status CheckLimit(const Demand& demand, const MemoryLimit& limit, const OtherPools& others) {
  const double all = static_cast<double>(demand.bytes) * demand.ranks;
  const std::string all_need =
      absl::StrCat(demand.ranks, " host pools of ", InGiB(demand.bytes), " need ", InGiB(all));
  if (limit.holds_all_ranks && demand.ranks > 1 && demand.bytes > limit.total / demand.ranks) {
    return absl::ResourceExhaustedError(
        absl::StrCat(all_need, ", but the ", limit.holder, " has ", InGiB(limit.total)));
  }
  const int64_t unfilled =
      limit.of_machine ? others.unfilled_on_machine : others.unfilled_in_container;
  const int64_t room = std::max<int64_t>(limit.available - unfilled, 0);
  const auto lacks = [&](absl::string_view need) {
    return absl::ResourceExhaustedError(absl::StrCat(
        need, ", but the ", limit.holder, " has ", InGiB(room), " available of ",
        InGiB(limit.total),
        unfilled > 0 ? absl::StrCat(", after ", InGiB(unfilled), " for pools that are starting")
                     : ""));
  };
  if (demand.bytes > room) return lacks(absl::StrCat(demand.what, " needs ", InGiB(demand.bytes)));
  if (!limit.holds_all_ranks || !others.unlisted_ranks) return absl::OkStatus();
  const double to_come =
      static_cast<double>(demand.bytes) * static_cast<double>(*others.unlisted_ranks) -
      static_cast<double>(limit.used_elsewhere);
  if (to_come <= static_cast<double>(room)) return absl::OkStatus();
  return lacks(to_come == all
                   ? all_need
                   : absl::StrCat(all_need, ", ", InGiB(to_come), " of it still to come"));
}

OtherPools SumUp(const PoolLedger::Listing& listing, const PoolLedger::Entry& own) {
  OtherPools others;
  int64_t unlisted_ranks = own.ranks;
  for (const PoolLedger::Entry& entry : listing.entries) {
    if (entry.ranks == own.ranks) --unlisted_ranks;
    const int64_t unfilled = entry.bytes - entry.filled_bytes;
    others.unfilled_on_machine += unfilled;
    if (entry.container == own.container) others.unfilled_in_container += unfilled;
  }
  if (listing.has_all_ranks) others.unlisted_ranks = unlisted_ranks;
  return others;
}

absl::StatusOr<MemoryGrant> Grant(const Demand& demand, const std::string& root) {
  const PoolLedger::Entry own = {demand.bytes, demand.ranks, ContainerId(root)};
  auto ledger = std::make_unique<PoolLedger>(root);
  const std::vector<MemoryLimit> limits = ReadMemoryLimits(root);
  // Read after the limits, so that what is filled meanwhile is not counted twice.
  const OtherPools others = SumUp(ledger->Others(demand.ranks), own);
  for (const MemoryLimit& limit : limits) KVTIER_RETURN_IF_ERROR(CheckLimit(demand, limit, others));
  ledger->Add(own);
  return MemoryGrant(std::move(ledger));
}

}  // namespace

absl::StatusOr<MemoryGrant> GrantPoolMemory(int64_t bytes, int ranks, const std::string& root) {
  return Grant({"the host pool", bytes, ranks}, root);
}

absl::StatusOr<MemoryGrant> AwaitMemory(absl::string_view what, int64_t bytes,
                                        absl::Duration patience) {
  constexpr absl::Duration kBetweenLooks = absl::Milliseconds(20);
  const auto too_small = [&](const MemoryLimit& limit) { return bytes > limit.total; };
  for (const absl::Time end = absl::Now() + patience;; absl::SleepFor(kBetweenLooks)) {
    absl::StatusOr<MemoryGrant> grant = Grant({what, bytes, 1}, "");
    if (grant.ok() || absl::Now() >= end || std::ranges::any_of(ReadMemoryLimits(""), too_small)) {
      return grant;
    }
  }
}

}  // namespace kvtier::internal
