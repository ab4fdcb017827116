#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "storage/temp_directory.h"

// Real servers on loopback, for tests and benchmarks. Failures throw.
namespace kvtier::test {

// Why the Valkey store cannot be tried here, or nothing.
std::string WhyNoValkey();

// A port for a server to try.
int RandomPort();

// The path of a program with one of these names, or nothing.
std::string FindProgram(const std::vector<std::string>& names);
// The path of redis-ROLE or valkey-ROLE, or nothing.
std::string FindRedisProgram(const std::string& role);

// Runs a program to its end, and returns what it printed less the last newline.
std::string RunProgram(const std::vector<std::string>& arguments, const std::string& input = "");

// Throws if `condition` has not come true after a long time.
void WaitUntil(const std::string& what, const std::function<bool()>& condition);

class RedisServer {
 public:
  // Starts it on a free port, with these further arguments.
  explicit RedisServer(std::vector<std::string> arguments = {});
  ~RedisServer() { Kill(); }

  int port() const { return port_; }
  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }
  std::string url() const { return "redis://" + address(); }

  // Runs a command through the server's own client.
  std::string Cli(std::vector<std::string> command) const;
  // The same, with any bytes as the last argument.
  std::string Cli(std::vector<std::string> command, const std::string& last) const;
  // A number from INFO, such as "total_connections_received:".
  int64_t Info(const std::string& label) const;

  void Kill();
  // On the same port, with what it last saved.
  void Restart();
  // A frozen server accepts connections and says nothing.
  void Freeze() const;
  void Thaw() const;

 private:
  bool TryStart();

  std::vector<std::string> arguments_;
  TempDirectory directory_;
  int port_ = 0;
  pid_t pid_ = 0;
};

// twemproxy with two servers behind it.
class Twemproxy {
 public:
  // Why it cannot be tried here, or nothing.
  static std::string WhyNot();

  // With a password, the proxy and the servers all ask for it.
  explicit Twemproxy(const std::string& password = "");
  ~Twemproxy() { Kill(); }

  RedisServer& server(int i) { return servers_[i]; }
  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }
  std::string url() const { return "redis://" + address(); }

  void Kill();
  void Restart();

 private:
  bool TryStart();

  std::string password_;
  RedisServer servers_[2] = {RedisServer(), RedisServer()};
  TempDirectory directory_;
  int port_ = 0;
  pid_t pid_ = 0;
};

// Three primaries, each with a third of the hash slots.
class RedisCluster {
 public:
  RedisCluster();

  RedisServer& node(int i) { return *nodes_[i]; }
  std::string url() const { return nodes_[0]->url(); }

  // Returns a new node, without slots, that all others know.
  RedisServer& AddNode();
  void WaitUntilUp() const;

 private:
  void WaitUntilAcquainted() const;

  std::vector<std::unique_ptr<RedisServer>> nodes_;
};

}  // namespace kvtier::test
