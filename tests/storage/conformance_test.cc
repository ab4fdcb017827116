// What every store promises, run on every store.

#include <cstring>
#include <optional>
#include <random>
#include <thread>

#include "kvtier/host_cache_server.h"
#include "storage/store_support.h"

namespace kvtier::test {
namespace {

class EveryStore : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const std::string& kind = GetParam();
    const std::string disk = "file://" + directory_.path() + "?size=64MiB";
    if (kind == "memory") {
      store_ = std::make_shared<MemoryStore>();
    } else if (kind == "disk") {
      store_ = Must(OpenStore(disk));
    } else if (kind == "disk_without_io_uring") {
      store_ = Must(OpenStore(disk + "&io_uring=false"));
    } else if (kind == "disk_buffered") {
      store_ = Must(OpenStore(disk + "&direct_io=false"));
    } else if (kind == "memory_on_disk") {
      store_ = Must(StackStores({std::make_shared<MemoryStore>(), Must(OpenStore(disk))}));
    } else if (kind == "server" || kind == "server_on_disk") {
      HostCacheServerOptions options = {directory_ / "socket", 160 * kMiB};
      options.engine_share = 0.1;
      if (kind == "server_on_disk") options.stores = {"file://" + directory_ / "disk?size=64MiB"};
      host_cache_ = Must(HostCacheServer::Start(options));
      store_ = Must(OpenStore("kvtier://" + options.socket));
    } else if (kind == "twemproxy") {
      SKIP_WITHOUT_TWEMPROXY();
      store_ = OpenPatient(twemproxy_.emplace().url());
    } else {
      SKIP_WITHOUT_VALKEY();
      const std::string url = kind == "cluster" ? SharedCluster().url() : server_.emplace().url();
      store_ = Must(OpenStore(url + "?timeout=60s&prefix=" + directory_.path()));
      if (kind == "disk_on_valkey") store_ = Must(StackStores({Must(OpenStore(disk)), store_}));
    }
  }

  TempDirectory directory_;
  std::optional<RedisServer> server_;
  std::optional<Twemproxy> twemproxy_;
  std::optional<HostCacheServer> host_cache_;
  Store store_;
};

TEST_P(EveryStore, ReturnsPagesOfAnySizeAndAlignmentAndTouchesNothingAround) {
  for (const int64_t bytes : {1, 72, 4096, 65535, 65536, 65537, 70000, 2 << 20}) {
    for (const int offset : {0, 3}) {
      SCOPED_TRACE(absl::StrCat(bytes, " bytes at offset ", offset));
      const Keys keys = MakeKeys(3, absl::StrCat(bytes, "/", offset, "/"));
      ASSERT_EQ(Put(store_, keys, bytes, {.offset = offset}), "+++");
      EXPECT_EQ(Get(store_, keys, bytes, {.offset = 0}), "+++");
      EXPECT_EQ(Get(store_, keys, bytes, {.offset = 512}), "+++");
    }
  }
}

TEST_P(EveryStore, AnswersForEachKeyInOrder) {
  ASSERT_EQ(Put(store_, {"b", "d"}, kPage), "++");
  EXPECT_EQ(Contains(store_, {"a", "b", "c", "d", "b"}), "-+-++");
  EXPECT_EQ(Get(store_, {"a", "b", "c", "d", "b"}, kPage), "-+-++");
  EXPECT_EQ(Erase(store_, {"a", "b", "b"}), "+++");
  EXPECT_EQ(Contains(store_, {"b", "d"}), "-+");
}

TEST_P(EveryStore, APageDeletedAfterTheLookUpIsAMissAndTheOthersArrive) {
  const Keys keys = MakeKeys(10);
  ASSERT_EQ(Put(store_, keys, kPage), All('+', 10));
  ASSERT_EQ(Contains(store_, keys), All('+', 10));
  ASSERT_EQ(Erase(store_, {keys[6]}), "+");
  EXPECT_EQ(Get(store_, keys, kPage), "++++++-+++");
}

TEST_P(EveryStore, KeysAreAnyBytes) {
  using namespace std::string_literals;
  const Keys keys = {"a", "a\0"s, "\0"s, "../a", "{a}", "%s", "\r\nFLUSHALL\r\n", All('\xFF', 64)};
  ASSERT_EQ(Put(store_, keys, 100), All('+', 8));
  EXPECT_EQ(Get(store_, keys, 100), All('+', 8));
}

TEST_P(EveryStore, TheLastPutWins) {
  ASSERT_EQ(Put(store_, {"a"}, kPage, {.version = 1}), "+");
  ASSERT_EQ(Put(store_, {"a"}, kPage, {.version = 2}), "+");
  EXPECT_EQ(Get(store_, {"a"}, kPage, {.version = 2}), "+");

  const Keys keys = {"a"};
  Pages large(1, 2 * kMiB);
  Pages small(1, 100);
  ASSERT_EQ(Letters(store_->Put({large.Writes(keys, 3)[0], small.Writes(keys, 4)[0]}, Ample())),
            "++");
  EXPECT_EQ(Get(store_, keys, 100, {.version = 4}), "+");
}

TEST_P(EveryStore, APageOfAnotherSizeIsAMissAndStays) {
  ASSERT_EQ(Put(store_, {"a"}, kPage), "+");
  EXPECT_EQ(Get(store_, {"a"}, kPage - 1), "-");
  EXPECT_EQ(Get(store_, {"a"}, kPage + 4096), "-");
  EXPECT_EQ(Get(store_, {"a"}, kPage), "+");
}

TEST_P(EveryStore, BadInputFailsTheWholeCallAndChangesNothing) {
  ASSERT_EQ(Put(store_, {"old"}, 100), "+");
  EXPECT_EQ(Put(store_, {"new", ""}, 100), "II");
  EXPECT_EQ(Put(store_, {"new"}, 0), "I");
  EXPECT_EQ(Get(store_, {"old"}, 0), "I");
  EXPECT_EQ(Erase(store_, {"old", All('k', 65)}), "II");
  EXPECT_TRUE(IsInvalid(store_->Contains({All('k', 65)}, Ample())[0], {"key", "65", "64"}));
  EXPECT_TRUE(IsInvalid(store_->Put({{"new", {nullptr, 8}}}, Ample())[0], {"null"}));
  EXPECT_EQ(Contains(store_, {"old", "new"}), "+-");
}

TEST_P(EveryStore, EmptyCallsHaveNoResults) {
  EXPECT_EQ(Put(store_, {}, 1) + Get(store_, {}, 1) + Contains(store_, {}) + Erase(store_, {}), "");
}

TEST_P(EveryStore, TakesThousandsOfKeysInOneCall) {
  const Keys keys = MakeKeys(2000);
  ASSERT_EQ(Put(store_, keys, 72), All('+', 2000));
  EXPECT_EQ(Contains(store_, keys), All('+', 2000));
  EXPECT_EQ(Get(store_, keys, 72), All('+', 2000));
}

TEST_P(EveryStore, APastDeadlineDoesNothingAndAnInfiniteOneWorks) {
  EXPECT_EQ(Put(store_, {"a", "b"}, kPage, {.timeout = -absl::Seconds(1)}), "DD");
  EXPECT_EQ(Put(store_, {"b"}, kPage, {.timeout = absl::InfiniteDuration()}), "+");
  EXPECT_EQ(Get(store_, {"a", "b"}, kPage, {.timeout = absl::InfiniteDuration()}), "-+");
}

TEST_P(EveryStore, ACallCutShortLeavesTheCallersPagesAlone) {
  constexpr int64_t kBytes = 256 * kKiB;
  const Keys keys = MakeKeys(40);
  const std::string zeros(kBytes, 0);
  Pages pages(keys.size(), kBytes);
  const auto clear = [&] {
    for (size_t i = keys.size(); i-- > 0;) std::memset(pages[i].data(), 0, kBytes);
  };
  ASSERT_EQ(Put(store_, keys, kBytes), All('+', 40));
  for (const int microseconds : {100, 1000, 4000}) {
    const std::vector<PageStore::Read> reads = pages.Reads(keys);
    const std::string read =
        Letters(store_->Get(reads, absl::Now() + absl::Microseconds(microseconds)));
    clear();
    EXPECT_EQ(read.find_first_not_of("+D"), std::string::npos) << read;
    EXPECT_EQ(Get(store_, keys, kBytes), All('+', 40));
    for (size_t i = 0; i < keys.size(); ++i) ASSERT_TRUE(pages.text(i) == zeros) << i;
  }

  const Keys fresh = MakeKeys(40, "fresh");
  const std::vector<PageStore::Write> writes = pages.Writes(fresh);
  const std::string written = Letters(store_->Put(writes, absl::Now() + absl::Milliseconds(2)));
  clear();
  const std::string found = Get(store_, fresh, kBytes);
  for (size_t i = 0; i < fresh.size(); ++i) {
    EXPECT_TRUE(found[i] == '+' || (found[i] == '-' && written[i] == 'D')) << written << "\n"
                                                                           << found;
  }
}

TEST_P(EveryStore, RandomCallsMatchAMap) {
  std::mt19937 random(7);
  std::map<std::string, std::pair<int64_t, int>> model;  // Size and version.
  for (int step = 0; step < 300; ++step) {
    Keys keys(1 + random() % 4);
    for (std::string& key : keys) key = std::to_string(random() % 12);
    const int64_t bytes = random() % 2 == 0 ? 300 : kPage;
    const int version = random() % 3;
    const int operation = random() % 5;
    if (operation < 2) {
      ASSERT_EQ(Put(store_, keys, bytes, {.version = version}), All('+', keys.size()));
      for (const std::string& key : keys) model[key] = {bytes, version};
    } else if (operation == 2) {
      ASSERT_EQ(Erase(store_, keys), All('+', keys.size()));
      for (const std::string& key : keys) model.erase(key);
    } else {
      for (const std::string& key : keys) {
        const bool present = model.contains(key);
        const auto [size, last] = present ? model[key] : std::pair(bytes, 0);
        ASSERT_EQ(Contains(store_, {key}) + Get(store_, {key}, size, {.version = last}),
                  present ? "++" : "--")
            << "step " << step;
      }
    }
  }
}

TEST_P(EveryStore, ThreadsThatShareKeysOnlyEverSeeWholePages) {
  const Keys keys = MakeKeys(6);
  ASSERT_EQ(Put(store_, keys, kPage), All('+', 6));
  std::vector<std::jthread> threads(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads[thread] = std::jthread([&, thread] {
      Pages pages(keys.size(), kPage);
      for (int round = 0; round < 15; ++round) {
        EXPECT_EQ(Put(store_, keys, kPage, {.version = thread % 2}), All('+', 6));
        EXPECT_EQ(Erase(store_, {keys[0]}), "+");
        const Results results = store_->Get(pages.Reads(keys), Ample());
        EXPECT_EQ(Letters(results).substr(1), All('+', 5));
        for (size_t i = 0; i < keys.size(); ++i) {
          EXPECT_TRUE(!results[i].ok() || pages.text(i) == ContentOf(keys[i], kPage, 0) ||
                      pages.text(i) == ContentOf(keys[i], kPage, 1));
        }
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, EveryStore,
                         ::testing::Values("memory", "disk", "disk_without_io_uring",
                                           "disk_buffered", "memory_on_disk", "valkey", "cluster",
                                           "twemproxy", "disk_on_valkey", "server",
                                           "server_on_disk"),
                         [](const auto& info) { return info.param; });

TEST(AnEnginesStore, AFailedWriteAndOneThatThrowsSpareTheRest) {
  auto store = std::make_shared<MemoryStore>();
  store->before_write = [](std::string_view key) {
    if (key == "key4") throw std::runtime_error("out of order");
    return key == "key2" ? absl::ResourceExhaustedError("disk full") : absl::OkStatus();
  };
  const Keys keys = MakeKeys(20);
  Pages pages(20, 100);
  const Results results = store->Put(pages.Writes(keys), Ample());
  EXPECT_EQ(Letters(results), "++F+?" + All('+', 15));
  EXPECT_TRUE(Fails(results[4], absl::StatusCode::kInternal, {"out of order"}));
  EXPECT_EQ(Get(store, keys, 100), "++-+-" + All('+', 15));
}

TEST(AnEnginesStore, AResultLeftUnsetIsNoHit) {
  class Forgetful : public MemoryStore {
    void DoGet(absl::Span<const Read>, absl::Time, absl::Span<absl::Status>) override {}
  };
  EXPECT_EQ(Get(std::make_shared<Forgetful>(), {"a"}, 100), "?");
}

class Stack : public ::testing::Test {
 protected:
  static absl::Status Down(std::string_view /*key*/) { return absl::UnavailableError("down"); }

  std::shared_ptr<MemoryStore> near_ = std::make_shared<MemoryStore>();
  std::shared_ptr<MemoryStore> far_ = std::make_shared<MemoryStore>();
  Store stack_ = Must(StackStores({near_, far_}));
};

TEST_F(Stack, WritesAndErasesEverywhere) {
  ASSERT_EQ(Put(stack_, {"a", "b"}, 100), "++");
  ASSERT_EQ(Erase(stack_, {"b"}), "+");
  EXPECT_EQ(Get(near_, {"a", "b"}, 100) + Get(far_, {"a", "b"}, 100), "+-+-");
}

TEST_F(Stack, ReadsTheNearestCopyAndBringsFarPagesNear) {
  Put(near_, {"near", "both"}, 100);
  Put(far_, {"both"}, 100, {.version = 1});
  Put(far_, {"far"}, 100);
  const Keys keys = {"far", "none", "near", "both"};
  EXPECT_EQ(Contains(stack_, keys), "+-++");
  EXPECT_EQ(Get(stack_, keys, 100), "+-++");
  EXPECT_EQ(Get(near_, keys, 100), "+-++");
  EXPECT_EQ(Contains(far_, {"near"}), "-");
}

TEST_F(Stack, AWriteNeedsOneWorkingStore) {
  far_->before_write = Down;
  EXPECT_EQ(Put(stack_, {"a"}, 100), "+");
  near_->before_write = Down;
  EXPECT_EQ(Put(stack_, {"b"}, 100), "U");
  far_->before_write = nullptr;
  EXPECT_EQ(Put(stack_, {"a"}, 100, {.version = 1}), "+");
  EXPECT_EQ(Get(stack_, {"a"}, 100, {.version = 1}), "+");
}

TEST_F(Stack, NeedsStores) {
  EXPECT_TRUE(IsInvalid(StackStores({}), {"empty"}));
  EXPECT_TRUE(IsInvalid(StackStores({near_, nullptr}), {"stores[1]"}));
}

}  // namespace
}  // namespace kvtier::test
