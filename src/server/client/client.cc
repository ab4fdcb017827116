#include "server/client/client.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/time/clock.h"
#include "core/host_memory.h"
#include "core/page_ids.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

// One answer serves all fetches, so that a scheduler that asks about each costs one round trip.
constexpr absl::Duration kBetweenPolls = absl::Microseconds(200);

WireRequest RequestFor(Verb verb, absl::Span<const PageKey> keys, bool each) {
  WireRequest request = internal::RequestFor(verb, keys);
  request.each = each;
  return request;
}

}  // namespace

Client::Client(Joiner joiner, Bell bell, absl::Duration timeout)
    : timeout_(timeout),
      channel_(mutex_, std::move(joiner), std::move(bell),
               std::bind_front(&Client::OnServerChanged, this)) {}

absl::StatusOr<std::shared_ptr<Client>> Client::Connect(Joiner joiner, absl::Duration timeout) {
  if (timeout <= absl::ZeroDuration() || timeout > absl::Hours(1)) {
    return InvalidArgument("timeout is ", absl::FormatDuration(timeout),
                           "; it must be positive and at most 1h");
  }
  KVTIER_ASSIGN_OR_RETURN(Bell bell, Bell::Create());
  std::shared_ptr<Client> client(new Client(std::move(joiner), std::move(bell), timeout));
  KVTIER_RETURN_IF_ERROR(client->channel_.Start());
  return client;
}

void Client::OnServerChanged(ServerChannel::Change change) {
  mutex_.AssertHeld();
  if (change == ServerChannel::Change::kNewPool) {
    holds_.MakeAllStale();
    reservations_.MakeAllStale();
  }
  open_fetches_.clear();
  running_fetches_.clear();
  mapping_.reset();
  for (const std::weak_ptr<const Bell>& subscriber : subscribers_) {
    if (const std::shared_ptr<const Bell> bell = subscriber.lock()) bell->Ring();
  }
}

bool Client::connected() const {
  const MutexLock lock(mutex_);
  return channel_.responsive();
}

std::shared_ptr<const Membership> Client::membership() const {
  const MutexLock lock(mutex_);
  return channel_.membership();
}

void Client::Subscribe(const std::shared_ptr<const Bell>& bell) {
  const MutexLock lock(mutex_);
  std::erase_if(subscribers_, [](const auto& subscriber) { return subscriber.expired(); });
  subscribers_.push_back(bell);
}

absl::StatusOr<WireReply> Client::CallLocked(const WireRequest& request, absl::Time deadline) {
  WireReply reply = channel_.Call(request, deadline).value_or(WireReply());
  KVTIER_RETURN_IF_ERROR(StatusOf(reply));
  return reply;
}

absl::StatusOr<WireReply> Client::Call(const WireRequest& request, absl::Time deadline) {
  const MutexLock lock(mutex_);
  return CallLocked(request, deadline);
}

std::vector<HostPageId> Client::IdsOf(const std::vector<int32_t>& pages) const {
  if (pages.empty()) return {};
  const HostPageId first = channel_.membership()->first_id();
  std::vector<HostPageId> ids(pages.size());
  std::ranges::transform(pages, ids.begin(),
                         [&](int32_t page) { return page < 0 ? kNoHostPage : first + page; });
  return ids;
}

absl::StatusOr<std::vector<HostPageId>> Client::Hold(absl::Span<const PageKey> keys, bool each,
                                                     absl::Time deadline) {
  KVTIER_RETURN_IF_ERROR(CheckKeyCount(keys));
  if (keys.empty()) return std::vector<HostPageId>();
  const WireRequest request = RequestFor(Verb::kHold, keys, each);
  const MutexLock lock(mutex_);
  KVTIER_ASSIGN_OR_RETURN(WireReply reply, CallLocked(request, deadline));
  std::vector<PageKey> held;
  held.reserve(reply.entries.size());
  for (size_t i = 0; i < reply.entries.size(); ++i) {
    if (reply.entries[i] >= 0) held.push_back(keys.at(i));
  }
  std::erase(reply.entries, -1);
  holds_.Add(std::move(held), std::move(reply.entries));
  std::vector<HostPageId> ids = IdsOf(reply.pages);
  if (each) ids.resize(keys.size(), kNoHostPage);
  return ids;
}

absl::StatusOr<HostReservation> Client::Reserve(absl::Span<const PageKey> keys,
                                                const std::optional<PageKey>& parent, bool each,
                                                absl::Time deadline) {
  KVTIER_RETURN_IF_ERROR(CheckKeyCount(keys));
  const MutexLock lock(mutex_);
  // A key that is reserved twice could be published by the job whose page is gone.
  const absl::Span<const PageKey> fresh = keys.first(reservations_.CountFresh(keys));
  WireRequest request = RequestFor(Verb::kReserve, fresh, each);
  if (parent) request.parent.assign(parent->bytes.begin(), parent->bytes.end());
  std::optional<WireReply> reply = fresh.empty() ? std::nullopt : channel_.Call(request, deadline);
  if (!reply) return HostReservation{.unplaced = std::ssize(keys)};
  KVTIER_RETURN_IF_ERROR(StatusOf(*reply));
  HostReservation result = {.pages = IdsOf(reply->pages),
                            .positions = {reply->positions.begin(), reply->positions.end()},
                            .unplaced = reply->count + std::ssize(keys) - std::ssize(fresh),
                            .evicted = std::move(reply->keys)};
  result.keys.reserve(result.positions.size());
  for (const int64_t position : result.positions) result.keys.push_back(keys.at(position));
  reservations_.Add(result.keys, std::move(reply->entries));
  return result;
}

absl::Status Client::End(Verb verb, absl::Span<const PageKey> keys, absl::Time deadline) {
  KVTIER_RETURN_IF_ERROR(CheckKeyCount(keys));
  WireRequest request = internal::RequestFor(verb);
  const MutexLock lock(mutex_);
  KVTIER_ASSIGN_OR_RETURN(request.entries, verb == Verb::kRelease
                                               ? holds_.Remove(keys, "is not held")
                                               : reservations_.Remove(keys, "is not reserved"));
  if (request.entries.empty()) return absl::OkStatus();
  return StatusOf(channel_.Deliver(std::move(request), deadline).value_or(WireReply()));
}

CacheEvents Client::TakeEvents(absl::Time deadline) {
  const MutexLock lock(mutex_);
  CacheEvents events = UnpackEvents(
      channel_.Call(internal::RequestFor(Verb::kTakeEvents), deadline).value_or(WireReply()));
  events.lost += channel_.TakeLostEvents();
  return events;
}

void Client::NoteRunning(const WireReply& reply) {
  running_fetches_ = {reply.fetches.begin(), reply.fetches.end()};
  next_poll_ = absl::Now() + kBetweenPolls;
}

absl::StatusOr<int64_t> Client::StartFetch(absl::Span<const PageKey> keys, bool each,
                                           absl::Time deadline) {
  KVTIER_RETURN_IF_ERROR(CheckKeyCount(keys));
  WireRequest request = RequestFor(Verb::kStartFetch, keys, each);
  const MutexLock lock(mutex_);
  request.fetch = next_fetch_++;
  if (!channel_.responsive()) return request.fetch;
  KVTIER_ASSIGN_OR_RETURN(const WireReply reply, CallLocked(request, deadline));
  NoteRunning(reply);
  open_fetches_.insert(request.fetch);
  return request.fetch;
}

bool Client::IsFetchDone(int64_t fetch, absl::Time deadline) {
  const MutexLock lock(mutex_);
  if (running_fetches_.contains(fetch) && absl::Now() >= next_poll_) {
    NoteRunning(
        channel_.Call(internal::RequestFor(Verb::kPollFetches), deadline).value_or(WireReply()));
  }
  return !running_fetches_.contains(fetch);
}

void Client::StopFetch(int64_t fetch, absl::Time deadline) {
  WireRequest request = internal::RequestFor(Verb::kStopFetch);
  request.fetch = fetch;
  const MutexLock lock(mutex_);
  if (open_fetches_.erase(fetch) > 0) channel_.Deliver(std::move(request), deadline);
}

absl::StatusOr<Client::Pool> Client::OpenPoolLocked(absl::Time deadline) {
  const std::optional<WireReply> reply = channel_.Call(internal::RequestFor(Verb::kMap), deadline);
  if (!reply) {
    return absl::UnavailableError(
        absl::StrCat("the server on ", joiner().socket(), " has gone or does not answer"));
  }
  KVTIER_RETURN_IF_ERROR(StatusOf(*reply));
  return Pool{channel_.membership(), channel_.TakeDescriptor()};
}

absl::StatusOr<Client::Pool> Client::OpenPool(absl::Time deadline) {
  const MutexLock lock(mutex_);
  return OpenPoolLocked(deadline);
}

absl::StatusOr<std::shared_ptr<std::byte>> Client::Page(HostPageId id, absl::Time deadline) {
  const MutexLock lock(mutex_);
  if (!mapping_) {
    KVTIER_ASSIGN_OR_RETURN(const Pool pool, OpenPoolLocked(deadline));
    KVTIER_ASSIGN_OR_RETURN(const std::shared_ptr<std::byte> room,
                            ReserveAddresses(pool.membership->bytes()));
    KVTIER_ASSIGN_OR_RETURN(mapping_, pool.membership->Map(pool.memory, room));
  }
  const std::shared_ptr<const Membership> pool = channel_.membership();
  KVTIER_RETURN_IF_ERROR(CheckPageId("id", id, pool->first_id(), pool->pages()));
  return std::shared_ptr<std::byte>(mapping_,
                                    mapping_.get() + (id - pool->first_id()) * pool->stride());
}

}  // namespace kvtier::internal
