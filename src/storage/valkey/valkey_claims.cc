#include "storage/valkey/valkey_claims.h"

#include <algorithm>

#include "core/log.h"
#include "core/status.h"
#include "storage/built_in_store.h"

namespace kvtier::internal {
namespace {

constexpr auto kPause = std::chrono::seconds(1);

// KEYS are the page and its claim. A proxy routes a script by its first key, and cannot load one,
// so the text goes with every call. A full server lets a script finish once it has written, which
// is all that the DEL is for. PSETEX leaves the server's count of SETs a count of pages.
constexpr char kClaim[] =
    "local r,c=redis.call,KEYS[2] "
    "if r('TOUCH',KEYS[1])>0 then return 1 end "
    "if r('EXISTS',c)>0 then return 2 end "
    "r('DEL',c) r('PSETEX',c,ARGV[1],'') return 0";
constexpr char kUnclaim[] = "return redis.call('DEL',KEYS[2])";

// It starts as the page's name does, which a user's ACL may demand.
std::string ClaimName(const std::string& page) {
  if (HashedPart(page).size() < page.size()) return page + ":claim";
  return absl::StrCat(page, ":claim{", page, "}");
}

}  // namespace

ValkeyBatch ValkeyClaims::BatchFor(const std::vector<std::string>& names) {
  ValkeyBatch batch{.optional = true};
  for (const std::string& name : names) batch.items.push_back({servers_.OwnerOf(HashSlot(name))});
  return batch;
}

std::vector<absl::Status> ValkeyClaims::Claim(const std::vector<std::string>& names,
                                              absl::Duration lease, absl::Time deadline) {
  lease = std::clamp(lease, absl::Milliseconds(1), absl::Hours(24 * 365));
  const std::string milliseconds = absl::StrCat(absl::ToInt64Milliseconds(lease));
  const std::array answers = {AbsentPage(), absl::OkStatus(), ClaimedPage()};
  ValkeyBatch batch = BatchFor(names);
  batch.command = [&](size_t i) {
    return Command::Of({"EVAL", kClaim, "2", names[i], ClaimName(names[i]), milliseconds});
  };
  batch.result = [&](size_t /*item*/, const Reply& reply) {
    KVTIER_RETURN_IF_ERROR(Expect(reply, REDIS_REPLY_INTEGER));
    return answers[std::clamp<int64_t>(reply.value.integer, 0, 2)];
  };
  std::vector<absl::Status> results = RunBatch(servers_, options_, batch, deadline);
  if (std::ranges::any_of(results, absl::IsNotFound)) {
    const SteadyClock::time_point end = SteadyClock::now() + absl::ToChronoNanoseconds(lease);
    SteadyClock::time_point last = last_lease_end_;
    while (last < end && !last_lease_end_.compare_exchange_weak(last, end)) {
    }
  }
  return results;
}

void ValkeyClaims::Unclaim(const std::vector<std::string>& names, absl::Time deadline) {
  if (SteadyClock::now() > last_lease_end_.load()) return;
  ValkeyBatch batch = BatchFor(names);
  batch.command = [&](size_t i) {
    return Command::Of({"EVAL", kUnclaim, "2", names[i], ClaimName(names[i])});
  };
  batch.result = [](size_t /*item*/, const Reply& /*reply*/) { return absl::OkStatus(); };
  RunBatch(servers_, options_, batch, deadline);
}

void ValkeyClaims::Pause(const absl::Status& refusal) {
  if (pause_end_.exchange(SteadyClock::now() + kPause) != SteadyClock::time_point()) return;
  Log(LogLevel::kInfo,
      absl::StrCat("several caches may write the same page while claims are refused: ",
                   refusal.message()));
}

}  // namespace kvtier::internal
