#pragma once

#include <deque>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/wire/messages.h"

namespace kvtier::internal {

// The calls on one connection, to a server that may be slow. A call that times out leaves the link
// *behind*: the server may yet serve it, so what it takes is given back when its reply comes, and
// until then nothing new is asked. Not thread-safe.
class Link {
 public:
  explicit Link(Connection connection) : connection_(std::move(connection)) {}

  bool broken() const { return broken_; }
  bool behind() const { return awaited_.has_value(); }
  // Ready when CatchUp can go on, or the server has gone.
  pollfd wait() const;

  // Empty if it is behind or broken, or becomes so.
  std::optional<WireReply> Call(const WireRequest& request, absl::Time deadline);
  // For a request that ends something, and so must reach the server however late. It has no keys.
  std::optional<WireReply> Deliver(WireRequest request, absl::Time deadline);
  // The one that came with the last reply.
  Descriptor TakeDescriptor() { return connection_.TakeDescriptor(); }

  // Of a broken link: the requests for Deliver that have not been sent.
  std::deque<WireRequest> TakeBacklog() { return std::exchange(backlog_, {}); }

  // Does what it can without waiting. Returns how many events were in replies that came too late.
  int64_t CatchUp();

 private:
  std::optional<WireReply> Exchange(const WireRequest& request, absl::Time deadline);
  std::optional<WireReply> Receive(absl::Time deadline);
  void GiveBack(Verb verb, const WireReply& reply);

  Connection connection_;
  std::optional<Verb> awaited_;
  std::deque<WireRequest> backlog_;
  bool broken_ = false;
};

}  // namespace kvtier::internal
