#pragma once

#include <sys/uio.h>

#include <cstddef>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace kvtier::internal {

// The bytes of one connection, over a non-blocking socket that it borrows. No call waits or raises
// SIGPIPE. After an error it is useless; Aborted means that the server hung up.
class Channel {
 public:
  virtual ~Channel() = default;

  // Both return how many bytes they moved, which may be none. What Send did not take must come
  // first in the next Send.
  virtual absl::StatusOr<size_t> Send(absl::Span<const iovec> parts) = 0;
  virtual absl::StatusOr<size_t> Receive(absl::Span<const iovec> parts) = 0;

  virtual short PollEvents(bool has_output) const = 0;
  // Receive has more to give, which poll would not show.
  virtual bool has_input() const { return false; }
  virtual bool is_in_handshake() const { return false; }
};

class PlainChannel final : public Channel {
 public:
  explicit PlainChannel(int fd) : fd_(fd) {}

  absl::StatusOr<size_t> Send(absl::Span<const iovec> parts) override;
  absl::StatusOr<size_t> Receive(absl::Span<const iovec> parts) override;
  short PollEvents(bool has_output) const override;

 private:
  int fd_;
};

inline absl::Status HungUp() { return absl::AbortedError("the server closed the connection"); }
absl::Status SocketError(int error);

}  // namespace kvtier::internal
