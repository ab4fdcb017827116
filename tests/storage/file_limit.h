#pragma once

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <csignal>

namespace kvtier::test {

// Sets `ulimit -f` while it lives. SIGXFSZ has its default effect, and would end the tests.
class FileLimit {
 public:
  explicit FileLimit(rlim_t bytes) : handler_(signal(SIGXFSZ, SIG_DFL)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    EXPECT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
  }
  ~FileLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    EXPECT_EQ(signal(SIGXFSZ, handler_), SIG_DFL);
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    EXPECT_EQ(sigismember(&blocked, SIGXFSZ), 0);
  }

 private:
  rlimit before_{};
  sighandler_t handler_;
};

}  // namespace kvtier::test
