#include "server/client/ask.h"

#include "absl/time/clock.h"
#include "core/status.h"

namespace kvtier {
namespace internal {
namespace {

absl::StatusOr<WireReply> Greet(MessageSocket& connection, const WireRequest& request,
                                absl::Time deadline, int descriptor) {
  KVTIER_RETURN_IF_ERROR(SendGreeting(connection, deadline));
  KVTIER_ASSIGN_OR_RETURN(const int version, ReceiveGreeting(connection, deadline));
  if (version != kProtocolVersion) {
    return absl::FailedPreconditionError(absl::StrCat("it speaks version ", version,
                                                      " of the protocol, and this client version ",
                                                      kProtocolVersion));
  }
  KVTIER_RETURN_IF_ERROR(Send(connection, request, deadline, descriptor));
  KVTIER_ASSIGN_OR_RETURN(const MessageSocket::Bytes reply, connection.Receive(deadline));
  return ParseReply(reply);
}

absl::StatusOr<WireReply> AskOnceReady(const std::string& socket, Verb verb,
                                       absl::Duration timeout) {
  constexpr absl::Duration kBetweenTries = absl::Milliseconds(20);
  for (const absl::Time end = absl::Now() + timeout;; absl::SleepFor(kBetweenTries)) {
    KVTIER_ASSIGN_OR_RETURN(Opening opening, OpenWith(socket, RequestFor(verb), end));
    if (opening.reply.starting && absl::Now() + timeout / 2 < end) continue;
    KVTIER_RETURN_IF_ERROR(StatusOf(opening.reply));
    return std::move(opening.reply);
  }
}

}  // namespace

absl::StatusOr<Opening> OpenWith(const std::string& socket, const WireRequest& request,
                                 absl::Time deadline, int descriptor) {
  KVTIER_ASSIGN_OR_RETURN(MessageSocket connection, MessageSocket::Dial(socket, kLongestReply));
  absl::StatusOr<WireReply> reply = Greet(connection, request, deadline, descriptor);
  if (reply.ok()) return Opening{std::move(connection), *std::move(reply)};
  return absl::Status(reply.status().code(),
                      absl::StrCat("the server on ", socket, ": ", reply.status().message()));
}

absl::StatusOr<WireReply> Ask(const std::string& socket, const WireRequest& request,
                              absl::Time deadline) {
  KVTIER_ASSIGN_OR_RETURN(Opening opening, OpenWith(socket, request, deadline));
  KVTIER_RETURN_IF_ERROR(StatusOf(opening.reply));
  return std::move(opening.reply);
}

}  // namespace internal

absl::StatusOr<ServerStatus> GetServerStatus(const std::string& socket, absl::Duration timeout) {
  KVTIER_ASSIGN_OR_RETURN(const internal::WireReply reply,
                          internal::AskOnceReady(socket, internal::Verb::kStatus, timeout));
  return internal::UnpackStatus(reply);
}

absl::StatusOr<ClearedPages> ClearServer(const std::string& socket, absl::Duration timeout) {
  KVTIER_ASSIGN_OR_RETURN(const internal::WireReply reply,
                          internal::AskOnceReady(socket, internal::Verb::kClear, timeout));
  return ClearedPages{reply.count, reply.kept};
}

}  // namespace kvtier
