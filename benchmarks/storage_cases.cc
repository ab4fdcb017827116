// The disk/ and valkey/ cases. The disk is the one that holds $TMPDIR.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "harness.h"
#include "kvtier/stores.h"
#include "storage/redis_server.h"

namespace kvtier::bench {
namespace {

using test::TempDirectory;

constexpr int64_t kPageBytes = 2 * kMiB;
constexpr int kPages = 128;
constexpr int64_t kBytes = kPages * kPageBytes;
const int kConnections = ValkeyStoreOptions{}.connections;

double Rate(double seconds) { return kBytes / seconds / 1e9; }

// Random pages, aligned as a host pool's are, and room to read them back.
class Workload {
 public:
  Workload() : source_(Allocate()), target_(Allocate()) {
    FillRandom(source(), kBytes, 1);
    ClearTarget();
    UseKeys(0);
  }

  std::byte* source() const { return source_.get(); }
  std::byte* target() const { return target_.get(); }

  void UseKeys(int generation) {
    keys_.clear();
    for (int i = 0; i < kPages; ++i) keys_.push_back(absl::StrCat(generation, "/", i));
  }

  // These return GB/s.
  double Put(PageStore& store) const {
    std::vector<PageStore::Write> writes(kPages);
    for (int i = 0; i < kPages; ++i)
      writes[i] = {keys_[i], {source() + i * kPageBytes, kPageBytes}};
    return Time([&] { return store.Put(writes, absl::InfiniteFuture()); });
  }
  double Get(PageStore& store) const {
    std::vector<PageStore::Read> reads(kPages);
    for (int i = 0; i < kPages; ++i) reads[i] = {keys_[i], {target() + i * kPageBytes, kPageBytes}};
    return Time([&] { return store.Get(reads, absl::InfiniteFuture()); });
  }

  void Verify(PageStore& store) const {
    ClearTarget();
    Get(store);
    Require(std::memcmp(source(), target(), kBytes) == 0, "the store returned wrong bytes");
  }

 private:
  using Memory = std::unique_ptr<std::byte, void (*)(void*)>;

  static Memory Allocate() {
    Memory memory(static_cast<std::byte*>(std::aligned_alloc(4096, kBytes)), std::free);
    Require(memory != nullptr, "out of memory");
    return memory;
  }
  static double Time(const std::function<std::vector<absl::Status>()>& call) {
    std::vector<absl::Status> results;
    const double seconds = Seconds([&] { results = call(); });
    for (const absl::Status& result : results) Must(result);
    return Rate(seconds);
  }
  void ClearTarget() const { std::memset(target(), 0, kBytes); }

  Memory source_;
  Memory target_;
  std::vector<std::string> keys_;
};

// A store that is full, so that each write of a new key evicts.
struct FullDiskStore {
  explicit FullDiskStore(Workload& workload) {
    Open();
    for (; generation < 2; ++generation) {
      workload.UseKeys(generation);
      workload.Put(*store);
    }
  }
  void Open() { store = Must(OpenDiskStore({directory.path(), kBytes + kBytes / 2})); }

  TempDirectory directory;
  std::shared_ptr<PageStore> store;
  int generation = 0;
};

// The baseline: one written file, moved from start to end with O_DIRECT.
class DirectFile {
 public:
  explicit DirectFile(const Workload& workload)
      : fd_(open((directory_ / "plain").c_str(), O_RDWR | O_CREAT | O_DIRECT, 0600)) {
    if (fd_ < 0) throw Skip("the file system of $TMPDIR has no direct I/O");
    Require(posix_fallocate(fd_, 0, kBytes) == 0, "no space for the baseline's file");
    Move(/*write=*/true, workload.source(), kPageBytes);
  }
  ~DirectFile() { close(fd_); }

  // Some disks are faster page by page, and some in pieces that the kernel splits and queues.
  double BestRate(bool write, std::byte* data) const {
    return std::max(Move(write, data, kPageBytes), Move(write, data, 32 * kMiB));
  }

 private:
  double Move(bool write, std::byte* data, int64_t piece) const {
    return Rate(Seconds([&] {
      for (int64_t at = 0; at < kBytes; at += piece) {
        const ssize_t moved =
            write ? pwrite(fd_, data + at, piece, at) : pread(fd_, data + at, piece, at);
        Require(moved == piece, "direct I/O failed");
      }
    }));
  }

  TempDirectory directory_;
  int fd_;
};

Result DiskRate(bool write) {
  Workload workload;
  const DirectFile plain(workload);
  FullDiskStore disk(workload);
  const auto [value, baseline] = Compare(
      [&] {
        if (!write) return workload.Get(*disk.store);
        workload.UseKeys(disk.generation++);
        return workload.Put(*disk.store);
      },
      [&] { return plain.BestRate(write, write ? workload.source() : workload.target()); });
  workload.Verify(*disk.store);
  return {.value = value, .baseline = baseline, .unit = "GB/s"};
}

int64_t IoCounter(const std::string& label) {
  const std::string counters = test::ReadFile("/proc/self/io");
  const size_t at = counters.find(label);
  if (at == std::string::npos) throw Skip("/proc/self/io is not available");
  return std::stoll(counters.substr(at + label.size()));
}

// Counts what was asked for or what the disk delivered, whichever is more, from a cold page cache.
Result DiskReopen(Context& /*context*/) {
  Workload workload;
  FullDiskStore disk(workload);
  disk.store.reset();
  for (const auto& file : std::filesystem::directory_iterator(disk.directory.path())) {
    const int fd = open(file.path().c_str(), O_RDONLY);
    fsync(fd);
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    close(fd);
  }
  const int64_t asked = IoCounter("rchar:");
  const int64_t delivered = IoCounter("read_bytes:");
  disk.Open();
  const int64_t bytes = std::max(IoCounter("rchar:") - asked, IoCounter("read_bytes:") - delivered);
  workload.Verify(*disk.store);
  return {.value = bytes / 1e6, .baseline = disk.directory.Bytes() / 1e6, .unit = "MB"};
}

// The server's own tool, on as many keys as we use.
double ToolRate(const test::RedisServer& server, const std::string& command, int requests) {
  const std::string table = test::RunProgram(
      {test::FindRedisProgram("benchmark"), "-h", "127.0.0.1", "-p", absl::StrCat(server.port()),
       "-c", absl::StrCat(kConnections), "-d", absl::StrCat(kPageBytes), "-r", absl::StrCat(kPages),
       "-n", absl::StrCat(requests), "-t", command, "--csv"});
  const std::string label = absl::StrCat("\"", command, "\",\"");
  const size_t at = table.find(label);
  Require(at != std::string::npos, "the server's benchmark tool gave no figure");
  return std::stod(table.substr(at + label.size())) * kPageBytes / 1e9;
}

Result ValkeyRate(bool write) {
  if (const std::string why = test::WhyNoValkey(); !why.empty()) throw Skip(why);
  if (test::FindRedisProgram("benchmark").empty()) throw Skip("redis-benchmark is not installed");
  const test::RedisServer server;
  const std::shared_ptr<PageStore> store = Must(OpenStore(server.url()));
  const Workload workload;
  workload.Put(*store);
  // The tool picks its keys at random, and a key that it never wrote would be quick to read.
  while (std::stoi(server.Cli({"DBSIZE"})) < 2 * kPages) ToolRate(server, "SET", 2 * kPages);

  const auto [value, baseline] =
      Compare([&] { return write ? workload.Put(*store) : workload.Get(*store); },
              [&] { return ToolRate(server, write ? "SET" : "GET", 2 * kPages); });
  workload.Verify(*store);
  return {.value = value, .baseline = baseline, .unit = "GB/s"};
}

const bool storage_registered = Register([](Suite& suite) {
  const Target near_baseline = RatioAtLeast(0.85);
  suite.Add("disk/read", near_baseline, Needs::kNothing, [](Context&) { return DiskRate(false); });
  suite.Add("disk/write", near_baseline, Needs::kNothing, [](Context&) { return DiskRate(true); });
  suite.Add("disk/reopen", RatioAtMost(0.001), Needs::kNothing, DiskReopen);
  suite.Add("valkey/read", near_baseline, Needs::kNothing,
            [](Context&) { return ValkeyRate(false); });
  suite.Add("valkey/write", near_baseline, Needs::kNothing,
            [](Context&) { return ValkeyRate(true); });
});

}  // namespace
}  // namespace kvtier::bench
