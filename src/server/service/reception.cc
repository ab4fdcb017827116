#include "server/service/reception.h"

#include <pthread.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>

#include "absl/time/clock.h"
#include "core/log.h"
#include "core/status.h"
#include "server/service/dialogue.h"

namespace kvtier::internal {
namespace {

constexpr size_t kMaxConnections = 1024;
constexpr absl::Duration kGreetingTime = absl::Seconds(10);
// After an error such as too many open files, which would come again at once.
constexpr absl::Duration kAcceptPause = absl::Milliseconds(100);

int ProcessOf(const MessageSocket& connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  getsockopt(connection.fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer.pid;
}

void Converse(MessageSocket& connection, Dialogue& dialogue) {
  while (true) {
    const absl::StatusOr<MessageSocket::Bytes> request = connection.Receive(absl::InfiniteFuture());
    if (absl::IsInvalidArgument(request.status())) {
      Log(LogLevel::kWarning, absl::StrCat("process ", ProcessOf(connection),
                                           " is dropped: ", request.status().message()));
    }
    if (!request.ok()) return;
    const Dialogue::Answer answer = dialogue.Reply(*request, connection.TakeDescriptor());
    if (!Send(connection, answer.reply, answer.descriptor.fd()).ok()) return;
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Reception>> Reception::Start(int listener) {
  KVTIER_ASSIGN_OR_RETURN(Bell closed, Bell::Create());
  KVTIER_ASSIGN_OR_RETURN(Bell ended, Bell::Create());
  std::unique_ptr<Reception> reception(
      new Reception(listener, std::move(closed), std::move(ended)));
  try {
    reception->acceptor_ = std::thread(&Reception::AcceptAll, reception.get());
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot start a thread: ", error.what()));
  }
  return reception;
}

Reception::~Reception() {
  ended_.Ring();
  if (acceptor_.joinable()) acceptor_.join();
  Close();
}

void Reception::Open(PoolSet& pools) {
  const MutexLock lock(mutex_);
  pools_ = &pools;
}

void Reception::Close() {
  std::list<Guest> leaving;
  {
    const MutexLock lock(mutex_);
    pools_ = nullptr;
    is_closed_ = true;
    closed_.Ring();
    leaving.swap(guests_);
    for (const Guest& guest : leaving) {
      if (guest.connection) shutdown(guest.connection->fd(), SHUT_RDWR);
    }
  }
  for (Guest& guest : leaving) guest.thread.join();
}

void Reception::AcceptAll() {
  pthread_setname_np(pthread_self(), "kvtier-accept");
  pollfd waits[] = {{listener_, POLLIN, 0}, ended_.wait()};
  while (Poll(waits, absl::InfiniteFuture()) && waits[1].revents == 0) {
    Descriptor socket(accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC));
    if (socket.is_open()) {
      Admit(std::move(socket));
    } else if (errno != EAGAIN && errno != ECONNABORTED) {
      Log(LogLevel::kWarning, SystemError(errno, "accept a client").message());
      ended_.Await(absl::Now() + kAcceptPause);
    }
  }
}

void Reception::Admit(Descriptor socket) {
  const MutexLock lock(mutex_);
  guests_.remove_if([](Guest& guest) {
    if (guest.gone) guest.thread.join();
    return !guest.thread.joinable();
  });
  if (guests_.size() == kMaxConnections) {
    Log(LogLevel::kWarning,
        absl::StrCat("a client is turned away: the server has ", kMaxConnections, " already"));
    return;
  }
  Guest& guest = guests_.emplace_back();
  guest.connection.emplace(std::move(socket), kLongestRequest);
  try {
    guest.thread = std::thread(&Reception::Serve, this, std::ref(guest));
  } catch (const std::system_error& error) {
    Log(LogLevel::kWarning, absl::StrCat("a client is turned away: no thread: ", error.what()));
    guests_.pop_back();
  }
}

PoolSet* Reception::Greet(MessageSocket& connection) {
  const absl::Time deadline = absl::Now() + kGreetingTime;
  const absl::StatusOr<int> version = ReceiveGreeting(connection, deadline);
  if (!version.ok() || !SendGreeting(connection, deadline).ok()) return nullptr;
  if (*version != kProtocolVersion) {
    Log(LogLevel::kWarning,
        absl::StrCat("process ", ProcessOf(connection), " speaks version ", *version,
                     " of the protocol, and this server version ", kProtocolVersion));
    return nullptr;
  }
  WireReply refusal;
  {
    const MutexLock lock(mutex_);
    if (pools_ != nullptr) return pools_;
    refusal = ReplyWith(
        absl::UnavailableError(is_closed_ ? "the server is stopping" : "the server is starting"));
    refusal.starting = !is_closed_;
  }
  if (connection.Receive(deadline).ok()) Send(connection, refusal).IgnoreError();
  return nullptr;
}

void Reception::HangUp(Guest& guest) {
  const MutexLock lock(mutex_);
  guest.connection.reset();
}

void Reception::Serve(Guest& guest) {
  pthread_setname_np(pthread_self(), "kvtier-serve");
  if (PoolSet* pools = Greet(*guest.connection)) {
    Dialogue dialogue(*pools, ProcessOf(*guest.connection));
    Converse(*guest.connection, dialogue);
    HangUp(guest);
    dialogue.End(closed_);
  }
  HangUp(guest);
  guest.gone = true;
}

}  // namespace kvtier::internal
