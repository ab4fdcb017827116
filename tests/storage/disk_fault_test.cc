// The disk store under killed writers, damaged files and a system that refuses things.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <future>
#include <random>
#include <thread>

#include "storage/disk/disk_store.h"
#include "storage/store_support.h"

namespace kvtier::test {
namespace {

namespace fs = std::filesystem;
using internal::FileCalls;

// Runs `work` in a process of its own, whose exit code says whether it returned true.
pid_t StartChild(const std::function<bool()>& work) {
  ContentOf("", 0);  // Made once, not in each child.
  const pid_t pid = fork();
  if (pid < 0) throw std::runtime_error("cannot fork");
  if (pid > 0) return pid;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    _exit(work() ? 0 : 1);
  } catch (...) {
    _exit(2);
  }
}

int StatusOf(pid_t child, int options = 0) {
  int status = 0;
  waitpid(child, &status, options);
  return status;
}

bool IsDirect(int fd) { return (fcntl(fd, F_GETFL) & O_DIRECT) != 0; }

int FailWith(int error) {
  errno = error;
  return -1;
}

// Makes a system call fail for the rest of this thread's life. False if the system cannot.
bool FailOnThisThread(unsigned call, unsigned error) {
  sock_filter filter[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  const sock_fprog program{std::size(filter), filter};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

class DiskFaults : public ::testing::Test {
 protected:
  void Open() {
    store_.reset();
    store_ = Must(OpenDiskStore({.directory = directory_.path(), .bytes = cap_}));
  }

  void OpenWith(FileCalls calls) {
    store_.reset();
    store_ = Must(internal::OpenDiskStoreWith(
        {.directory = directory_.path(), .bytes = cap_, .io_uring = false}, std::move(calls)));
  }

  // Flips a bit `distance` bytes after the place in the first segment that holds `marker`.
  void Flip(std::string_view marker, int distance) {
    std::string content = ReadFile(directory_ / "segment-0");
    const size_t at = content.find(marker);
    ASSERT_NE(at, std::string::npos);
    content[at + distance] ^= 1;
    WriteFile(directory_ / "segment-0", content);
  }

  const CapturedLog log_;
  TempDirectory directory_;
  int64_t cap_ = 4 * kMiB;  // Three pages to a segment.
  Store store_;
};

TEST_F(DiskFaults, EveryPageIsWholeOrAbsentAfterEachOf200Kills) {
  // Step n writes version n of three of 45 keys, which is more than the store holds.
  constexpr int kGroups = 15;
  cap_ = 2 * kMiB;
  const auto keys_of = [](int step) { return MakeKeys(3, absl::StrCat(step % kGroups, "/")); };
  const auto bytes_of = [](int step) { return step % kGroups == 0 ? 700 : kDiskPage + 100; };
  void* shared = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  std::atomic<int>& done = *new (shared) std::atomic<int>(100);

  std::mt19937 random(11);
  int hits = 0;
  for (int round = 0; round < 200; ++round) {
    SCOPED_TRACE(round);
    if (round % 8 == 0) fs::remove_all(directory_.path());  // So that kills also hit creation.
    const int start = done;
    const pid_t writer = StartChild([&] {
      Open();
      while (Put(store_, keys_of(done + 1), bytes_of(done + 1), {.version = done + 1}) == "+++") {
        ++done;
      }
      return false;
    });
    const int steps = std::max(0, static_cast<int>(random() % 8) - 2);
    const absl::Time give_up = Ample();
    while (done < start + steps && absl::Now() < give_up) usleep(100);
    usleep(random() % 1500);
    kill(writer, SIGKILL);
    ASSERT_TRUE(WIFSIGNALED(StatusOf(writer)));

    Open();
    ASSERT_LE(directory_.Bytes(), cap_);
    for (int step = done - kGroups + 1; step <= done; ++step) {
      const Keys keys = keys_of(step);
      const std::string listed = Contains(store_, keys);
      Pages pages(3, bytes_of(step));
      ASSERT_EQ(Letters(store_->Get(pages.Reads(keys), Ample())), listed);
      ASSERT_TRUE(step != done || step == start || listed == "+++") << "a finished write is lost";
      for (int i = 0; i < 3; ++i) {
        if (listed[i] != '+') continue;
        ++hits;
        const int interrupted = step + kGroups == done + 1 ? done + 1 : step;
        ASSERT_TRUE(pages.text(i) == ContentOf(keys[i], bytes_of(step), step) ||
                    pages.text(i) == ContentOf(keys[i], bytes_of(step), interrupted));
      }
    }
    store_.reset();
  }
  EXPECT_GT(hits, 1000);
  munmap(shared, 4096);
}

TEST_F(DiskFaults, AHalfWrittenPageIsAMissThenAndAfterAKill) {
  cap_ = kMiB + 64 * kKiB;  // One cell, so the new page goes over the old.
  Open();
  ASSERT_EQ(Put(store_, {"old"}, kMiB), "+");
  store_.reset();
  const pid_t writer = StartChild([&] {
    OpenWith({.write = [&](int fd, const iovec* parts, int count, off_t offset) {
      if (parts[0].iov_len < kMiB) return pwritev(fd, parts, count, offset);
      const ssize_t half = pwrite(fd, parts[0].iov_base, kMiB / 2, offset);
      const bool missed = Get(store_, {"old", "new"}, kMiB) == "--";
      // Meanwhile another writer finds no cell, and waits no longer than it was told to.
      if (missed && Put(store_, {"other"}, kMiB, {.timeout = absl::Milliseconds(5)}) == "D") {
        raise(SIGSTOP);
      }
      return half;
    }});
    return Put(store_, {"new"}, kMiB) == "+";
  });
  ASSERT_TRUE(WIFSTOPPED(StatusOf(writer, WUNTRACED)));
  EXPECT_TRUE(Fails(OpenDiskStore({directory_.path(), cap_}), absl::StatusCode::kFailedPrecondition,
                    {"already open"}));
  kill(writer, SIGKILL);
  StatusOf(writer);
  Open();
  EXPECT_EQ(Contains(store_, {"old", "new"}), "--");
  EXPECT_EQ(Put(store_, {"new"}, kMiB), "+");
  EXPECT_EQ(Get(store_, {"new"}, kMiB), "+");
}

TEST_F(DiskFaults, AKillWhileReplacingLeavesOnlyTheNewPage) {
  StatusOf(StartChild([&] {
    OpenWith({.write = [](int fd, const iovec* parts, int count, off_t offset) {
      const std::string_view bytes(static_cast<char*>(parts[0].iov_base), parts[0].iov_len);
      if (bytes == std::string(128, 0)) raise(SIGKILL);
      return pwritev(fd, parts, count, offset);
    }});
    return Put(store_, {"a"}, kDiskPage) == "+" &&
           Put(store_, {"a"}, kDiskPage, {.version = 1}) == "+";
  }));
  Open();
  EXPECT_EQ(Get(store_, {"a"}, kDiskPage, {.version = 1}), "+");
  ASSERT_EQ(Erase(store_, {"a"}), "+");
  Open();
  EXPECT_EQ(Contains(store_, {"a"}), "-");
}

TEST_F(DiskFaults, AFileCutByOneByteLosesOnePage) {
  for (const bool while_open : {false, true}) {
    store_.reset();
    fs::remove_all(directory_.path());
    Open();
    const Keys keys = MakeKeys(3);
    ASSERT_EQ(Put(store_, keys, kDiskPage), "+++");
    fs::resize_file(directory_ / "segment-0", fs::file_size(directory_ / "segment-0") - 1);
    if (!while_open) Open();
    EXPECT_EQ(Get(store_, keys, kDiskPage), "++-");
    EXPECT_EQ(Put(store_, {keys[2]}, kDiskPage), "+");
    EXPECT_EQ(Get(store_, keys, kDiskPage), "+++");
  }
}

TEST_F(DiskFaults, AFlippedByteLosesOnePageForGood) {
  Open();
  const Keys keys = {"first", "second", "third"};
  ASSERT_EQ(Put(store_, keys, kDiskPage), "+++");
  store_.reset();
  Flip(ContentOf("first", 32), 50000);
  Flip("second", 5);  // In the index, where it now reads "secone".
  Open();
  EXPECT_EQ(Get(store_, {"first", "second", "secone", "third"}, kDiskPage), "---+");
  EXPECT_NE(log_.text().find("checksum"), std::string::npos);
  EXPECT_EQ(Contains(store_, keys), "--+");
  Open();
  EXPECT_EQ(Contains(store_, keys), "--+");
}

TEST_F(DiskFaults, ADamagedSegmentHeaderLosesThatSegment) {
  Open();
  ASSERT_EQ(Put(store_, MakeKeys(5), kDiskPage), "+++++");
  store_.reset();
  Flip("KVTIERSG", 12);
  Open();
  EXPECT_EQ(Get(store_, MakeKeys(5), kDiskPage), "---++");
  EXPECT_FALSE(fs::exists(directory_ / "segment-0"));
}

TEST_F(DiskFaults, CleaningUpABadPageSparesItsReplacement) {
  bool replace = false;
  OpenWith({.read = [&](int fd, const iovec* parts, int count, off_t offset) {
    const ssize_t result = preadv(fd, parts, count, offset);
    if (std::exchange(replace, false)) {
      EXPECT_EQ(Put(store_, {"a"}, kDiskPage), "+");
    }
    return result;
  }});
  ASSERT_EQ(Put(store_, {"a"}, kDiskPage), "+");
  Flip(ContentOf("a", 32), 0);
  replace = true;
  EXPECT_EQ(Get(store_, {"a"}, kDiskPage), "-");
  EXPECT_EQ(Get(store_, {"a"}, kDiskPage), "+");
  Open();
  EXPECT_EQ(Get(store_, {"a"}, kDiskPage), "+");
}

TEST_F(DiskFaults, FailedWritesSpareTheRestAndLeakNoCell) {
  OpenWith({.write = [](int fd, const iovec* parts, int count, off_t offset) -> ssize_t {
    const std::string_view bytes(static_cast<char*>(parts[0].iov_base), parts[0].iov_len);
    if (bytes == ContentOf("key2", kDiskPage)) return FailWith(ENOSPC);
    if (bytes.size() == 128 && bytes.substr(32).starts_with("key4")) return FailWith(EIO);
    return pwritev(fd, parts, count, offset);
  }});
  const Keys keys = MakeKeys(20);
  EXPECT_EQ(Put(store_, keys, kDiskPage), "++F+U" + All('+', 15));
  EXPECT_EQ(Get(store_, keys, kDiskPage), "++-+-" + All('+', 15));
  EXPECT_EQ(Put(store_, {"all of it"}, cap_ - 64 * kKiB), "+");
}

TEST_F(DiskFaults, AFailingDiskIsFullOrUnavailableWhateverItsError) {
  int error = 0;
  OpenWith({.read = [&](int fd, const iovec* parts, int count, off_t offset) -> ssize_t {
              return error != 0 ? FailWith(error) : preadv(fd, parts, count, offset);
            },
            .write = [&](int fd, const iovec* parts, int count, off_t offset) -> ssize_t {
              return error != 0 ? FailWith(error) : pwritev(fd, parts, count, offset);
            },
            .allocate =
                [&](int fd, int mode, off_t offset, off_t bytes) {
                  return error != 0 ? FailWith(error) : fallocate(fd, mode, offset, bytes);
                }});
  const std::pair<int, char> failures[] = {{ENOSPC, 'F'},   {EDQUOT, 'F'}, {EIO, 'U'},
                                           {EROFS, 'U'},    {ENOENT, 'U'}, {EINVAL, 'U'},
                                           {ETIMEDOUT, 'U'}};
  for (const auto& [each, letter] : failures) {
    error = each;  // While there is no segment yet.
    EXPECT_EQ(Put(store_, {"a"}, kDiskPage), All(letter, 1)) << each;
  }
  for (const auto& [each, letter] : failures) {
    error = 0;
    ASSERT_EQ(Put(store_, {"a", "b"}, kDiskPage), "++");
    error = each;
    EXPECT_EQ(Put(store_, {"c"}, kDiskPage) + Get(store_, {"a"}, kDiskPage) + Erase(store_, {"b"}),
              All(letter, 3))
        << each;
  }
}

TEST_F(DiskFaults, AnErasureThatSucceedsOnTheSecondTryLasts) {
  bool fail = false;
  OpenWith({.write = [&](int fd, const iovec* parts, int count, off_t offset) -> ssize_t {
    return std::exchange(fail, false) ? FailWith(EIO) : pwritev(fd, parts, count, offset);
  }});
  ASSERT_EQ(Put(store_, {"a"}, kDiskPage), "+");
  fail = true;
  ASSERT_EQ(Erase(store_, {"a"}), "U");
  ASSERT_EQ(Erase(store_, {"a"}), "+");
  Open();
  EXPECT_EQ(Contains(store_, {"a"}), "-");
}

TEST_F(DiskFaults, ADirectoryRemovedWhileOpenIsUnavailable) {
  Open();
  fs::remove_all(directory_.path());
  EXPECT_EQ(Put(store_, {"a"}, kDiskPage), "U");
}

TEST_F(DiskFaults, ADiskSmallerThanTheCapIsUsedAsFarAsItGoes) {
  int64_t disk_bytes = 0;
  OpenWith({.allocate = [&](int fd, int mode, off_t offset, off_t bytes) {
    if (directory_.Bytes() + bytes > disk_bytes) return FailWith(ENOSPC);
    return fallocate(fd, mode, offset, bytes);
  }});
  EXPECT_EQ(Put(store_, {"a"}, kDiskPage), "F");
  EXPECT_FALSE(fs::exists(directory_ / "segment-0"));
  disk_bytes = 300 * kKiB;  // A whole segment, and one of a single cell.
  for (const std::string& key : MakeKeys(6)) ASSERT_EQ(Put(store_, {key}, kDiskPage), "+");
  EXPECT_EQ(Get(store_, MakeKeys(6), kDiskPage), "--++++");
}

TEST_F(DiskFaults, WorksOnAFileSystemWithoutDirectIoOrPreallocation) {
  OpenWith({.read = [](int fd, const iovec* parts, int count, off_t offset) -> ssize_t {
              return IsDirect(fd) ? FailWith(EINVAL) : preadv(fd, parts, count, offset);
            },
            .write = [](int fd, const iovec* parts, int, off_t offset) -> ssize_t {
              if (IsDirect(fd)) return FailWith(EINVAL);
              return pwrite(fd, parts[0].iov_base, std::min<size_t>(parts[0].iov_len, 5000),
                            offset);
            },
            .allocate = [](int, int, off_t, off_t) { return FailWith(EOPNOTSUPP); }});
  EXPECT_EQ(Put(store_, MakeKeys(5), kDiskPage + 7), "+++++");
  EXPECT_EQ(Get(store_, MakeKeys(5), kDiskPage + 7), "+++++");
}

TEST_F(DiskFaults, WorksInAContainerThatForbidsIoUring) {
  for (const unsigned forbidden : {__NR_io_uring_setup, __NR_io_uring_enter}) {
    const int status = StatusOf(StartChild([&] {
      if (!FailOnThisThread(forbidden, EPERM)) _exit(77);
      Open();
      const Keys keys = MakeKeys(5, std::to_string(forbidden));
      return Put(store_, keys, kDiskPage) == "+++++" && Get(store_, keys, kDiskPage) == "+++++";
    }));
    if (WEXITSTATUS(status) == 77) GTEST_SKIP() << "this system has no seccomp filters";
    EXPECT_EQ(status, 0) << forbidden;
  }
}

TEST_F(DiskFaults, IoUringIsUsedAgainAfterAShortage) {
  int plain_reads = 0;
  const auto open = [&] {
    store_.reset();
    store_ = Must(internal::OpenDiskStoreWith(
        {.directory = directory_.path(), .bytes = cap_},
        {.read = [&](int fd, const iovec* parts, int count, off_t offset) {
          ++plain_reads;
          return preadv(fd, parts, count, offset);
        }}));
  };
  const auto reads_through_ring = [&] {
    plain_reads = 0;
    EXPECT_EQ(Get(store_, {"a"}, kDiskPage), "+");
    return plain_reads == 0;
  };
  open();
  ASSERT_EQ(Put(store_, {"a"}, kDiskPage), "+");
  if (!reads_through_ring()) GTEST_SKIP() << "there is no io_uring or no direct I/O here";
  for (const auto& shortage :
       {std::pair(__NR_io_uring_enter, EAGAIN), std::pair(__NR_io_uring_setup, EMFILE)}) {
    open();
    bool filtered = false;
    std::jthread([&] {
      filtered = FailOnThisThread(shortage.first, shortage.second);
      EXPECT_NE(reads_through_ring(), filtered);
    }).join();
    if (!filtered) GTEST_SKIP() << "this system has no seccomp filters";
    EXPECT_TRUE(reads_through_ring()) << shortage.second;
  }
}

// Direct I/O on private memory is undefined while another thread forks.
TEST_F(DiskFaults, TheStoresOwnBufferForDirectIoIsNotCopiedByAFork) {
  char* tail = nullptr;
  OpenWith({.write = [&](int fd, const iovec* parts, int count, off_t offset) {
    if (count == 2) tail = static_cast<char*>(parts[1].iov_base);
    return pwritev(fd, parts, count, offset);
  }});
  ASSERT_EQ(Put(store_, {"a"}, kDiskPage + 1), "+");
  if (tail == nullptr) GTEST_SKIP() << "there is no direct I/O here";
  *tail = 0;
  StatusOf(StartChild([&] { return ++*tail == 1; }));
  EXPECT_EQ(*tail, 1);
}

TEST_F(DiskFaults, AForkedChildNeitherKeepsTheLockNorGivesItAway) {
  Open();
  ASSERT_EQ(StatusOf(StartChild([&] { return store_.reset(), true; })), 0);
  EXPECT_TRUE(Fails(OpenDiskStore({directory_.path(), cap_}), absl::StatusCode::kFailedPrecondition,
                    {"already open"}));
  const pid_t worker = StartChild([] { return pause() == 0; });
  EXPECT_NO_THROW(Open());
  kill(worker, SIGKILL);
  StatusOf(worker);
}

TEST_F(DiskFaults, AForkedChildThatDropsTheStoreLeavesItsIndexAlone) {
  Open();
  ASSERT_EQ(Put(store_, {"erased"}, kDiskPage), "+");
  ASSERT_EQ(Get(store_, {"erased"}, kDiskPage), "+");
  const pid_t child = StartChild([&] { return raise(SIGSTOP), store_.reset(), true; });
  ASSERT_TRUE(WIFSTOPPED(StatusOf(child, WUNTRACED)));
  EXPECT_EQ(Erase(store_, {"erased"}), "+");
  EXPECT_EQ(Put(store_, {"in its cell"}, kDiskPage), "+");
  kill(child, SIGCONT);
  ASSERT_EQ(StatusOf(child), 0);
  Open();
  EXPECT_EQ(Contains(store_, {"erased", "in its cell"}), "-+");
}

TEST_F(DiskFaults, CallsGoOnWhileASegmentIsBeingCreated) {
  std::function<void()> meanwhile;
  OpenWith({.allocate = [&](int fd, int mode, off_t offset, off_t bytes) {
    if (meanwhile) std::exchange(meanwhile, nullptr)();
    return fallocate(fd, mode, offset, bytes);
  }});
  ASSERT_EQ(Put(store_, MakeKeys(3), kDiskPage), "+++");
  std::future<std::string> others;
  meanwhile = [&] {
    others = std::async(std::launch::async, [&] {
      return Get(store_, MakeKeys(3), kDiskPage) +
             Put(store_, {"hasty"}, kDiskPage, {.timeout = absl::Milliseconds(5)});
    });
    EXPECT_EQ(others.wait_for(std::chrono::seconds(30)), std::future_status::ready);
  };
  EXPECT_EQ(Put(store_, {"fourth"}, kDiskPage), "+");
  EXPECT_EQ(others.get(), "+++D");
}

TEST_F(DiskFaults, ASlowDiskGetsNothingMoreAfterTheDeadline) {
  const absl::Duration timeout = absl::Milliseconds(100);
  int reads = 0;
  OpenWith({.read = [&](int fd, const iovec* parts, int count, off_t offset) {
    ++reads;
    absl::SleepFor(timeout);
    return preadv(fd, parts, count, offset);
  }});
  ASSERT_EQ(Put(store_, MakeKeys(5), kDiskPage), "+++++");
  EXPECT_EQ(Get(store_, MakeKeys(5), kDiskPage, {.timeout = timeout}).substr(1), "DDDD");
  EXPECT_LE(reads, 1);
}

}  // namespace
}  // namespace kvtier::test
