#include "storage/redis_server.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <random>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "kvtier/stores.h"

namespace kvtier::test {
namespace {

// The child does not outlive the calling thread.
pid_t Spawn(const std::vector<std::string>& arguments, const std::string& input_path,
            const std::string& output_path) {
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = const_cast<char*>(arguments[i].c_str());
  WriteFile(output_path, "");
  const pid_t pid = fork();
  if (pid < 0) throw std::runtime_error("cannot start " + arguments[0]);
  if (pid > 0) return pid;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(open(input_path.c_str(), O_RDONLY), STDIN_FILENO);
  dup2(open(output_path.c_str(), O_WRONLY), STDOUT_FILENO);
  dup2(STDOUT_FILENO, STDERR_FILENO);
  execv(argv[0], argv.data());
  _exit(127);
}

std::vector<std::string> CliArguments(int port, std::vector<std::string> command) {
  command.insert(command.begin(),
                 {FindRedisProgram("cli"), "-h", "127.0.0.1", "-p", std::to_string(port), "--raw"});
  return command;
}

bool IsFree(int port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  const bool is_free = bind(fd, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0;
  close(fd);
  return is_free;
}

void KillAndWait(pid_t& pid) {
  if (pid == 0) return;
  kill(pid, SIGKILL);
  waitpid(std::exchange(pid, 0), nullptr, 0);
}

std::unique_ptr<RedisServer> StartNode() {
  return std::make_unique<RedisServer>(std::vector<std::string>{
      "--cluster-enabled", "yes", "--cluster-require-full-coverage", "no",
      "--cluster-allow-replica-migration", "no", "--repl-diskless-sync-delay", "0"});
}

}  // namespace

std::string WhyNoValkey() {
  // With no servers named, this connects to nothing.
  const absl::Status status = OpenValkeyStore({}).status();
  if (absl::IsUnimplemented(status)) return std::string{status.message()};
  if (FindRedisProgram("server").empty() || FindRedisProgram("cli").empty()) {
    return "neither redis-server nor valkey-server is installed";
  }
  return "";
}

// This port, and a cluster's 10,000 above it, lie below those that outgoing connections get.
int RandomPort() { return 12000 + std::random_device()() % 10000; }

std::string FindProgram(const std::vector<std::string>& names) {
  const char* variable = std::getenv("PATH");
  // Debian puts daemons where only root's path looks.
  const std::string path = std::string(variable == nullptr ? "" : variable) + ":/usr/sbin";
  for (const absl::string_view directory : absl::StrSplit(path, ':')) {
    for (const std::string& name : names) {
      std::string program = std::string{directory} + "/" + name;
      if (access(program.c_str(), X_OK) == 0) return program;
    }
  }
  return "";
}

std::string FindRedisProgram(const std::string& role) {
  return FindProgram({"valkey-" + role, "redis-" + role});
}

std::string RunProgram(const std::vector<std::string>& arguments, const std::string& input) {
  const TempDirectory directory;
  WriteFile(directory / "input", input);
  waitpid(Spawn(arguments, directory / "input", directory / "output"), nullptr, 0);
  std::string output = ReadFile(directory / "output");
  if (output.ends_with('\n')) output.pop_back();
  return output;
}

void WaitUntil(const std::string& what, const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + absl::Seconds(60);
  while (!condition()) {
    if (absl::Now() > deadline) throw std::runtime_error("gave up waiting until " + what);
    absl::SleepFor(absl::Milliseconds(10));
  }
}

RedisServer::RedisServer(std::vector<std::string> arguments) : arguments_(std::move(arguments)) {
  for (int attempt = 0; attempt < 20; ++attempt) {
    port_ = RandomPort();
    if (TryStart()) return;
  }
  throw std::runtime_error("cannot start a server: " + ReadFile(directory_ / "log"));
}

bool RedisServer::TryStart() {
  std::vector<std::string> arguments = {
      FindRedisProgram("server"), "--bind", "127.0.0.1", "--port", std::to_string(port_), "--dir",
      directory_.path(),          "--save", ""};
  arguments.insert(arguments.end(), arguments_.begin(), arguments_.end());
  pid_ = Spawn(arguments, "/dev/null", directory_ / "log");
  WaitUntil("the server has started", [&] {
    if (waitpid(pid_, nullptr, WNOHANG) == pid_) pid_ = 0;
    return pid_ == 0 || absl::StrContains(ReadFile(directory_ / "log"), "Ready to accept");
  });
  return pid_ != 0;
}

std::string RedisServer::Cli(std::vector<std::string> command) const {
  return RunProgram(CliArguments(port_, std::move(command)));
}

std::string RedisServer::Cli(std::vector<std::string> command, const std::string& last) const {
  command.insert(command.begin(), "-x");
  return RunProgram(CliArguments(port_, std::move(command)), last);
}

int64_t RedisServer::Info(const std::string& label) const {
  const std::string info = Cli({"INFO", "everything"});
  const size_t at = info.find(label);
  return at == std::string::npos ? 0 : std::stoll(info.substr(at + label.size()));
}

void RedisServer::Kill() { KillAndWait(pid_); }

void RedisServer::Restart() {
  Kill();
  WaitUntil("the server has its port again", [&] { return TryStart(); });
}

void RedisServer::Freeze() const {
  if (pid_ == 0) throw std::runtime_error("the server is not running");
  kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void RedisServer::Thaw() const {
  if (pid_ != 0) kill(pid_, SIGCONT);
}

std::string Twemproxy::WhyNot() {
  if (FindProgram({"nutcracker"}).empty()) return "nutcracker is not installed";
  return WhyNoValkey();
}

Twemproxy::Twemproxy(const std::string& password) : password_(password) {
  for (const RedisServer& server : servers_) {
    if (!password.empty()) server.Cli({"CONFIG", "SET", "requirepass", password});
  }
  for (int attempt = 0; attempt < 20; ++attempt) {
    port_ = RandomPort();
    if (TryStart()) return;
  }
  throw std::runtime_error("cannot start twemproxy: " + ReadFile(directory_ / "log"));
}

bool Twemproxy::TryStart() {
  // It does not log that it listens, so it is asked, and nobody else must be there to answer.
  if (!IsFree(port_)) return false;
  std::string pool = "pool:\n  listen: " + address() + "\n  redis: true\n  hash: murmur\n";
  if (!password_.empty()) pool += "  redis_auth: " + password_ + "\n";
  pool += "  servers:\n";
  for (const RedisServer& server : servers_) pool += "   - " + server.address() + ":1\n";
  WriteFile(directory_ / "pool.yml", pool);
  pid_ = Spawn({FindProgram({"nutcracker"}), "--conf-file", directory_ / "pool.yml", "--stats-addr",
                "127.0.0.1", "--stats-port", std::to_string(RandomPort())},
               "/dev/null", directory_ / "log");
  WaitUntil("twemproxy has started", [&] {
    if (waitpid(pid_, nullptr, WNOHANG) == pid_) pid_ = 0;
    if (pid_ == 0) return true;
    const std::string answer = RunProgram(CliArguments(port_, {"PING"}));
    return answer == "PONG" || absl::StrContains(answer, "NOAUTH");
  });
  return pid_ != 0;
}

void Twemproxy::Kill() { KillAndWait(pid_); }

void Twemproxy::Restart() {
  Kill();
  WaitUntil("twemproxy has its port again", [&] { return TryStart(); });
}

RedisCluster::RedisCluster() {
  for (int i = 0; i < 3; ++i) {
    nodes_.push_back(StartNode());
    std::vector<std::string> command = {"CLUSTER", "ADDSLOTS"};
    for (int slot = i * 16384 / 3; slot < (i + 1) * 16384 / 3; ++slot) {
      command.push_back(std::to_string(slot));
    }
    node(i).Cli(command);
    node(i).Cli({"CLUSTER", "SET-CONFIG-EPOCH", std::to_string(i + 1)});
  }
  WaitUntilAcquainted();
  WaitUntilUp();
}

RedisServer& RedisCluster::AddNode() {
  nodes_.push_back(StartNode());
  WaitUntilAcquainted();
  return *nodes_.back();
}

void RedisCluster::WaitUntilAcquainted() const {
  for (const auto& node : nodes_) {
    for (const auto& other : nodes_) {
      if (other != node) node->Cli({"CLUSTER", "MEET", "127.0.0.1", std::to_string(other->port())});
    }
  }
  for (const auto& node : nodes_) {
    WaitUntil("the nodes know each other", [&] {
      const std::string known = node->Cli({"CLUSTER", "NODES"});
      return !absl::StrContains(known, "handshake") &&
             std::count(known.begin(), known.end(), '@') == nodes_.size();
    });
  }
}

void RedisCluster::WaitUntilUp() const {
  for (const auto& node : nodes_) {
    WaitUntil("the cluster is up", [&] {
      const std::string info = node->Cli({"CLUSTER", "INFO"});
      return absl::StrContains(info, "cluster_state:ok") &&
             absl::StrContains(info, "cluster_slots_ok:16384");
    });
  }
}

}  // namespace kvtier::test
