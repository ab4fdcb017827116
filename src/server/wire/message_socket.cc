#include "server/wire/message_socket.h"

#include <sys/socket.h>

#include <algorithm>
#include <bit>
#include <cassert>
#include <cerrno>
#include <cstring>

#include "core/status.h"
#include "kvtier/types.h"

namespace kvtier::internal {
namespace {

static_assert(std::endian::native == std::endian::little, "lengths are sent as they lie");

using Length = uint64_t;
constexpr size_t kSmallestBuffer = 16 * kKiB;
constexpr size_t kLargestIdleBuffer = 4 * kMiB;

struct alignas(cmsghdr) OneDescriptor {
  char bytes[CMSG_SPACE(sizeof(int))] = {};
};

// A call without a deadline sleeps in the kernel, which saves a poll.
int FlagsFor(absl::Time deadline) { return deadline == absl::InfiniteFuture() ? 0 : MSG_DONTWAIT; }

iovec PartOf(MessageSocket::Bytes bytes) {
  return {const_cast<uint8_t*>(bytes.data()), bytes.size()};
}

MessageSocket::Bytes BytesOf(const iovec& part) {
  return {static_cast<const uint8_t*>(part.iov_base), part.iov_len};
}

ssize_t SendSome(int socket, absl::Span<iovec> parts, int descriptor, int flags) {
  msghdr header = {.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  OneDescriptor control;
  if (descriptor >= 0) {
    header.msg_control = &control;
    header.msg_controllen = sizeof control;
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  }
  return sendmsg(socket, &header, MSG_NOSIGNAL | flags);
}

}  // namespace

absl::StatusOr<sockaddr_un> SocketAddress(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof address.sun_path ||
      path.find('\0') != std::string::npos) {
    return InvalidArgument("the socket's path has ", path.size(), " bytes; it must have 1 to ",
                           sizeof address.sun_path - 1, ", and no NUL");
  }
  path.copy(address.sun_path, path.size());
  return address;
}

absl::StatusOr<MessageSocket> MessageSocket::Dial(const std::string& path, int64_t longest) {
  KVTIER_ASSIGN_OR_RETURN(const sockaddr_un address, SocketAddress(path));
  Descriptor own(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (own.is_open() &&
      connect(own.fd(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) {
    return MessageSocket(std::move(own), longest);
  }
  const int error = errno;
  if (error == EAGAIN) {
    return absl::DeadlineExceededError(absl::StrCat("the server on ", path, " does not answer"));
  }
  absl::Status failure = SystemError(error, absl::StrCat("reach a kvtier server on ", path));
  if (error != ENOENT && error != ECONNREFUSED) return failure;
  return absl::UnavailableError(
      absl::StrCat(failure.message(), "; start one with kvtier serve --socket PATH --size SIZE"));
}

absl::Status MessageSocket::Await(short events, absl::Time deadline) const {
  pollfd wait = {fd(), events, 0};
  return Poll({&wait, 1}, deadline) ? absl::OkStatus() : absl::DeadlineExceededError("no answer");
}

absl::Status MessageSocket::Write(Parts parts, absl::Time deadline, int descriptor) {
  absl::Status status;
  while (!parts.empty() && status.ok()) {
    ssize_t sent = SendSome(fd(), absl::MakeSpan(parts), descriptor, FlagsFor(deadline));
    if (sent < 0) {
      status =
          errno == EAGAIN || errno == EINTR ? Await(POLLOUT, deadline) : SystemError(errno, "send");
      continue;
    }
    descriptor = -1;
    for (; !parts.empty() && std::cmp_greater_equal(sent, parts.front().iov_len);
         parts.erase(parts.begin())) {
      sent -= parts.front().iov_len;
    }
    if (!parts.empty()) parts.front() = PartOf(BytesOf(parts.front()).subspan(sent));
  }
  std::vector<uint8_t> rest;
  for (const iovec& part : parts)
    rest.insert(rest.end(), BytesOf(part).begin(), BytesOf(part).end());
  unsent_ = std::move(rest);
  return status;
}

absl::Status MessageSocket::Send(std::initializer_list<Bytes> parts, absl::Time deadline,
                                 int descriptor) {
  assert(!has_unsent());
  Length length = 0;
  Parts all = {{&length, sizeof length}};
  for (const Bytes part : parts) length += all.emplace_back(PartOf(part)).iov_len;
  return Write(std::move(all), deadline, descriptor);
}

absl::Status MessageSocket::ReadMore(size_t wanted, absl::Time deadline) {
  if (filled_ == buffer_.size()) {
    buffer_.resize(std::max(kSmallestBuffer, std::min(wanted, 4 * filled_)));
  }
  if (deadline != absl::InfiniteFuture()) KVTIER_RETURN_IF_ERROR(Await(POLLIN, deadline));
  iovec room = {buffer_.data() + filled_, buffer_.size() - filled_};
  OneDescriptor control;
  // Without the padding, so that the kernel closes a second descriptor.
  msghdr header = {.msg_iov = &room,
                   .msg_iovlen = 1,
                   .msg_control = &control,
                   .msg_controllen = CMSG_LEN(sizeof(int))};
  const ssize_t got = recvmsg(fd(), &header, MSG_CMSG_CLOEXEC | FlagsFor(deadline));
  if (got == 0) return absl::UnavailableError("the connection was closed");
  if (got < 0) {
    return errno == EAGAIN || errno == EINTR ? Await(POLLIN, deadline)
                                             : SystemError(errno, "receive");
  }
  filled_ += got;
  const cmsghdr* rights = CMSG_FIRSTHDR(&header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    received_descriptor_ = Descriptor(descriptor);
  }
  return absl::OkStatus();
}

absl::StatusOr<MessageSocket::Bytes> MessageSocket::Receive(absl::Time deadline) {
  if (has_unsent()) KVTIER_RETURN_IF_ERROR(Write({PartOf(unsent_)}, deadline, -1));
  if (delivered_ > 0) {
    filled_ -= delivered_;
    std::memmove(buffer_.data(), buffer_.data() + std::exchange(delivered_, 0), filled_);
    if (filled_ == 0) received_descriptor_ = Descriptor();
    if (filled_ == 0 && buffer_.size() > kLargestIdleBuffer) buffer_ = std::vector<uint8_t>();
  }
  while (filled_ < sizeof(Length)) KVTIER_RETURN_IF_ERROR(ReadMore(sizeof(Length), deadline));
  Length length = 0;
  std::memcpy(&length, buffer_.data(), sizeof length);
  if (length > static_cast<Length>(longest_)) {
    return InvalidArgument("a message has ", length, " bytes; it may have ", longest_);
  }
  const size_t end = sizeof length + length;
  while (filled_ < end) KVTIER_RETURN_IF_ERROR(ReadMore(end, deadline));
  delivered_ = end;
  return Bytes(buffer_.data() + sizeof length, length);
}

}  // namespace kvtier::internal
