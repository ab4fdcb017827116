#include "server/child_process.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <stdexcept>
#include <utility>

namespace kvtier::test {
namespace {

std::vector<std::string> ServeWords(const std::string& socket, int64_t bytes,
                                    std::vector<std::string> flags) {
  flags.insert(flags.begin(),
               {"serve", "--json", "--socket", socket, "--size", std::to_string(bytes) + "B"});
  return flags;
}

}  // namespace

ChildProcess::ChildProcess(const std::string& program, std::vector<std::string> words) {
  words.insert(words.begin(),
               std::filesystem::read_symlink("/proc/self/exe").parent_path() / program);
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  int ends[2];
  pid_ = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
  if (pid_ < 0) throw std::runtime_error("cannot fork");
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(ends[1], STDOUT_FILENO);
    execv(arguments[0], arguments.data());
    _exit(127);
  }
  close(ends[1]);
  output_ = ends[0];
}

ChildProcess::~ChildProcess() {
  if (pid_ > 0) End(SIGKILL);
  close(output_);
}

std::string ChildProcess::ReadLine() const {
  std::string line;
  for (char next = 0; read(output_, &next, 1) == 1; line += next) {
    if (next == '\n') return line;
  }
  throw std::runtime_error("a child process has ended early");
}

int ChildProcess::End(int signal) {
  int status = 0;
  kill(pid_, signal);
  waitpid(std::exchange(pid_, 0), &status, 0);
  return status;
}

void ChildProcess::Pause() const {
  kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void ChildProcess::Resume() const { kill(pid_, SIGCONT); }

ServerProcess::ServerProcess(const std::string& socket, int64_t bytes,
                             std::vector<std::string> flags)
    : ChildProcess("kvtier", ServeWords(socket, bytes, std::move(flags))) {
  ReadLine();
}

}  // namespace kvtier::test
