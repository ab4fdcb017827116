#include "storage/tcp_proxy.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <deque>
#include <list>
#include <memory>
#include <stdexcept>
#include <vector>

namespace kvtier::test {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kBlockBytes = 256 << 10;
using Block = std::unique_ptr<char[]>;

sockaddr_in Loopback(int port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  return address;
}

// The bytes on their way from one socket to another.
class Flow {
 public:
  Flow(int from, int to, size_t most_blocks, std::vector<Block>& spare)
      : from_(from), to_(to), most_blocks_(most_blocks), spare_(spare) {}

  bool wants_input() const { return !closed_ && blocks_.size() < most_blocks_; }
  bool is_blocked() const { return sent_ < released_; }
  bool is_over() const { return closed_ && sent_ == received_; }
  Clock::time_point next_release(Clock::duration delay) const {
    return arrivals_.empty() ? Clock::time_point::max() : arrivals_.front().time + delay;
  }

  // Returns the bytes that came.
  size_t Receive() {
    if (!wants_input()) return 0;
    if (received_ / kBlockBytes - sent_ / kBlockBytes == blocks_.size()) {
      // Blocks are used again, since fresh memory would cost more than the copy.
      if (spare_.empty()) spare_.push_back(std::make_unique_for_overwrite<char[]>(kBlockBytes));
      blocks_.push_back(std::move(spare_.back()));
      spare_.pop_back();
    }
    const size_t at = received_ % kBlockBytes;
    const ssize_t count = recv(from_, &blocks_.back()[at], kBlockBytes - at, MSG_DONTWAIT);
    closed_ = count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
    if (count <= 0) return 0;
    received_ += count;
    arrivals_.push_back({Clock::now(), received_});
    return count;
  }

  void Send(Clock::duration delay) {
    for (const auto now = Clock::now(); next_release(delay) <= now; arrivals_.pop_front()) {
      released_ = arrivals_.front().end;
    }
    while (is_blocked()) {
      const size_t at = sent_ % kBlockBytes;
      const size_t size = std::min(released_ - sent_, kBlockBytes - at);
      ssize_t count = send(to_, &blocks_.front()[at], size, MSG_DONTWAIT | MSG_NOSIGNAL);
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
      if (count < 0) count = size;  // The receiver is gone, as the opposite flow will find.
      sent_ += count;
      if (sent_ % kBlockBytes != 0) continue;
      spare_.push_back(std::move(blocks_.front()));
      blocks_.pop_front();
    }
  }

 private:
  struct Arrival {
    Clock::time_point time;
    size_t end;
  };

  int from_;
  int to_;
  size_t most_blocks_;
  std::vector<Block>& spare_;
  std::deque<Block> blocks_;
  std::deque<Arrival> arrivals_;
  size_t received_ = 0;
  size_t released_ = 0;
  size_t sent_ = 0;
  bool closed_ = false;
};

// A client's connection, and the one to the server that stands for it.
struct Pair {
  Pair(int client_fd, int server_fd, std::vector<Block>& spare)
      : client(client_fd),
        server(server_fd),
        requests(client, server, 4, spare),
        replies(server, client, 4096, spare) {
    const int on = 1;
    for (const int fd : {client, server}) setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  }
  Pair(const Pair&) = delete;
  ~Pair() {
    for (const int fd : {client, server}) {
      shutdown(fd, SHUT_RDWR);  // A forked child may have it too.
      close(fd);
    }
  }

  int client;
  int server;
  Flow requests;
  Flow replies;
};

pollfd Watch(int fd, const Flow& from_it, const Flow& to_it) {
  const short events = (from_it.wants_input() ? POLLIN : 0) | (to_it.is_blocked() ? POLLOUT : 0);
  return {events == 0 ? -1 : fd, events, 0};
}

void Accept(int listener, int target_port, std::list<Pair>& pairs, std::vector<Block>& spare) {
  const int client = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
  if (client < 0) return;
  const Pair& pair =
      pairs.emplace_back(client, socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), spare);
  const sockaddr_in target = Loopback(target_port);
  if (connect(pair.server, reinterpret_cast<const sockaddr*>(&target), sizeof(target)) != 0) {
    pairs.pop_back();
  }
}

}  // namespace

TcpProxy::TcpProxy(int target_port, absl::Duration delay)
    : listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      target_port_(target_port) {
  sockaddr_in address = Loopback(0);
  socklen_t size = sizeof(address);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (wake_ < 0 || bind(listener_, generic, size) != 0 || listen(listener_, SOMAXCONN) != 0 ||
      getsockname(listener_, generic, &size) != 0) {
    throw std::runtime_error("cannot start a proxy");
  }
  port_ = ntohs(address.sin_port);
  SetDelay(delay);
  thread_ = std::thread([this] { Run(); });
}

TcpProxy::~TcpProxy() {
  stopping_ = true;
  eventfd_write(wake_, 1);
  thread_.join();
  close(listener_);
  close(wake_);
}

void TcpProxy::SetDelay(absl::Duration delay) {
  delay_nanoseconds_ = absl::ToInt64Nanoseconds(std::min(delay, absl::Hours(24)));
  eventfd_write(wake_, 1);
}

void TcpProxy::Run() {
  std::vector<Block> spare;
  std::list<Pair> pairs;
  std::vector<pollfd> sockets;
  const auto delay = [&] { return std::chrono::nanoseconds(delay_nanoseconds_); };
  while (!stopping_) {
    sockets = {{listener_, POLLIN, 0}, {wake_, POLLIN, 0}};
    Clock::time_point next = Clock::now() + std::chrono::hours(1);
    for (const Pair& pair : pairs) {
      sockets.push_back(Watch(pair.client, pair.requests, pair.replies));
      sockets.push_back(Watch(pair.server, pair.replies, pair.requests));
      next = std::min(next, pair.replies.next_release(delay()));
    }
    const timespec wait =
        absl::ToTimespec(std::max(absl::FromChrono(next - Clock::now()), absl::ZeroDuration()));
    if (ppoll(sockets.data(), sockets.size(), &wait, nullptr) < 0) continue;

    eventfd_t ignored = 0;
    if (sockets[1].revents != 0) eventfd_read(wake_, &ignored);
    size_t i = 2;
    for (Pair& pair : pairs) {
      if (sockets[i++].revents != 0) request_bytes_ += pair.requests.Receive();
      if (sockets[i++].revents != 0) pair.replies.Receive();
      pair.requests.Send({});
      pair.replies.Send(delay());
    }
    pairs.remove_if(
        [](const Pair& pair) { return pair.requests.is_over() || pair.replies.is_over(); });
    if (sockets[0].revents != 0) Accept(listener_, target_port_, pairs, spare);
  }
}

}  // namespace kvtier::test
