#include "server/service/exit_watch.h"

#include <sys/socket.h>
#include <sys/syscall.h>

#include <cerrno>

#include "absl/time/clock.h"

namespace kvtier::internal {
namespace {

// Without a pidfd: far longer than the driver takes to stop a dead process's copies.
constexpr absl::Duration kGrace = absl::Seconds(3);

// False if `stop` rings first.
bool AwaitReadable(const Descriptor& descriptor, const Bell& stop) {
  pollfd waits[] = {{descriptor.fd(), POLLIN, 0}, stop.wait()};
  Poll(waits, absl::InfiniteFuture());
  return waits[1].revents == 0;
}

}  // namespace

absl::StatusOr<ExitWatch> ExitWatch::Create(Descriptor process) {
  // Any other descriptor might never be ready. A signal of 0 only tests.
  if (syscall(SYS_pidfd_send_signal, process.fd(), 0, nullptr, 0) != 0 && errno == EBADF) {
    process = Descriptor();
  }
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    return SystemError(errno, "watch another client");
  }
  return ExitWatch(std::move(process), Descriptor(ends[0]), Descriptor(ends[1]));
}

bool ExitWatch::Await(bool may_be_copying, const Bell& stop) const {
  bool in_good_order = false;
  for (char word = 0;; in_good_order = true) {
    if (!AwaitReadable(own_, stop)) return false;
    if (recv(own_.fd(), &word, 1, MSG_DONTWAIT) != 1) break;
  }
  if (in_good_order || !may_be_copying) return true;
  return process_.is_open() ? AwaitReadable(process_, stop) : !stop.Await(absl::Now() + kGrace);
}

}  // namespace kvtier::internal
