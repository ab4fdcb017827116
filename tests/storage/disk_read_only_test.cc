// The disk store opened read-only, alone and beside its writer.

#include <atomic>
#include <set>
#include <thread>

#include "storage/disk/disk_store.h"
#include "storage/store_support.h"

namespace kvtier::test {
namespace {

namespace fs = std::filesystem;
using Code = absl::StatusCode;

class ReadOnlyDisk : public ::testing::Test {
 protected:
  Store Writer(int64_t bytes = 4 * kMiB) { return Must(OpenDiskStore({directory_.path(), bytes})); }
  absl::StatusOr<Store> TryReader() { return OpenStore(url_ + "?read_only=true"); }
  Store Reader() { return Must(TryReader()); }

  // Makes the files look as if nobody had written them for an hour.
  void Age() const {
    for (const auto& file : fs::directory_iterator(directory_.path())) {
      fs::last_write_time(file, file.last_write_time() - std::chrono::hours(1));
    }
  }

  const CapturedLog log_;
  const TempDirectory directory_;
  const std::string url_ = "file://" + directory_.path();
};

TEST_F(ReadOnlyDisk, ServesPagesAndChangesNothingEvenInADamagedStore) {
  const Keys keys = MakeKeys(9);  // Three to a segment.
  ASSERT_EQ(Put(Writer(), keys, kDiskPage), All('+', 9));
  std::string first = ReadFile(directory_ / "segment-0");
  first[first.find(ContentOf("key0", 32))] ^= 1;
  first[first.find("key1")] ^= 1;
  WriteFile(directory_ / "segment-0", first);
  fs::resize_file(directory_ / "segment-1", first.size() - 1);
  WriteFile(directory_ / "segment-7", "unfinished");
  const auto before = directory_.Files();
  {
    const Store reader = Must(OpenStore(url_ + "?read_only=true&size=1MiB"));
    EXPECT_THAT(log_.text(), ::testing::HasSubstr("size has no effect"));
    EXPECT_TRUE(BuiltIn(reader).read_only());
    EXPECT_EQ(BuiltIn(reader).name(), url_);
    EXPECT_EQ(Get(reader, keys, kDiskPage), "--+++-+++");
    EXPECT_EQ(Get(reader, {"key2"}, kDiskPage + 1), "-");
    EXPECT_EQ(Claim(reader, {"key2", "a", "a"}), "+--");
    Pages page(1, kDiskPage);
    EXPECT_TRUE(Fails(reader->Put({{"a", page[0]}}, Ample())[0], Code::kFailedPrecondition,
                      {directory_.path(), "read-only"}));
    EXPECT_TRUE(Fails(reader->Erase({"key2"}, Ample())[0], Code::kFailedPrecondition));
  }
  EXPECT_TRUE(directory_.Files() == before);
}

TEST_F(ReadOnlyDisk, OpensItsFilesOnlyForReading) {
  ASSERT_EQ(Put(Writer(), {"a"}, kDiskPage), "+");
  const Store reader = Must(internal::OpenDiskStoreWith(
      {.directory = directory_.path(), .io_uring = false, .read_only = true},
      {.read = [](int fd, const iovec* parts, int count, off_t offset) {
        EXPECT_EQ(fcntl(fd, F_GETFL) & O_ACCMODE, O_RDONLY);
        return preadv(fd, parts, count, offset);
      }}));
  EXPECT_EQ(Get(reader, {"a"}, kDiskPage), "+");
}

TEST_F(ReadOnlyDisk, RefusesWhatIsMissingOrNoStore) {
  EXPECT_TRUE(Fails(OpenStore(url_ + "/absent?read_only=true"), Code::kNotFound, {"absent"}));
  EXPECT_OK(TryReader());
  EXPECT_TRUE(fs::is_empty(directory_.path()));
  WriteFile(directory_ / "segment-0", "somebody's film");
  EXPECT_TRUE(Fails(TryReader(), Code::kFailedPrecondition, {"neither a store nor empty"}));
  WriteFile(directory_ / "kvtier-store", "kvtier disk store, format 2\n");
  EXPECT_TRUE(Fails(TryReader(), Code::kFailedPrecondition, {"format 2"}));
}

TEST_F(ReadOnlyDisk, InAStackItServesReadsAndLeavesWritesToTheOthers) {
  ASSERT_EQ(Put(Writer(), {"a"}, kDiskPage), "+");
  const TempDirectory own;
  const Store stack = Must(StackStores({Reader(), Must(OpenDiskStore({own.path(), kMiB}))}));
  EXPECT_EQ(Put(stack, {"b"}, kDiskPage), "+");
  EXPECT_EQ(Get(stack, {"a", "b"}, kDiskPage), "++");
  EXPECT_TRUE(Fails(stack->Erase({"a"}, Ample())[0], Code::kFailedPrecondition, {"read-only"}));
}

TEST_F(ReadOnlyDisk, FollowsItsWriter) {
  const Store early = Reader();
  Store writer = Writer();
  ASSERT_EQ(Put(writer, {"a", "b"}, kDiskPage), "++");
  Age();
  const Store reader = Reader();
  EXPECT_EQ(Get(reader, {"a", "b"}, kDiskPage), "++");
  WaitUntil("the first reader has them", [&] { return Get(early, {"a", "b"}, kDiskPage) == "++"; });

  ASSERT_EQ(Put(writer, {"a"}, kDiskPage, {.version = 1}), "+");
  ASSERT_EQ(Erase(writer, {"b"}), "+");
  EXPECT_EQ(Get(reader, {"b"}, kDiskPage), "-");
  EXPECT_NE(Get(reader, {"a"}, kDiskPage, {.version = 1}), "X");
  WaitUntil("it has the new page",
            [&] { return Get(reader, {"a"}, kDiskPage, {.version = 1}) == "+"; });
  WaitUntil("it has forgotten the erased one", [&] { return Contains(reader, {"b"}) == "-"; });

  writer.reset();
  fs::remove_all(directory_.path());
  WaitUntil("it has let go", [&] { return Contains(reader, {"a"}) == "-"; });
  EXPECT_THAT(log_.text(), ::testing::HasSubstr("cannot read the disk store"));
  ASSERT_EQ(Put(Writer(), {"c"}, 100), "+");
  WaitUntil("it reads the new store", [&] { return Get(reader, {"c"}, 100) == "+"; });
}

TEST_F(ReadOnlyDisk, ReadsAgainOnlyTheIndexesThatChanged) {
  const Store writer = Writer();
  ASSERT_EQ(Put(writer, MakeKeys(10), kDiskPage), All('+', 10));
  Age();
  std::set<fs::path> files;
  const Store reader = Must(internal::OpenDiskStoreWith(
      {.directory = directory_.path(), .read_only = true},
      {.read = [&](int fd, const iovec* parts, int count, off_t offset) {
        files.insert(fs::read_symlink(absl::StrCat("/proc/self/fd/", fd)).filename());
        return preadv(fd, parts, count, offset);
      }}));
  files.clear();
  ASSERT_EQ(Put(writer, {"new"}, kDiskPage), "+");
  WaitUntil("it has the new page", [&] { return Contains(reader, {"new"}) == "+"; });
  EXPECT_EQ(files, (std::set<fs::path>{"kvtier-store", "segment-3"}));
}

TEST_F(ReadOnlyDisk, ACellReusedDuringTheReadIsAMiss) {
  const Store writer = Writer(kMiB + 64 * kKiB);  // One cell.
  ASSERT_EQ(Put(writer, {"old"}, kMiB), "+");
  const Store reader = Must(internal::OpenDiskStoreWith(
      {.directory = directory_.path(), .direct_io = false, .read_only = true},
      {.read = [&](int fd, const iovec* parts, int count, off_t offset) {
        if (parts[0].iov_len != kMiB) return preadv(fd, parts, count, offset);
        const ssize_t half = pread(fd, parts[0].iov_base, kMiB / 2, offset);
        EXPECT_EQ(Put(writer, {"new"}, kMiB), "+");
        return half;
      }}));
  EXPECT_EQ(Get(reader, {"old"}, kMiB), "-");
}

TEST_F(ReadOnlyDisk, GivesNoWrongByteWhileItsWriterEvicts) {
  const Store writer = Writer(2 * kMiB);
  const Store reader = Reader();
  const auto keys_of = [](int group) { return MakeKeys(4, absl::StrCat(group, "/")); };
  const auto bytes_of = [](int group) { return group == 0 ? 700 : kDiskPage + 100; };
  std::atomic<int> hits = 0;
  const std::jthread writing([&](const std::stop_token& stop) {
    for (int i = 0; !stop.stop_requested(); ++i) Put(writer, keys_of(i % 9), bytes_of(i % 9));
  });
  const auto read = [&] {
    WaitUntil("the readers had hits", [&] {
      for (int group = 0; group < 9; ++group) {
        const std::string found = Get(reader, keys_of(group), bytes_of(group));
        EXPECT_EQ(found.find_first_not_of("+-"), std::string::npos) << found;
        hits += std::ranges::count(found, '+');
      }
      return hits > 200;
    });
  };
  const std::jthread other(read);
  read();
}

}  // namespace
}  // namespace kvtier::test
