#include "server/service/dialogue.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <string_view>

#include "absl/time/clock.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

constexpr absl::Duration kLongestStoreCall = absl::Seconds(10);

uint8_t CodeOf(const absl::Status& status) { return static_cast<uint8_t>(status.code()); }

std::string_view ViewOf(const PageKey& key) {
  return {reinterpret_cast<const char*>(key.bytes.data()), PageKey::kBytes};
}

absl::Time DeadlineOf(const WireRequest& request) {
  return absl::Now() + std::min(absl::Nanoseconds(request.nanoseconds), kLongestStoreCall);
}

std::vector<uint8_t> Find(const PoolSet& pools, const WireRequest& request) {
  const absl::Span<const PageKey> keys = request.keys;
  std::vector<uint8_t> codes(keys.size(), CodeOf(absl::NotFoundError("")));
  std::vector<std::string_view> views(keys.size());
  std::ranges::transform(keys, views.begin(), ViewOf);
  // The store is told of every use, so that it keeps what memory keeps.
  if (PageStore* store = pools.store()) {
    std::ranges::transform(store->Contains(views, DeadlineOf(request)), codes.begin(), CodeOf);
  }
  for (const std::shared_ptr<ServedPool>& pool : pools.pools()) {
    const std::vector<uint8_t> found = pool->Find(keys);
    for (size_t i = 0; i < keys.size(); ++i) codes[i] = found[i] != 0 ? 0 : codes[i];
  }
  return codes;
}

// Memory comes first, so that nothing is left to be stored after the store has been cleaned.
std::vector<uint8_t> Erase(const PoolSet& pools, const WireRequest& request) {
  const absl::Span<const PageKey> keys = request.keys;
  std::vector<uint8_t> codes(keys.size());
  for (const std::shared_ptr<ServedPool>& pool : pools.pools()) {
    const std::vector<uint8_t> stays = pool->Erase(keys);
    for (size_t i = 0; i < keys.size(); ++i) {
      if (stays[i] != 0) codes[i] = CodeOf(absl::AbortedError(""));
    }
  }
  if (pools.store() == nullptr) return codes;
  std::vector<std::string_view> views(keys.size());
  std::ranges::transform(keys, views.begin(), ViewOf);
  const std::vector<absl::Status> results = pools.store()->Erase(views, DeadlineOf(request));
  for (size_t i = 0; i < keys.size(); ++i) codes[i] = codes[i] != 0 ? codes[i] : CodeOf(results[i]);
  return codes;
}

}  // namespace

Dialogue::Answer Dialogue::Reply(MessageSocket::Bytes request, Descriptor descriptor) {
  Answer answer;
  const absl::StatusOr<WireRequest> parsed = ParseRequest(request);
  const absl::Status status =
      parsed.ok() ? Serve(*parsed, std::move(descriptor), answer) : parsed.status();
  return status.ok() ? std::move(answer) : Answer{ReplyWith(status)};
}

absl::Status Dialogue::Serve(const WireRequest& request, Descriptor descriptor, Answer& answer) {
  WireReply& reply = answer.reply;
  switch (request.verb) {
    case Verb::kStatus:
      PackStatus(pools_.status(), reply);
      return absl::OkStatus();
    case Verb::kClear:
      for (const std::shared_ptr<ServedPool>& pool : pools_.pools()) {
        const ClearedPages cleared = pool->Clear();
        reply.count += cleared.removed;
        reply.kept += cleared.kept;
      }
      return absl::OkStatus();
    case Verb::kFind:
      reply.codes = Find(pools_, request);
      return absl::OkStatus();
    case Verb::kErase:
      reply.codes = Erase(pools_, request);
      return absl::OkStatus();
    case Verb::kJoin:
      return Join(request, std::move(descriptor), answer);
    default:
      if (!member_) return absl::FailedPreconditionError("the connection has joined no pool");
      has_used_pool_ = true;
      return ServePool(request, answer);
  }
}

absl::Status Dialogue::Join(const WireRequest& request, Descriptor process, Answer& answer) {
  if (member_) return absl::FailedPreconditionError("the connection has joined a pool already");
  if (!request.join) return InvalidArgument("the request names no pool");
  KVTIER_ASSIGN_OR_RETURN(watch_, ExitWatch::Create(std::move(process)));
  KVTIER_ASSIGN_OR_RETURN(member_, pools_.Join(*request.join, process_));
  seat_ = &member_->pool->TakeSeat(member_->attachment, request.join->max_events);
  answer.reply.grant = std::make_unique<wire::Grant>(member_->grant);
  answer.descriptor = watch_->TakeToken();
  return absl::OkStatus();
}

absl::Status Dialogue::ServePool(const WireRequest& request, Answer& answer) {
  ServedPool& pool = *member_->pool;
  WireReply& reply = answer.reply;
  KeyList list = {request.keys, request.each};
  if (!request.parent.empty()) list.parent = KeysIn(request.parent).front();
  switch (request.verb) {
    case Verb::kMap:
      answer.descriptor = Descriptor(fcntl(pools_.memory_fd(), F_DUPFD_CLOEXEC, 0));
      return answer.descriptor.is_open() ? absl::OkStatus() : SystemError(errno, "share memory");
    case Verb::kStats:
      PackStatus({.pools = {pool.status()}}, reply);
      break;
    case Verb::kLookup:
      if (list.each) reply.flags = pool.LookupEach(list.keys);
      if (!list.each) reply.count = pool.Lookup(list.keys);
      break;
    case Verb::kHold: {
      ServedPool::Held held = pool.Hold(*seat_, list);
      reply.entries = std::move(held.entries);
      reply.pages = std::move(held.pages);
      break;
    }
    case Verb::kRelease:
      return pool.Release(*seat_, request.entries);
    case Verb::kReserve: {
      KVTIER_ASSIGN_OR_RETURN(Reserved reserved, pool.Reserve(*seat_, list));
      reply.entries = std::move(reserved.entries);
      reply.pages = std::move(reserved.pages);
      reply.positions = std::move(reserved.positions);
      reply.count = reserved.unplaced;
      reply.keys = std::move(reserved.evicted);
      break;
    }
    case Verb::kPublish:
    case Verb::kAbandon:
      return pool.EndReservations(*seat_, request.entries, request.verb == Verb::kPublish);
    case Verb::kTouch:
      pool.Touch(*seat_, list.keys);
      break;
    case Verb::kTouchGroups: {
      KVTIER_ASSIGN_OR_RETURN(const std::vector<GroupKeys> groups, UnpackGroups(request));
      return pool.TouchGroups(*seat_, groups);
    }
    case Verb::kNoteOnDevice:
      return pool.NoteOnDevice(*seat_, list.keys, request.count);
    case Verb::kLease: {
      const absl::Duration time = absl::Nanoseconds(request.nanoseconds);
      KVTIER_RETURN_IF_ERROR(CheckLease(request.name, time));
      reply.count = pool.Lease(request.name, list.keys, time);
      break;
    }
    case Verb::kStartFetch:
      KVTIER_RETURN_IF_ERROR(pool.StartFetch(*seat_, request.fetch, list));
      [[fallthrough]];
    case Verb::kPollFetches:
      reply.fetches = pool.RunningFetches(*seat_);
      break;
    case Verb::kStopFetch:
      pool.StopFetch(*seat_, request.fetch);
      break;
    case Verb::kTakeEvents:
      PackEvents(pool.TakeEvents(*seat_), reply);
      break;
    default:
      return absl::UnimplementedError(
          absl::StrCat("the server knows no verb ", static_cast<int>(request.verb)));
  }
  return absl::OkStatus();
}

void Dialogue::LeaveSeat() {
  if (seat_ != nullptr) member_->pool->LeaveSeat(*std::exchange(seat_, nullptr));
}

void Dialogue::End(const Bell& stop) {
  LeaveSeat();
  if (!member_) return;
  if (watch_->Await(has_used_pool_, stop)) pools_.Leave(*member_);
  member_.reset();
}

}  // namespace kvtier::internal
