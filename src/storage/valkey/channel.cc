#include "storage/valkey/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>

namespace kvtier::internal {
namespace {

absl::StatusOr<size_t> Moved(ssize_t count) {
  if (count >= 0) return count;
  if (errno == EAGAIN || errno == EINTR) return 0;
  return SocketError(errno);
}

}  // namespace

absl::Status SocketError(int error) {
  if (error == ECONNRESET || error == EPIPE) return HungUp();
  return absl::UnavailableError(std::generic_category().message(error));
}

absl::StatusOr<size_t> PlainChannel::Send(absl::Span<const iovec> parts) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = parts.size();
  return Moved(sendmsg(fd_, &message, MSG_NOSIGNAL | MSG_DONTWAIT));
}

absl::StatusOr<size_t> PlainChannel::Receive(absl::Span<const iovec> parts) {
  const ssize_t count = readv(fd_, parts.data(), parts.size());
  if (count == 0) return HungUp();
  return Moved(count);
}

short PlainChannel::PollEvents(bool has_output) const {
  return has_output ? POLLIN | POLLOUT : POLLIN;
}

}  // namespace kvtier::internal
