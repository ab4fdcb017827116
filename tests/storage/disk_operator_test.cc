// The disk store in an operator's hands: shrunk, emptied, limited, or on a file system without
// locks.

#include <sys/stat.h>

#include <thread>

#include "storage/disk/disk_store.h"
#include "storage/file_limit.h"
#include "storage/store_support.h"

namespace kvtier::test {
namespace {

namespace fs = std::filesystem;
using Code = absl::StatusCode;
using ::testing::HasSubstr;

class DiskOperator : public ::testing::Test {
 protected:
  absl::StatusOr<Store> TryOpen(int64_t bytes) {
    store_.reset();
    return OpenDiskStore({directory_.path(), bytes});
  }
  void Open(int64_t bytes) { store_ = Must(TryOpen(bytes)); }

  void RemoveFiles() const {
    std::error_code ignored;
    for (const auto& file : fs::directory_iterator(directory_.path())) fs::remove(file, ignored);
  }

  // How many of the pages are hits. The others must be misses.
  int64_t CountHits(const Keys& keys, int64_t bytes = kDiskPage) const {
    const std::string found = Get(store_, keys, bytes);
    EXPECT_EQ(found.find_first_not_of("+-"), std::string::npos) << found;
    return std::ranges::count(found, '+');
  }

  const CapturedLog log_;
  const TempDirectory directory_;
  Store store_;
};

TEST_F(DiskOperator, ASizeInAUrlIsSpeltAsInAFlag) {
  for (const auto& [size, bytes] :
       {std::pair{"1G", kGiB}, {"1g", kGiB}, {"512M", 512 * kMiB}, {"16MiB", 16 * kMiB}}) {
    const TempDirectory directory;
    const Store store = Must(OpenStore(absl::StrCat("file://", directory.path(), "?size=", size)));
    ASSERT_EQ(Put(store, {"a"}, kDiskPage), "+");
    EXPECT_NEAR(directory.Bytes(), bytes / 16.0, 2 * kDiskPage) << size;  // One segment.
  }
}

TEST_F(DiskOperator, ShrinkingSaysWhatItDeletes) {
  Open(32 * kMiB);
  const Keys keys = MakeKeys(250);
  ASSERT_EQ(Put(store_, keys, kDiskPage), All('+', 250));
  Open(20 * kMiB);
  EXPECT_THAT(log_.text(), ::testing::Not(HasSubstr("deleted")));
  int64_t pages = 250;
  for (const int64_t size : {5 * kMiB, kMiB}) {  // The second is less than a segment.
    const int64_t bytes = directory_.Bytes();
    Open(size);
    const int64_t deleted = pages - CountHits(keys);
    pages -= deleted;
    EXPECT_GT(deleted, 0);
    EXPECT_LE(directory_.Bytes(), size);
    EXPECT_THAT(log_.warnings(),
                HasSubstr(absl::StrCat(directory_.path(), " was opened with a size of ", size,
                                       " bytes, less than it took: deleted ", deleted, " pages in ",
                                       bytes - directory_.Bytes(), " bytes")));
  }
}

TEST_F(DiskOperator, AStoreEmptiedWhileOpenOpensAgain) {
  Open(16 * kMiB);
  ASSERT_EQ(Put(store_, MakeKeys(20, "old"), kDiskPage), All('+', 20));
  RemoveFiles();
  ASSERT_EQ(Put(store_, MakeKeys(80), kDiskPage), All('+', 80));
  EXPECT_TRUE(fs::exists(directory_ / "kvtier-store"));
  Open(16 * kMiB);
  EXPECT_EQ(CountHits(MakeKeys(20, "old")), 0);
  EXPECT_GE(CountHits(MakeKeys(80)), 80 - 15);  // Some may have gone to a removed segment.
}

TEST_F(DiskOperator, AFullStoreThatIsEmptiedLetsGoOfItsFilesAndFillsNewOnes) {
  Open(4 * kMiB);
  ASSERT_TRUE(Put(store_, MakeKeys(100, "old"), kDiskPage).ends_with('F'));
  RemoveFiles();
  WaitUntil("the store has noticed", [&] { return Contains(store_, {"old0"}) == "-"; });
  EXPECT_THAT(log_.warnings(), HasSubstr(directory_.path() + " were removed"));
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;
    EXPECT_FALSE(fs::read_symlink(entry, ignored).string().starts_with(directory_ / "segment"));
  }
  ASSERT_EQ(Put(store_, MakeKeys(50), kDiskPage), All('+', 50));
  Open(4 * kMiB);
  EXPECT_EQ(CountHits(MakeKeys(50)), 50);
}

TEST_F(DiskOperator, DroppingARemovedSegmentSparesTheOneThatTookItsName) {
  Open(kMiB);
  ASSERT_EQ(Put(store_, {"old"}, 600 * kKiB), "+");
  RemoveFiles();
  ASSERT_EQ(Put(store_, {"small"}, 100), "+");
  ASSERT_EQ(Put(store_, {"large"}, 700 * kKiB), "+");
  Open(kMiB);
  EXPECT_EQ(Get(store_, {"small"}, 100) + Get(store_, {"large"}, 700 * kKiB), "++");
}

TEST_F(DiskOperator, FilesRemovedUnderLoadCostOnlyMisses) {
  Open(2 * kMiB);
  std::vector<std::jthread> threads;
  for (const int64_t bytes : {kDiskPage, kDiskPage, int64_t{500}}) {
    threads.emplace_back([this, bytes](const std::stop_token& stop) {
      for (int i = 0; !stop.stop_requested(); ++i) {
        const Keys keys = MakeKeys(4, absl::StrCat(bytes, "/", i % 20, "/"));
        Put(store_, keys, bytes);
        CountHits(keys, bytes);
      }
    });
  }
  for (int i = 0; i < 20; ++i) {
    absl::SleepFor(absl::Milliseconds(30));
    RemoveFiles();
  }
  threads.clear();
  WaitUntil("the store is whole again", [&] {
    return Put(store_, {"all of it"}, 2 * kMiB - kDiskPage) == "+" && directory_.Bytes() > kMiB &&
           CountHits({"all of it"}, 2 * kMiB - kDiskPage) == 1;
  });
  EXPECT_LE(directory_.Bytes(), 2 * kMiB);
  EXPECT_OK(TryOpen(2 * kMiB));
}

TEST_F(DiskOperator, SegmentsWithoutTheFormatFileAreAStoreUnlessSomethingElseIsThere) {
  Open(4 * kMiB);
  ASSERT_EQ(Put(store_, MakeKeys(5), kDiskPage), "+++++");
  store_.reset();
  fs::remove(directory_ / "kvtier-store");
  for (const char* name : {"segment-9", "notes"}) {
    WriteFile(directory_ / name, "somebody's film");
    const auto before = directory_.Files();
    EXPECT_TRUE(Fails(TryOpen(4 * kMiB), Code::kFailedPrecondition, {"neither a store", name}));
    EXPECT_TRUE(directory_.Files() == before);
    fs::remove(directory_ / name);
  }
  ASSERT_EQ(mkfifo((directory_ / "segment-9").c_str(), 0600), 0);
  EXPECT_TRUE(Fails(TryOpen(4 * kMiB), Code::kFailedPrecondition, {"segment-9"}));
  fs::remove(directory_ / "segment-9");
  Open(4 * kMiB);
  EXPECT_EQ(CountHits(MakeKeys(5)), 5);
  EXPECT_TRUE(fs::exists(directory_ / "kvtier-store"));
}

TEST_F(DiskOperator, SomebodysFileInAnEmptiedStoreIsNeverTakenForALeftover) {
  Open(4 * kMiB);
  RemoveFiles();
  WriteFile(directory_ / "segment-0", "somebody's film");
  const auto before = directory_.Files();
  Pages page(1, kDiskPage);
  EXPECT_TRUE(Fails(store_->Put({{"a", page[0]}}, Ample())[0], Code::kUnavailable, {"segment-0"}));
  EXPECT_TRUE(Fails(TryOpen(4 * kMiB), Code::kFailedPrecondition, {"segment-0"}));
  EXPECT_TRUE(directory_.Files() == before);
}

TEST_F(DiskOperator, ARemovedDirectoryCostsMissesAndAnErrorUntilTheStoreIsReopened) {
  Open(4 * kMiB);
  ASSERT_EQ(Put(store_, {"old"}, kDiskPage), "+");
  fs::remove_all(directory_.path());
  WaitUntil("the store has noticed", [&] { return Get(store_, {"old"}, kDiskPage) == "-"; });
  Pages page(1, kDiskPage);
  EXPECT_TRUE(Fails(store_->Put({{"a", page[0]}}, Ample())[0], Code::kUnavailable,
                    {"the directory", "No such file"}));
  Open(4 * kMiB);
  EXPECT_EQ(Put(store_, {"a"}, kDiskPage), "+");
}

TEST_F(DiskOperator, AFileSizeLimitMakesSegmentsSmaller) {
  const FileLimit limit(kMiB);
  Open(512 * kMiB);
  const Keys keys = MakeKeys(100);
  EXPECT_EQ(Put(store_, keys, 32 * kKiB), All('+', 100));
  EXPECT_THAT(log_.warnings(), HasSubstr("ulimit -f"));
  Pages large(1, kMiB);
  EXPECT_TRUE(Fails(store_->Put({{"large", large[0]}}, Ample())[0], Code::kResourceExhausted,
                    {"ulimit -f"}));
  Open(512 * kMiB);
  EXPECT_EQ(CountHits(keys, 32 * kKiB), 100);
}

TEST_F(DiskOperator, SegmentsOverAFileSizeLimitAreReadUntilTheirSpaceIsNeeded) {
  Open(16 * kMiB);
  const Keys old_keys = MakeKeys(40, "old");
  ASSERT_EQ(Put(store_, old_keys, kDiskPage), All('+', 40));
  store_.reset();
  fs::resize_file(directory_ / "segment-0", fs::file_size(directory_ / "segment-0") - 1);
  const FileLimit limit(512 * kKiB);
  Open(16 * kMiB);
  EXPECT_EQ(CountHits(old_keys), 39);
  for (int i = 0; i < 30; ++i) {
    ASSERT_EQ(Put(store_, MakeKeys(10, absl::StrCat(i, "/")), kDiskPage), All('+', 10));
  }
  EXPECT_EQ(CountHits(MakeKeys(10, "29/")), 10);
  EXPECT_EQ(CountHits(old_keys), 0);
}

TEST_F(DiskOperator, AFileSizeLimitThatComesLaterKillsNobody) {
  Open(16 * kMiB);
  ASSERT_EQ(Put(store_, {"a", "b", "damaged"}, kDiskPage), "+++");
  fs::resize_file(directory_ / "segment-0", 3 * kDiskPage);
  const TempDirectory empty;
  std::string answers;
  absl::Status opened;
  {
    // Nothing is asserted in here, since the test's own output may be a file.
    const FileLimit limit(0);
    answers += Put(store_, MakeKeys(20), kDiskPage);
    answers += Erase(store_, {"a"});
    answers += Get(store_, {"b", "damaged"}, kDiskPage);
    Open(16 * kMiB);
    answers += Get(store_, {"b"}, kDiskPage);
    store_.reset();
    opened = OpenDiskStore({empty.path(), kMiB}).status();
  }
  EXPECT_EQ(answers, All('F', 21) + "+-+");
  EXPECT_TRUE(Fails(opened, Code::kResourceExhausted, {"File too large"}));
}

TEST_F(DiskOperator, WithoutLocksItWarnsAndEvenTwoWritersGiveNoWrongByte) {
  const auto open = [&](int error) {
    return Must(internal::OpenDiskStoreWith({directory_.path(), 4 * kMiB}, {.lock = [=](int, int) {
                                              errno = error;
                                              return -1;
                                            }}));
  };
  for (const int error : {ENOLCK, ENOSYS, EOPNOTSUPP, EBADF}) {
    EXPECT_EQ(Put(open(error), {"a"}, kDiskPage), "+");
  }
  EXPECT_THAT(log_.warnings(), HasSubstr(directory_.path() + " cannot be locked"));

  store_ = open(ENOLCK);
  const Store other = open(ENOLCK);
  ASSERT_EQ(Put(store_, MakeKeys(10, "mine"), kDiskPage), All('+', 10));
  ASSERT_EQ(Put(other, MakeKeys(10, "theirs"), kDiskPage), All('+', 10));
  EXPECT_LT(CountHits(MakeKeys(10, "mine")), 10);
  EXPECT_EQ(Get(other, MakeKeys(10, "theirs"), kDiskPage), All('+', 10));
}

}  // namespace
}  // namespace kvtier::test
