#include "server/client/link.h"

#include <algorithm>
#include <iterator>

namespace kvtier::internal {

pollfd Link::wait() const {
  const int events = POLLRDHUP | (behind() ? POLLIN : 0) | (connection_.has_unsent() ? POLLOUT : 0);
  return {connection_.fd(), static_cast<short>(events), 0};
}

std::optional<WireReply> Link::Call(const WireRequest& request, absl::Time deadline) {
  if (broken_ || behind()) return std::nullopt;
  return Exchange(request, deadline);
}

std::optional<WireReply> Link::Deliver(WireRequest request, absl::Time deadline) {
  if (!broken_ && !behind()) return Exchange(request, deadline);
  backlog_.push_back(std::move(request));
  return std::nullopt;
}

std::optional<WireReply> Link::Exchange(const WireRequest& request, absl::Time deadline) {
  awaited_ = request.verb;
  const absl::Status sent = Send(connection_, request, deadline);
  if (sent.ok()) return Receive(deadline);
  broken_ = !absl::IsDeadlineExceeded(sent);
  return std::nullopt;
}

std::optional<WireReply> Link::Receive(absl::Time deadline) {
  const absl::StatusOr<Connection::Bytes> bytes = connection_.Receive(deadline);
  absl::StatusOr<WireReply> reply = bytes.ok() ? ParseReply(*bytes) : bytes.status();
  if (!reply.ok()) {
    broken_ = !absl::IsDeadlineExceeded(reply.status());
    return std::nullopt;
  }
  awaited_.reset();
  return *std::move(reply);
}

void Link::GiveBack(Verb verb, const WireReply& reply) {
  if (verb != Verb::kHold && verb != Verb::kReserve) return;
  WireRequest request = RequestFor(verb == Verb::kHold ? Verb::kRelease : Verb::kAbandon);
  std::ranges::copy_if(reply.entries, std::back_inserter(request.entries),
                       [](int32_t entry) { return entry >= 0; });
  backlog_.push_front(std::move(request));
}

int64_t Link::CatchUp() {
  const absl::Time now = absl::InfinitePast();
  if (!behind()) {
    pollfd hang_up = wait();
    broken_ |= Poll({&hang_up, 1}, now);
    return 0;
  }
  const Verb verb = *awaited_;
  const std::optional<WireReply> reply = broken_ ? std::nullopt : Receive(now);
  if (!reply) return 0;
  connection_.TakeDescriptor();
  GiveBack(verb, *reply);
  for (; !backlog_.empty() && !behind(); backlog_.pop_front()) Exchange(backlog_.front(), now);
  return verb == Verb::kTakeEvents ? reply->count + std::ssize(reply->flags) : 0;
}

}  // namespace kvtier::internal
