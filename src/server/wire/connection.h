#pragma once

#include <sys/uio.h>
#include <sys/un.h>

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "server/wire/descriptor.h"

namespace kvtier::internal {

absl::StatusOr<sockaddr_un> SocketAddress(const std::string& path);

// One end of a Unix socket that carries messages, each with at most one descriptor. A call that
// ends with DeadlineExceeded goes on where it stopped when it is made again. After any other error
// the connection is of no use. Not thread-safe.
class Connection {
 public:
  using Bytes = absl::Span<const uint8_t>;

  // A longer message than `longest` is an error.
  Connection(Descriptor socket, int64_t longest) : socket_(std::move(socket)), longest_(longest) {}
  // Never waits. DeadlineExceeded if somebody listens there but takes no more connections.
  static absl::StatusOr<Connection> Dial(const std::string& path, int64_t longest);

  int fd() const { return socket_.fd(); }
  bool has_unsent() const { return !unsent_.empty(); }

  // Sends `parts` as one message. Nothing may be unsent. What does not go out in time is kept, and
  // Receive sends it first.
  absl::Status Send(std::initializer_list<Bytes> parts, absl::Time deadline, int descriptor = -1);
  // The result is aligned for any number, and valid until the next call.
  absl::StatusOr<Bytes> Receive(absl::Time deadline);
  // The one that came with the last message, if any.
  Descriptor TakeDescriptor() { return std::exchange(received_descriptor_, Descriptor()); }

 private:
  using Parts = absl::InlinedVector<iovec, 4>;

  // Keeps what it could not send.
  absl::Status Write(Parts parts, absl::Time deadline, int descriptor);
  absl::Status ReadMore(size_t wanted, absl::Time deadline);
  absl::Status Await(short events, absl::Time deadline) const;

  Descriptor socket_;
  int64_t longest_;
  std::vector<uint8_t> unsent_;
  // It grows with the bytes that come, whatever length the peer has announced.
  std::vector<uint8_t> buffer_;
  size_t filled_ = 0;
  // The message at the buffer's start that has been handed out, with its length.
  size_t delivered_ = 0;
  Descriptor received_descriptor_;
};

}  // namespace kvtier::internal
