#include "server/client/membership.h"

#include <sys/mman.h>
#include <sys/socket.h>

#include <cerrno>

#include "core/log.h"

namespace kvtier::internal {

// A forked child speaks only for itself, by closing its copy of the token.
Membership::~Membership() {
  if (getpid() == process_) send(token_.fd(), "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

absl::StatusOr<std::shared_ptr<std::byte>> Membership::Map(
    const Descriptor& memory, const std::shared_ptr<std::byte>& room) const {
  if (mmap(room.get(), bytes(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory.fd(),
           grant_.offset()) == MAP_FAILED) {
    return SystemError(errno, "map the server's memory");
  }
  madvise(room.get(), bytes(), MADV_HUGEPAGE);
  madvise(room.get(), bytes(), MADV_DONTDUMP);
  // A weak pointer may keep the deleter long after its call.
  const auto unmap = [self = shared_from_this(), room = room](std::byte* start) mutable {
    if (mmap(start, self->bytes(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
        MAP_FAILED) {
      Log(LogLevel::kWarning, SystemError(errno, "unmap the server's memory").message());
    }
    room.reset();
    self.reset();
  };
  return std::shared_ptr<std::byte>(room.get(), unmap);
}

}  // namespace kvtier::internal
