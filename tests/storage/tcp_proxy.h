#pragma once

#include <atomic>
#include <string>
#include <thread>

#include "absl/time/time.h"

namespace kvtier::test {

// A loopback address that leads to another port, as a distant server's or a load balancer's does.
// It leaves the bandwidth alone. Thread-safe; failures throw.
class TcpProxy {
 public:
  explicit TcpProxy(int target_port, absl::Duration delay = absl::ZeroDuration());
  ~TcpProxy();

  int port() const { return port_; }
  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }
  std::string url() const { return "redis://" + address(); }

  // Holds each reply back this long, those that already wait too. It may be infinite.
  void SetDelay(absl::Duration delay);
  // Leads new connections there. Open ones stay.
  void LeadTo(int target_port) { target_port_ = target_port; }

  // What clients have sent so far.
  int64_t request_bytes() const { return request_bytes_; }

 private:
  void Run();

  int listener_ = -1;
  int wake_ = -1;
  int port_ = 0;
  std::atomic<int> target_port_;
  std::atomic<int64_t> delay_nanoseconds_ = 0;
  std::atomic<int64_t> request_bytes_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace kvtier::test
