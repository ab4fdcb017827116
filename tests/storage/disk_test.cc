// The disk store's budget, eviction, directory and format.

#include <sys/stat.h>

#include <thread>

#include "storage/disk/disk_store.h"
#include "storage/store_support.h"

namespace kvtier::test {
namespace {

namespace fs = std::filesystem;
using Code = absl::StatusCode;

class Disk : public ::testing::Test {
 protected:
  absl::StatusOr<Store> TryOpen(int64_t bytes = 4 * kMiB) {
    store_.reset();
    return OpenDiskStore({.directory = directory_.path(), .bytes = bytes});
  }
  void Open(int64_t bytes = 4 * kMiB) { store_ = Must(TryOpen(bytes)); }

  // Returns the keys that fit.
  Keys Fill(int64_t bytes, const std::string& prefix = "key") {
    Keys keys = MakeKeys(100, prefix);
    keys.resize(Put(store_, keys, bytes).find('F'));
    return keys;
  }

  TempDirectory directory_;
  Store store_;
};

TEST_F(Disk, ReopensWarmAndRemembersErasures) {
  Open();
  const Keys keys = MakeKeys(5);
  ASSERT_EQ(Put(store_, keys, kDiskPage), "+++++");
  ASSERT_EQ(Put(store_, keys, kDiskPage, {.version = 1}), "+++++");
  ASSERT_EQ(Erase(store_, {keys[1]}), "+");
  Open();
  EXPECT_EQ(Get(store_, keys, kDiskPage, {.version = 1}), "+-+++");
}

TEST_F(Disk, ReopeningReadsOnlyTheIndex) {
  Open();
  const Keys keys = Fill(kDiskPage);
  store_.reset();
  int64_t bytes_read = 0;
  const auto count = [&](int fd, const iovec* parts, int size, off_t offset) {
    const ssize_t result = preadv(fd, parts, size, offset);
    bytes_read += result;
    return result;
  };
  store_ = Must(internal::OpenDiskStoreWith({directory_.path(), 4 * kMiB}, {.read = count}));
  EXPECT_EQ(Contains(store_, keys), All('+', keys.size()));
  EXPECT_GE(bytes_read, 128 * keys.size());
  EXPECT_LE(bytes_read, 256 * keys.size());
}

TEST_F(Disk, TheCapHoldsAndIsWellUsedWhateverThePageSize) {
  Open();
  for (const int64_t bytes :
       {kDiskPage, int64_t{3000}, 300 * kKiB + 1, kDiskPage + 1, 3 * kMiB, kDiskPage}) {
    const int batch = std::max<int64_t>(1, kMiB / bytes);
    Keys all;
    for (int round = 0; round < 6; ++round) {
      const Keys keys = MakeKeys(batch, absl::StrCat(bytes, "/", round, "/"));
      ASSERT_EQ(Put(store_, keys, bytes), All('+', batch)) << bytes;
      ASSERT_LE(directory_.Bytes(), 4 * kMiB);
      ASSERT_EQ(Get(store_, keys, bytes), All('+', batch));
      all.insert(all.end(), keys.begin(), keys.end());
    }
    EXPECT_GE(std::ranges::count(Contains(store_, all), '+') * bytes, 3 * kMiB) << bytes;
    EXPECT_LE(directory_.Files().size(), 33);
  }
}

TEST_F(Disk, APageLargerThanTheStoreIsRefusedAndEvictsNothing) {
  Open(kMiB);
  ASSERT_EQ(Put(store_, {"small"}, kDiskPage), "+");
  EXPECT_EQ(Put(store_, {"large"}, kMiB), "F");
  EXPECT_EQ(Get(store_, {"small"}, kDiskPage), "+");
}

TEST_F(Disk, EvictsTheTailOfAPrefixFirstAndWhatWasUsedLast) {
  Open(kMiB);
  const Keys keys = Fill(kDiskPage);
  const size_t count = keys.size();
  ASSERT_GE(count, 12);
  ASSERT_EQ(Get(store_, {keys[count - 1]}, kDiskPage), "+");
  ASSERT_EQ(Contains(store_, {keys[count - 2]}), "+");
  Open(kMiB);  // The order outlives a clean close.
  ASSERT_EQ(Put(store_, MakeKeys(3, "new"), kDiskPage), "+++");
  EXPECT_EQ(Get(store_, keys, kDiskPage), All('+', count - 5) + "---++");
}

TEST_F(Disk, PagesOfTheOldSizeStayUntilTheirSpaceIsNeeded) {
  Open();
  const Keys old_keys = MakeKeys(6, "old");
  ASSERT_EQ(Put(store_, old_keys, kDiskPage), All('+', 6));
  Open();
  EXPECT_EQ(Get(store_, old_keys, 2 * kDiskPage), All('-', 6));
  ASSERT_EQ(Put(store_, MakeKeys(6, "new"), 2 * kDiskPage), All('+', 6));
  EXPECT_EQ(Get(store_, old_keys, kDiskPage), All('+', 6));
  Fill(2 * kDiskPage);
  EXPECT_EQ(Get(store_, old_keys, kDiskPage), All('-', 6));
}

TEST_F(Disk, ReopensWithAnotherCap) {
  Open();
  const Keys keys = Fill(kDiskPage);
  Open(8 * kMiB);
  ASSERT_EQ(Put(store_, MakeKeys(40, "more"), kDiskPage), All('+', 40));
  EXPECT_EQ(Get(store_, keys, kDiskPage), All('+', keys.size()));
  Open(kMiB);
  EXPECT_LE(directory_.Bytes(), kMiB);
  const std::string found = Get(store_, keys, kDiskPage);
  EXPECT_TRUE(found.starts_with(All('+', 9))) << found;
  EXPECT_EQ(found.find_first_not_of("+-"), std::string::npos) << found;
}

TEST_F(Disk, ThreadsWithDifferentPageSizesShareATinyStore) {
  Open(kMiB);
  const CapturedLog log;
  std::vector<std::jthread> threads;
  for (const int64_t bytes : {kDiskPage, kDiskPage, 200 * kKiB, 900 * kKiB, int64_t{500}}) {
    threads.emplace_back([this, bytes] {
      const Keys keys = MakeKeys(bytes > 500 * kKiB ? 1 : 3, absl::StrCat(bytes, "/"));
      for (int round = 0; round < 40; ++round) {
        const std::string written = Put(store_, keys, bytes);
        EXPECT_EQ(written.find_first_not_of("+F"), std::string::npos) << written;
        const std::string found = Get(store_, keys, bytes);
        EXPECT_EQ(found.find_first_not_of("+-"), std::string::npos) << found;
      }
    });
  }
  threads.clear();
  EXPECT_EQ(log.text().find("checksum"), std::string::npos) << log.text();
  EXPECT_LE(directory_.Bytes(), kMiB);
  EXPECT_EQ(Put(store_, {"all of it"}, 1000 * kKiB - 4096), "+") << "a page is still held";
}

TEST_F(Disk, CreatesAPrivateDirectoryOfPrivateFiles) {
  const std::string path = directory_ / "deep/rank 0";
  const mode_t mask = umask(0);
  store_ = Must(OpenStore("file://" + directory_ / "deep/rank%200/?size=1.5MiB"));
  ASSERT_EQ(Put(store_, {"a"}, kDiskPage), "+");
  umask(mask);
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_all);
  for (const char* file : {"/kvtier-store", "/segment-0"}) {
    EXPECT_EQ(fs::status(path + file).permissions(),
              fs::perms::owner_read | fs::perms::owner_write);
  }
}

TEST_F(Disk, ADirectoryOpensOnceAtATime) {
  Open();
  EXPECT_TRUE(Fails(OpenDiskStore({directory_.path(), kMiB}), Code::kFailedPrecondition,
                    {directory_.path(), "already open", "rank"}));
  EXPECT_OK(TryOpen());
}

TEST_F(Disk, SomethingElseIsRefusedAndLeftUntouched) {
  WriteFile(directory_ / "segment-0", "somebody's film");
  EXPECT_TRUE(
      Fails(TryOpen(), Code::kFailedPrecondition, {"neither a store nor empty", "segment-0"}));
  EXPECT_EQ(directory_.Files().size(), 1);
  WriteFile(directory_ / "kvtier-store", "notes");
  const auto before = directory_.Files();
  EXPECT_TRUE(Fails(TryOpen(), Code::kFailedPrecondition, {"not a store"}));
  EXPECT_EQ(directory_.Files(), before);
  EXPECT_TRUE(Fails(OpenDiskStore({directory_ / "segment-0", kMiB}), Code::kFailedPrecondition,
                    {"Not a directory"}));
}

TEST_F(Disk, AnUnknownVersionIsRefusedAndLeftUntouched) {
  Open();
  ASSERT_EQ(Put(store_, {"a"}, kDiskPage), "+");
  WriteFile(directory_ / "kvtier-store", "kvtier disk store, format 2\nand more\n");
  WriteFile(directory_ / "segment-7", "what format 1 would call a leftover");
  const auto before = directory_.Files();
  EXPECT_TRUE(Fails(TryOpen(), Code::kFailedPrecondition, {"format 2", "format 1"}));
  EXPECT_TRUE(directory_.Files() == before);
}

TEST_F(Disk, LeftoversAreRemovedAndOtherFilesAreNot) {
  WriteFile(directory_ / "kvtier-store.new", "kvtier di");
  Open();
  WriteFile(directory_ / "segment-3", std::string(8192, 0));
  WriteFile(directory_ / "segment-3.txt", "mine");
  Open();
  EXPECT_EQ(directory_.Files(),
            (std::map<std::string, std::string>{{"kvtier-store", "kvtier disk store, format 1\n"},
                                                {"segment-3.txt", "mine"}}));
}

// The fixture was written by release 0.1, and must never be written again.
TEST_F(Disk, ReadsAndExtendsAStoreOfTheFirstFormat) {
  fs::copy("tests/storage/format-1/disk", directory_.path());
  Open();
  for (const auto& [key, bytes] : std::map<std::string, int>{
           {"a", 100}, {"c", 100}, {All('k', 64), 100}, {"large0", 66000}, {"large1", 66000}}) {
    std::string expected(bytes, 0);
    for (int i = 0; i < bytes; ++i) expected[i] = static_cast<char>(key.back() + i % 251);
    Pages pages(1, bytes);
    ASSERT_EQ(Letters(store_->Get({{key, pages[0]}}, Ample())), "+") << key;
    EXPECT_TRUE(pages.text(0) == expected) << key;
  }
  EXPECT_EQ(Contains(store_, {"erased"}), "-");
  EXPECT_EQ(Put(store_, {"new"}, 100), "+");
  EXPECT_EQ(Get(store_, {"new"}, 100), "+");
}

TEST(StoreUrl, SizesHaveUnits) {
  for (const auto& [text, bytes] :
       std::map<std::string, std::string>{{"5", "5"},
                                          {"5B", "5"},
                                          {"1.5KiB", "1536"},
                                          {"2kB", "2000"},
                                          {"2k", "2048"},
                                          {"8 KB", "8000"},
                                          {"1MB", "1000000"},
                                          {"0.5MiB", "524288"},
                                          {"0.0001GiB", "107374"},
                                          {"2000TiB", "2199023255552000"}}) {
    const TempDirectory directory;
    EXPECT_TRUE(IsInvalid(OpenStore("file://" + directory.path() + "?size=" + text),
                          {" is " + bytes + ";"}));
  }
}

TEST(StoreUrl, MistakesAreNamedAndCreateNothing) {
  const TempDirectory directory;
  const std::string base = "file://" + directory / "store";
  for (const auto& [url, word] : std::map<std::string, std::string>{
           {"", "must start with"},
           {directory / "store", "must start with"},
           {"file://relative?size=1GiB", "absolute"},
           {base, "needs a size"},
           {base + "?size=", "such as"},
           {base + "?size=20X", "such as"},
           {base + "?size=-1GiB", "such as"},
           {base + "?size=nanGiB", "such as"},
           {base + "?size=1e30TiB", "such as"},
           {base + "?size=1GiB&size=2GiB", "twice"},
           {base + "?size=1GiB&sise=1", "option, sise; this kind of store takes size, direct_io"},
           {base + "?size=1GiB&io_uring=maybe", "true or false"},
           {base + "%2?size=1GiB", "hex digits"},
           {base + "%00?size=1GiB", "NUL"}}) {
    EXPECT_TRUE(IsInvalid(OpenStore(url), {word})) << url;
  }
  EXPECT_TRUE(fs::is_empty(directory.path()));
}

}  // namespace
}  // namespace kvtier::test
