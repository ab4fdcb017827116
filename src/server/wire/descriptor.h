#pragma once

#include <poll.h>
#include <unistd.h>

#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"

namespace kvtier::internal {

// Owns a file descriptor, or none if that is negative.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) close(fd_);
  }

  int fd() const { return fd_; }
  bool is_open() const { return fd_ >= 0; }

 private:
  int fd_;
};

// A failed system call. `error` is its errno.
absl::Status SystemError(int error, absl::string_view action);

// Waits until one of `waits` is ready, and sets its `revents`. False at the deadline.
bool Poll(absl::Span<pollfd> waits, absl::Time deadline);

// Wakes a thread that waits in Poll. Thread-safe.
class Bell {
 public:
  static absl::StatusOr<Bell> Create();

  // It is ready from Ring until Silence.
  pollfd wait() const { return {event_.fd(), POLLIN, 0}; }
  void Ring() const;
  void Silence() const;
  // False at the deadline.
  bool Await(absl::Time deadline) const;

 private:
  explicit Bell(Descriptor event) : event_(std::move(event)) {}

  Descriptor event_;
};

}  // namespace kvtier::internal
