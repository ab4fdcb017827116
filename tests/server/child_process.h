#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace kvtier::test {

// A program from this executable's folder, which is killed when this is dropped or the calling
// thread ends. Failures throw.
class ChildProcess {
 public:
  ChildProcess(const std::string& program, std::vector<std::string> words);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  pid_t pid() const { return pid_; }
  // The next line of its standard output.
  std::string ReadLine() const;
  // Each waits until it has taken effect. End returns the status that waitpid gives.
  int End(int signal);
  void Pause() const;
  void Resume() const;

 private:
  pid_t pid_ = 0;
  int output_ = -1;
};

// `kvtier serve`, once it is ready.
class ServerProcess : public ChildProcess {
 public:
  ServerProcess(const std::string& socket, int64_t bytes, std::vector<std::string> flags = {});
};

}  // namespace kvtier::test
