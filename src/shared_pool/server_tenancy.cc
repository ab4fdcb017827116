#include "shared_pool/server_tenancy.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/time/clock.h"
#include "core/access.h"
#include "core/host_memory.h"
#include "core/log.h"
#include "core/status.h"
#include "runtime/pool_state.h"

namespace kvtier::internal {
namespace {

// Every CUDA call of the process waits while a piece is pinned or unpinned.
constexpr int64_t kPieceBytes = kGiB;
constexpr absl::Duration kBetweenPieces = absl::Milliseconds(2);
constexpr absl::Duration kShortestPause = absl::Milliseconds(100);
constexpr absl::Duration kLongestPause = absl::Minutes(1);
constexpr absl::Duration kBetweenLooks = absl::Milliseconds(100);

std::shared_ptr<const Tenancy::Term> WithTicket(const std::shared_ptr<const Tenancy::Term>& term,
                                                Backlog& backlog) {
  return {std::make_shared<std::pair<Backlog::Ticket, std::shared_ptr<const Tenancy::Term>>>(
              backlog.Begin(), term),
          term.get()};
}

}  // namespace

ServerTenancy::ServerTenancy(Device device, KvGeometry geometry, std::shared_ptr<Client> client,
                             std::shared_ptr<std::byte> room, int64_t room_bytes, Bell bell)
    : device_(std::move(device)),
      geometry_(std::move(geometry)),
      client_(std::move(client)),
      room_(std::move(room)),
      room_bytes_(room_bytes),
      bell_(std::make_shared<Bell>(std::move(bell))) {}

absl::StatusOr<std::unique_ptr<ServerTenancy>> ServerTenancy::Create(
    Device device, KvGeometry geometry, std::shared_ptr<Client> client) {
  // The next server may be larger, though not than the machine.
  const std::shared_ptr<const Membership> first = client->membership();
  const int64_t room_bytes =
      std::max(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), first ? first->bytes() : 0);
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> room, ReserveAddresses(room_bytes));
  KVTIER_ASSIGN_OR_RETURN(Bell bell, Bell::Create());
  std::unique_ptr<ServerTenancy> tenancy(new ServerTenancy(std::move(device), std::move(geometry),
                                                           std::move(client), std::move(room),
                                                           room_bytes, std::move(bell)));
  tenancy->client_->Subscribe(tenancy->bell_);
  KVTIER_RETURN_IF_ERROR(tenancy->MoveIn());
  try {
    tenancy->thread_ = std::thread(&ServerTenancy::Follow, tenancy.get());
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot start a thread: ", error.what()));
  }
  return tenancy;
}

ServerTenancy::~ServerTenancy() {
  closing_ = true;
  bell_->Ring();
  if (thread_.joinable()) thread_.join();
}

absl::StatusOr<std::shared_ptr<const Tenancy::Term>> ServerTenancy::Enter() {
  const MutexLock lock(mutex_);
  if (!term_) return Gone();
  return WithTicket(term_, transfers_);
}

absl::StatusOr<std::shared_ptr<const Tenancy::Term>> ServerTenancy::Prolong() {
  const MutexLock lock(mutex_);
  if (!term_ || is_ending_) return Gone();
  return WithTicket(term_, prolongations_);
}

absl::Status ServerTenancy::Gone() const {
  return absl::UnavailableError(absl::StrCat("the server on ", client_->joiner().socket(),
                                             " has gone, and no other's memory is pinned yet"));
}

void ServerTenancy::Await(const Backlog& backlog) const {
  const FencePtr jobs = backlog.SoFar();
  while (!closing_ && !jobs->Await(kBetweenLooks).ok()) continue;
}

absl::Status ServerTenancy::MoveIn() {
  KVTIER_ASSIGN_OR_RETURN(const Client::Pool pool, client_->OpenPool(client_->deadline()));
  const Membership& membership = *pool.membership;
  KVTIER_RETURN_IF_ERROR(CheckPageCount(geometry_, membership.pages()));
  KVTIER_RETURN_IF_ERROR(CheckRange("the pool's size", membership.bytes(), 1, room_bytes_));
  auto stay = std::make_unique<Stay>(Stay{.membership = pool.membership});
  KVTIER_ASSIGN_OR_RETURN(stay->mapping, membership.Map(pool.memory, room_));
  madvise(base(), membership.bytes(), MADV_DONTFORK);
  KVTIER_ASSIGN_OR_RETURN(stay->pinning,
                          Pin(*Access::Impl(device_), {{base(), base() + membership.bytes()}},
                              membership.stride(), kPieceBytes));
  const MutexLock lock(mutex_);
  term_ =
      std::make_shared<Term>(Term{membership.first_id(), membership.pages(), stay->pinning.ends});
  stay_ = std::move(stay);
  return absl::OkStatus();
}

void ServerTenancy::MoveOut() {
  {
    const MutexLock lock(mutex_);
    is_ending_ = true;
  }
  Await(prolongations_);
  {
    const MutexLock lock(mutex_);
    term_.reset();
    is_ending_ = false;
  }
  // The last owner may be the thread that reports the transfers' ends.
  Await(transfers_);
  for (auto& pieces = stay_->pinning.registrations; !closing_ && !pieces.empty();) {
    pieces.pop_back();
    if (!pieces.empty()) absl::SleepFor(kBetweenPieces);
  }
  stay_.reset();
}

void ServerTenancy::Follow() {
  pthread_setname_np(pthread_self(), "kvtier-pin");
  absl::Status last_failure;
  absl::Duration pause;
  for (bell_->Silence(); !closing_; bell_->Silence()) {
    if (stay_ && stay_->membership != client_->membership()) MoveOut();
    const absl::Status status =
        stay_ || closing_ || !client_->membership() ? absl::OkStatus() : MoveIn();
    if (std::exchange(last_failure, status) != status && !status.ok()) {
      Log(LogLevel::kWarning, absl::StrCat("cannot pin the server's memory: ", status.message()));
    }
    pause =
        status.ok() ? absl::ZeroDuration() : std::clamp(2 * pause, kShortestPause, kLongestPause);
    bell_->Await(status.ok() ? absl::InfiniteFuture() : absl::Now() + pause);
  }
}

}  // namespace kvtier::internal
