// What each store of a stack is given, and in what order it keeps a prefix.

#include <atomic>
#include <set>

#include "absl/strings/escaping.h"
#include "cache/storage_fixture.h"
#include "kvtier/stores.h"
#include "storage/redis_server.h"

namespace kvtier::test {
namespace {

class StoreLevels : public CacheStorage {};
KVTIER_TEST_ON_EACH_DEVICE(StoreLevels);

class UnreachableStore final : public PageStore {
  static void Refuse(absl::Span<absl::Status> results) {
    for (absl::Status& result : results) result = absl::UnavailableError("down");
  }
  void DoContains(absl::Span<const std::string_view>, absl::Time,
                  absl::Span<absl::Status> results) override {
    Refuse(results);
  }
  void DoGet(absl::Span<const Read>, absl::Time, absl::Span<absl::Status> results) override {
    Refuse(results);
  }
  void DoPut(absl::Span<const Write>, absl::Time, absl::Span<absl::Status> results) override {
    Refuse(results);
  }
  void DoErase(absl::Span<const std::string_view>, absl::Time,
               absl::Span<absl::Status> results) override {
    Refuse(results);
  }
};

TEST_P(StoreLevels, AStoreThatIsDownKeepsNoPageFromTheRestOfItsStack) {
  const auto down = std::make_shared<UnreachableStore>();
  int text = 0;
  for (const auto& stack : {Must(StackStores({store_, down})), Must(StackStores({down, store_}))}) {
    CacheSpec spec{.device_pages = 16, .host_pages = 64};
    spec.storage.store = stack;
    StandIn engine = NewEngine(spec);
    engine.Serve(Text(++text, 8), stream());
    EmptyMemory(engine.cache());
    EXPECT_EQ(FetchAndRun(engine, Text(text, 9)), (Hit{0, 0, 8}));
  }
}

TEST_P(StoreLevels, EachStoreOfAStackGetsOnlyWhatItLacksAndItsRefusalsAreCounted) {
  Seed(Text(1, 8));
  const auto empty = std::make_shared<ScriptedStore>();
  const auto full = std::make_shared<ScriptedStore>();
  std::atomic<int> rewritten = 0;
  store_->before_put = [&](std::string_view /*key*/) { return ++rewritten, absl::OkStatus(); };
  full->before_put = [](std::string_view /*key*/) { return absl::ResourceExhaustedError("full"); };
  StandIn engine =
      NewEngine({.storage = {Must(StackStores({Must(StackStores({store_, empty})), full}))}});
  const Request running = engine.Start(Text(1, 12), stream());
  ASSERT_OK(engine.cache().Drain());
  EXPECT_EQ(rewritten, 1);
  EXPECT_EQ(empty->size(), 3);
  EXPECT_EQ(engine.cache().stats().storage.stored_pages, 3);
  EXPECT_EQ(engine.cache().stats().storage.failed_stores, 3);
}

TEST_P(StoreLevels, ValkeyBehindADiskIsFilledAgainAfterAnOutageARestartAndAnExpiry) {
  if (const std::string why = WhyNoValkey(); !why.empty()) GTEST_SKIP() << why;
  RedisServer server;
  const TempDirectory directory;
  const auto valkey = [&] { return Must(OpenStore(server.url() + "?timeout=60s")); };
  const auto shared = valkey();
  StandIn engine = NewEngine(
      {.storage = {Must(StackStores({Must(OpenDiskStore({directory.path(), kMiB})), shared}))}});
  const auto serve = [&] {
    const Hit hit = FetchAndRun(engine, Text(1, 17));
    EXPECT_OK(engine.cache().Drain());
    return hit;
  };
  const auto found_elsewhere = [&] {
    StandIn other = NewEngine({.storage = {valkey()}});
    return FetchAndRun(other, Text(1, 17)).storage_tokens;
  };

  server.Kill();
  serve();
  server.Restart();
  WaitUntil("the back-off has passed",
            [&] { return absl::IsNotFound(shared->Contains({"a"}, absl::InfiniteFuture())[0]); });
  EXPECT_EQ(serve(), (Hit{16, 0, 0}));
  EXPECT_EQ(found_elsewhere(), 16);

  server.Restart();
  EmptyMemory(engine.cache());
  EXPECT_EQ(serve(), (Hit{0, 0, 16}));
  EXPECT_EQ(found_elsewhere(), 16);

  const std::string second = absl::BytesToHexString(StoreKey(engine.cache(), Text(1, 17), 1));
  ASSERT_EQ(server.Cli({"PEXPIREAT", "kvtier:" + second, "1"}), "1");
  server.Cli({"CONFIG", "RESETSTAT"});
  serve();
  // Each page is looked up before the write, and again after it.
  EXPECT_EQ(server.Info("cmdstat_touch:calls="), 2 * 4);
  EXPECT_EQ(server.Info("cmdstat_set:calls="), 1);
  EXPECT_EQ(found_elsewhere(), 16);
}

TEST_P(StoreLevels, AFullValkeyIsSentOnePageForEachRequestUntilItHasRoom) {
  if (const std::string why = WhyNoValkey(); !why.empty()) GTEST_SKIP() << why;
  const RedisServer server({"--maxmemory", "1"});
  const auto valkey = Must(OpenStore(server.url() + "?timeout=60s"));
  // The request's 12 pages go in three batches.
  StandIn engine =
      NewEngine({.device_pages = 16, .storage = {Must(StackStores({store_, valkey}))}});
  for (int request = 1; request <= 3; ++request) {
    engine.Serve(Text(1, 49), stream());
    ASSERT_OK(engine.cache().Drain());
    EXPECT_EQ(server.Info("errorstat_OOM:count="), 12 + request);
  }
  EXPECT_EQ(store_->size(), 12);
  server.Cli({"CONFIG", "SET", "maxmemory", "0"});
  engine.Serve(Text(1, 49), stream());
  ASSERT_OK(engine.cache().Drain());
  EXPECT_EQ(server.Cli({"DBSIZE"}), "12");
}

TEST_P(StoreLevels, AStoreThatRefusesTheEndOfAPrefixStillGetsItsBeginningBack) {
  StandIn engine = NewEngine({.device_pages = 16, .host_pages = 32});
  const auto key = [&](int page) { return StoreKey(engine.cache(), Text(1, 48), page); };
  store_->before_put = [](std::string_view /*key*/) { return absl::UnavailableError("down"); };
  Request request = engine.Start(Text(1, 49), stream());
  ASSERT_OK(engine.cache().Drain());
  // As in a cluster with one full node.
  const std::set<std::string, std::less<>> refused = {key(8), key(9), key(10), key(11)};
  store_->before_put = [&](std::string_view name) {
    return refused.contains(name) ? absl::ResourceExhaustedError("full") : absl::OkStatus();
  };
  request = {};
  EmptyMemory(engine.cache());
  EXPECT_EQ(engine.Fetch(Text(1, 49)).sequence.hit(), (Hit{0, 0, 32}));
  ASSERT_OK(engine.cache().Drain());
  store_->before_put = nullptr;
}

TEST_P(StoreLevels, AStoreKeepsTheBeginningOfAPrefixThatIsLongerThanItself) {
  store_->capacity = 6;
  StandIn engine = NewEngine({.device_pages = 16, .host_pages = 16});
  for (int request = 0; request < 3; ++request) {
    engine.Serve(Text(1, 57), stream());
    ASSERT_OK(engine.cache().Drain());
    EXPECT_EQ(NewEngine().Fetch(Text(1, 57)).sequence.hit(), (Hit{0, 0, 24})) << request;
  }
}

TEST_P(StoreLevels, APrefixThatIsStoredAgainInPartIsStillEvictedFromItsEnd) {
  const auto full = std::make_shared<ScriptedStore>();
  full->before_put = [](std::string_view /*key*/) { return absl::ResourceExhaustedError("full"); };
  for (const std::vector<int>& lost :
       {std::vector{4, 5, 6, 7}, {0, 6, 7}, {0, 1, 2, 3, 4, 5, 6, 7}}) {
    for (const bool stacked : {false, true}) {
      const auto store = std::make_shared<ScriptedStore>();
      store->capacity = 8;
      StandIn engine = NewEngine({.device_pages = 16,
                                  .host_pages = 64,
                                  .storage = {stacked ? Must(StackStores({store, full})) : store}});
      engine.Serve(Text(1, 33), stream());
      ASSERT_OK(engine.cache().Drain());
      for (const int page : lost) {
        const std::string key = StoreKey(engine.cache(), Text(1, 32), page);
        ASSERT_OK(store->Erase({key}, absl::InfiniteFuture())[0]);
      }
      engine.Serve(Text(1, 33), stream());
      engine.Serve(Text(2, 9), stream());
      EmptyMemory(engine.cache());
      EXPECT_EQ(engine.Fetch(Text(1, 33)).sequence.hit(), (Hit{0, 0, 24}))
          << ::testing::PrintToString(lost) << (stacked ? " stacked" : "");
    }
  }
}

TEST_P(StoreLevels, EachFailingStoreOfAStackIsOfferedOnePageWhenARequestEnds) {
  const auto other = std::make_shared<ScriptedStore>();
  std::atomic<int> offered = 0;
  store_->before_put = other->before_put = [&](std::string_view /*key*/) {
    return ++offered, absl::ResourceExhaustedError("full");
  };
  StandIn engine = NewEngine({.storage = {Must(StackStores({store_, other}))}});
  engine.Serve(Text(1, 17), stream());
  ASSERT_OK(engine.cache().Drain());
  EXPECT_EQ(offered, 2 * (4 + 1));
}

}  // namespace
}  // namespace kvtier::test
