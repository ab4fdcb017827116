#include "server/wire/descriptor.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace kvtier::internal {

absl::Status SystemError(int error, absl::string_view action) {
  const std::string message =
      absl::StrCat("cannot ", action, ": ", std::generic_category().message(error));
  switch (error) {
    case EACCES:
    case EPERM:
      return absl::PermissionDeniedError(message);
    case EMFILE:
    case ENFILE:
    case ENOMEM:
    case ENOSPC:
    case EFBIG:
      return absl::ResourceExhaustedError(message);
    default:
      return absl::UnavailableError(message);
  }
}

bool Poll(absl::Span<pollfd> waits, absl::Time deadline) {
  while (true) {
    const timespec left =
        absl::ToTimespec(std::clamp(deadline - absl::Now(), absl::ZeroDuration(), absl::Hours(1)));
    if (ppoll(waits.data(), waits.size(), &left, nullptr) > 0) return true;
    if (absl::Now() >= deadline) return false;
  }
}

absl::StatusOr<Bell> Bell::Create() {
  Descriptor event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event.is_open()) return SystemError(errno, "make an eventfd");
  return Bell(std::move(event));
}

void Bell::Ring() const { eventfd_write(event_.fd(), 1); }

void Bell::Silence() const {
  eventfd_t rings = 0;
  eventfd_read(event_.fd(), &rings);
}

bool Bell::Await(absl::Time deadline) const {
  pollfd bell = wait();
  return Poll({&bell, 1}, deadline);
}

}  // namespace kvtier::internal
