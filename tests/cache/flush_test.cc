#include <random>

#include "cache/storage_fixture.h"
#include "kvtier/stores.h"

namespace kvtier::test {
namespace {

using Code = absl::StatusCode;

constexpr BackupPolicy kWriteBack = BackupPolicy::kWriteBack;

class Flushing : public CacheStorage {};
KVTIER_TEST_ON_EACH_DEVICE(Flushing);

TEST_P(Flushing, ARestartedEngineFindsAllThatTheDeviceHadWhateverTheHostsSize) {
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto store = std::make_shared<ScriptedStore>();
    StandIn engine = NewEngine({.device_pages = 48,
                                .host_pages = int64_t{1} << (seed % 8),
                                .backup = static_cast<BackupPolicy>(seed % 3),
                                .storage = {.store = store, .max_queued_pages = seed % 5 * 3}});
    std::vector<Tokens> prompts = {Text(0, 30)};
    for (int topic = 1; topic < 14; ++topic) {
      Tokens start = prompts[random() % prompts.size()];
      start.resize(random() % start.size());
      engine.Serve(prompts.emplace_back(start + Text(topic, 1 + random() % 30)), stream());
    }
    ASSERT_TRUE(engine.ReadsWereRight());
    ASSERT_OK(engine.cache().Flush());

    StandIn restarted = NewEngine({.device_pages = 64, .host_pages = 256, .storage = {store}});
    int64_t on_device = 0;
    for (const Tokens& prompt : prompts) {
      const int64_t tokens = Must(engine.cache().Lookup(prompt)).device_tokens;
      const Hit hit = FetchAndRun(restarted, prompt);
      EXPECT_GE(hit.device_tokens + hit.host_tokens + hit.storage_tokens, tokens);
      on_device += tokens;
      EmptyMemory(restarted.cache());
    }
    EXPECT_GT(on_device, 100);
    EXPECT_TRUE(AllPagesComeBack(engine.cache()));
  }
}

TEST_P(Flushing, TakesThePagesOfRunningRequestsAndStoresNoneTwice) {
  StandIn engine = NewEngine({.device_pages = 16, .host_pages = 4, .backup = kWriteBack});
  const Request running = engine.Start(Text(1, 42), stream());
  ASSERT_OK(engine.cache().Drain());
  ASSERT_EQ(store_->size(), 0);
  ASSERT_OK(engine.cache().Flush());
  ASSERT_OK(engine.cache().Flush());
  EXPECT_EQ(store_->size(), 10);
  EXPECT_EQ(engine.cache().stats().storage.stored_pages, 10);
}

TEST_P(Flushing, MakesDoWithTheHostPagesThatNobodyHolds) {
  StandIn engine = NewEngine({.device_pages = 32, .host_pages = 16, .backup = kWriteBack});
  const Request suspended = engine.Start(Text(1, 56), stream());
  ASSERT_OK(suspended.sequence.Suspend());
  ASSERT_OK(engine.cache().Clear(Tier::kDevice));
  engine.Serve(Text(2, 100), stream());
  ASSERT_OK(engine.cache().Flush());
  EXPECT_EQ(store_->size(), 14 + 25);
}

TEST_P(Flushing, SavesThePagesOfTheCurrentWeightsAndNoOthers) {
  StandIn engine = NewEngine({.device_pages = 16, .host_pages = 64, .backup = kWriteBack});
  engine.Serve(Text(1, 16), stream());
  const Request running = engine.Start(Text(2, 16), stream());
  const Prefix pinned = Must(engine.cache().Pin(Text(1, 8)));
  ASSERT_OK(engine.cache().SetWeightsVersion("other"));
  ASSERT_OK(engine.cache().Flush());
  EXPECT_EQ(store_->size(), 0);
  ASSERT_OK(engine.cache().SetWeightsVersion(""));
  ASSERT_EQ(Must(engine.cache().Match(Text(1, 17))).cached_tokens(), 8);
  ASSERT_OK(engine.cache().Flush());
  EXPECT_EQ(store_->size(), 2);
}

TEST_P(Flushing, AStalledStoreKeepsNothingFromTheRestOfItsStack) {
  const auto healthy = std::make_shared<ScriptedStore>();
  store_->before_put = std::ref(turnstile_);
  StandIn engine = NewEngine({.device_pages = 32,
                              .host_pages = 16,
                              .backup = kWriteBack,
                              .storage = {Must(StackStores({store_, healthy}))}});
  engine.Serve(Text(1, 128), stream());
  ASSERT_OK(device().Synchronize());
  EXPECT_TRUE(Fails(engine.cache().Flush(absl::Seconds(2)), Code::kDeadlineExceeded, {"store 0"}));
  EXPECT_EQ(healthy->size(), 32);
  turnstile_.Open();
}

TEST_P(Flushing, OffersAgainTheHostsPagesThatAStoreRefused) {
  StandIn engine = NewEngine({.device_pages = 8, .host_pages = 64});
  store_->before_put = [](std::string_view) { return absl::UnavailableError("down"); };
  for (int topic = 0; topic < 6; ++topic) engine.Serve(Text(topic, 32), stream());
  ASSERT_OK(engine.cache().Drain());
  EXPECT_TRUE(Fails(engine.cache().Flush(), Code::kUnavailable, {"lacks 48 pages: down"}));
  store_->before_put = nullptr;
  ASSERT_OK(engine.cache().Flush());
  EXPECT_EQ(store_->size(), 48);
}

TEST_P(Flushing, WithoutAStoreFillsTheHostOrSaysWhatDoesNotFit) {
  StandIn engine(MakeCache(device(), {.device_pages = 16, .host_pages = 12, .backup = kWriteBack}));
  const Tokens branch = Text(1, 16) + Text(2, 17);
  engine.Serve(Text(1, 33), stream());
  engine.Serve(branch, stream());
  ASSERT_OK(engine.cache().Flush());
  ASSERT_OK(engine.cache().Clear(Tier::kDevice));
  EXPECT_EQ(engine.Serve(branch, stream()), (Hit{0, 32, 0}));
  EXPECT_EQ(engine.Serve(Text(1, 33), stream()), (Hit{16, 16, 0}));
  EXPECT_TRUE(engine.ReadsWereRight());

  engine.Serve(Text(3, 12), stream());
  EXPECT_TRUE(Fails(engine.cache().Flush(), Code::kResourceExhausted, {"no room for 3"}));
  EXPECT_TRUE(AllPagesComeBack(engine.cache()));
}

TEST_P(Flushing, NamesAStoreThatRefusesOrIsLateAndCanBeRepeated) {
  StandIn engine = NewEngine({.device_pages = 16, .host_pages = 64, .backup = kWriteBack});
  engine.Serve(Text(1, 32), stream());
  ASSERT_OK(device().Synchronize());
  store_->before_put = [](std::string_view) { return absl::ResourceExhaustedError("disk full"); };
  EXPECT_TRUE(Fails(engine.cache().Flush(), Code::kUnavailable, {"8 pages", "disk full"}));
  store_->before_put = std::ref(turnstile_);
  EXPECT_TRUE(Fails(engine.cache().Flush(absl::Milliseconds(25)), Code::kDeadlineExceeded));
  turnstile_.Open();
  ASSERT_OK(engine.cache().Flush());
  EXPECT_EQ(store_->size(), 8);
}

}  // namespace
}  // namespace kvtier::test
