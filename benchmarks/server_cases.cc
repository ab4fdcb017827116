// Calls to a server in another process.

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "harness.h"
#include "kvtier/host_cache.h"
#include "server/child_process.h"
#include "storage/temp_directory.h"

namespace kvtier::bench {
namespace {

using Keys = std::vector<PageKey>;

constexpr int64_t kPages = 65536;
constexpr int64_t kPageBytes = 4 * kKiB;

Keys RandomKeys(int64_t count, uint64_t seed) {
  Keys keys(count);
  FillRandom(keys.data(), count * sizeof(PageKey), seed);
  return keys;
}

class Server {
 public:
  HostCache Connect() const {
    return Must(HostCache::Connect(socket_, {kPageBytes}, {.timeout = absl::Seconds(10)}));
  }

 private:
  const test::TempDirectory directory_;
  const std::string socket_ = directory_ / "socket";
  const test::ServerProcess process_{socket_, kPages* kPageBytes};
};

// A process that sends back each byte that it gets.
class Echo {
 public:
  Echo() {
    int ends[2];
    Require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0, "no socket");
    pid_ = fork();
    Require(pid_ >= 0, "cannot fork");
    close(ends[pid_ == 0 ? 0 : 1]);
    socket_ = ends[0];
    if (pid_ > 0) return;
    for (char byte = 0; read(ends[1], &byte, 1) == 1 && write(ends[1], &byte, 1) == 1;) continue;
    _exit(0);
  }
  Echo(const Echo&) = delete;
  ~Echo() {
    close(socket_);
    waitpid(pid_, nullptr, 0);
  }

  void RoundTrip() const {
    char byte = 0;
    Require(write(socket_, &byte, 1) == 1 && read(socket_, &byte, 1) == 1, "no echo");
  }

 private:
  pid_t pid_;
  int socket_;
};

Keys Published(const HostCache& cache, uint64_t seed) {
  Keys keys = RandomKeys(64, seed);
  Must(cache.Publish(Must(cache.Reserve(keys)).keys));
  return keys;
}

// Holds and releases in turn, a thousand calls a second.
void KeepBusy(const std::stop_token& stop, const HostCache& cache, const Keys& keys,
              std::atomic<bool>& failed) {
  auto next = std::chrono::steady_clock::now();
  while (!stop.stop_requested()) {
    std::this_thread::sleep_until(next += std::chrono::milliseconds(1));
    const bool held = cache.Hold(keys).ok();
    std::this_thread::sleep_until(next += std::chrono::milliseconds(1));
    if (!held || !cache.Release(keys).ok()) failed = true;
  }
}

Result Call(Context& /*context*/) {
  constexpr int kCalls = 5000;
  const Echo echo;
  const Server server;
  std::atomic<bool> failed = false;
  std::vector<std::jthread> others;
  for (int i = 1; i <= 7; ++i) {
    const HostCache other = server.Connect();
    others.emplace_back(KeepBusy, other, Published(other, i), std::ref(failed));
  }
  const HostCache cache = server.Connect();
  const Keys keys = Published(cache, 0);
  const auto tail_of = [](const Sampler& call) {
    std::vector<double> seconds(kCalls);
    for (double& each : seconds) each = call();
    return Percentile(std::move(seconds), 0.99);
  };
  const auto hold = [&] {
    const double seconds =
        Seconds([&] { Require(Must(cache.Hold(keys)).size() == keys.size(), "a hold missed"); });
    Must(cache.Release(keys));
    return seconds;
  };
  const auto [ours, bare] =
      Compare([&] { return tail_of(hold); },
              [&] { return tail_of([&] { return Seconds([&] { echo.RoundTrip(); }); }); });
  Require(!failed, "a call of another client failed");
  return {ours * 1e6, bare * 1e6, "us"};
}

auto Hold(const PageIndex& index, const Keys& keys) { return index.Hold(keys); }
auto Hold(const HostCache& cache, const Keys& keys) { return Must(cache.Hold(keys)); }
void Touch(const PageIndex& index, const Keys& keys) { index.Touch(keys); }
void Touch(const HostCache& cache, const Keys& keys) { Must(cache.Touch(keys)); }

// Requests of 100,000 tokens whose first half is a hit, on a full index.
template <typename Index>
Sampler Requests(const Index& index) {
  constexpr int64_t kRequestPages = 100'000 / 16;
  return [&index, number = uint64_t{0}]() mutable {
    Keys keys = RandomKeys(kRequestPages / 2, 0);
    const Keys rest = RandomKeys(kRequestPages / 2, ++number);
    keys.insert(keys.end(), rest.begin(), rest.end());
    return Seconds([&] {
      const auto pages = Hold(index, keys);
      const auto fresh = Must(index.Reserve(keys));
      Must(index.Publish(fresh.keys));
      Touch(index, keys);
      Must(index.Release(absl::MakeSpan(keys).first(pages.size())));
      Require(pages.size() + fresh.pages.size() == keys.size(), "a page was left out");
      Require(number == 1 || pages.size() == rest.size(), "the shared half missed");
    });
  };
}

Result Request(Context& /*context*/) {
  const Server server;
  const HostCache cache = server.Connect();
  const PageIndex index = Must(PageIndex::Create({.pages = kPages}));
  const auto [ours, plain] =
      Compare(Requests(cache), Requests(index), {.warm_up = 60, .measured = 201});
  return {ours * 1e6, plain * 1e6, "us"};
}

const bool server_registered = Register([](Suite& suite) {
  suite.Add("server/call", RatioAtMost(3), Needs::kNothing, Call);
  suite.Add("server/request", RatioAtMost(2), Needs::kNothing, Request);
});

}  // namespace
}  // namespace kvtier::bench
