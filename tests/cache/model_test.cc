#include <algorithm>
#include <atomic>
#include <random>
#include <shared_mutex>
#include <thread>

#include "absl/strings/str_join.h"
#include "cache/cache_state.h"
#include "cache/scripted_store.h"
#include "cache/stand_in.h"
#include "kvtier/log.h"
#include "support/faulty_device.h"
#include "support/hold.h"

namespace kvtier::test {
namespace {

constexpr BackupPolicy kBackupPolicies[] = {BackupPolicy::kWriteThrough, BackupPolicy::kWriteBack,
                                            BackupPolicy::kSelective};

// While this is set, one in a few of this thread's device calls fails.
thread_local std::mt19937* fault_dice = nullptr;

absl::Status SometimesFail(const CallInfo& /*call*/) {
  return fault_dice != nullptr && (*fault_dice)() % 40 == 0 ? InjectedError() : absl::OkStatus();
}

// Fails one in a few reads and writes.
std::shared_ptr<PageStore> FlakyStore(int seed) {
  const auto store = std::make_shared<ScriptedStore>();
  const auto calls = std::make_shared<std::atomic<int>>(seed);
  store->before_get = store->before_put = [calls](std::string_view /*key*/) {
    return ++*calls % 11 == 0 ? absl::UnavailableError("flaky") : absl::OkStatus();
  };
  return store;
}

// What the users of one cache share.
struct World {
  explicit World(KvCache shared_cache) : cache(std::move(shared_cache)) {}

  const KvCache cache;
  std::shared_mutex weights_mutex;
  int weights = 0;
  std::atomic<int> injected_failures = 0;
};

// Calls every operation at random, on two streams, with texts that overlap.
class User {
 public:
  User(World& world, uint64_t seed)
      : world_(world), engine_(world.cache), random_(seed), dice_(seed), requests_(4) {
    for (OwnedStream& stream : streams_) {
      stream = Must(world.cache.device_pool().device().CreateStream());
    }
  }

  Stream stream(int i) const { return streams_[i]; }
  StandIn& engine() { return engine_; }
  // Every answer so far.
  const std::vector<std::string>& log() const { return log_; }

  void Act() {
    Request& request = requests_[Below(requests_.size())];
    const int choice = Below(100);
    if (request.tokens.empty()) {
      Begin(request);
    } else if (choice < 50) {
      RunBatch();
    } else if (choice < 62) {
      Faulty([&] { request = {}; });
    } else if (choice < 72) {
      request.Truncate(1 + Below(request.tokens.size()));
    } else if (choice < 82) {
      Faulty([&] { Accept(request.sequence.Suspend()); });
    } else if (choice < 92) {
      Fork(request);
    } else if (choice < 96) {
      pin_ = Below(2) == 0 ? Prefix() : Must(world_.cache.Pin(RandomText(6)));
    } else if (choice < 99) {
      Must(world_.cache.Clear(Below(3) == 0 ? Tier::kHost : Tier::kDevice));
    } else {
      const std::unique_lock lock(world_.weights_mutex);
      world_.weights ^= 1;
      Must(world_.cache.SetWeightsVersion(world_.weights == 0 ? "" : "other"));
    }
    const CacheStats stats = world_.cache.stats();
    log_.push_back(absl::StrCat(world_.cache.available_pages(), " ",
                                Must(world_.cache.Lookup(RandomText(16))).tokens(), " ",
                                stats.host.cached_pages, " ", stats.dropped_backups, " ",
                                world_.cache.TakeEvents().events.size(), " ",
                                absl::StrJoin(request.sequence.pages(), ",")));
  }

 private:
  int Below(int64_t bound) { return random_() % bound; }

  Tokens RandomText(int size) {
    Tokens tokens(size);
    for (Token& token : tokens) token = Below(12) == 0 ? 1 : 0;
    return tokens;
  }

  template <typename Work>
  void Faulty(Work work) {
    fault_dice = &dice_;
    work();
    fault_dice = nullptr;
  }

  // False for the errors that a correct caller can get.
  bool Accept(const absl::Status& status) {
    log_.push_back(status.ToString());
    if (status.code() == InjectedError().code()) {
      ++world_.injected_failures;
    } else if (!absl::IsResourceExhausted(status)) {
      Must(status);
    }
    return status.ok();
  }

  void Begin(Request& request) {
    const Tokens tokens = RandomText(1 + Below(14));
    const std::string salt = Below(4) == 0 ? "b" : "a";
    const std::shared_lock lock(world_.weights_mutex);
    engine_.set_weights(world_.weights);
    Prefix prefix;
    if (Below(3) == 0) {
      prefix = Must(world_.cache.Match(tokens, {.salt = salt}));
    } else {
      const Prefetch prefetch = Must(world_.cache.StartPrefetch(tokens, {.salt = salt}));
      // Never taken: it is dropped at any stage.
      aborted_ = Must(world_.cache.StartPrefetch(RandomText(12), {.salt = salt}));
      const absl::Duration waits[] = {absl::ZeroDuration(), absl::Microseconds(100),
                                      absl::InfiniteDuration()};
      prefix = Must(prefetch.Take(waits[Below(3)]));
    }
    if (Below(4) == 0) Must(prefix.Truncate(Below(14)));
    request = engine_.Begin(std::move(prefix), tokens, salt);
  }

  static void TellIds(const Request& request) {
    Must(request.sequence.Append(
        absl::MakeSpan(request.tokens).subspan(request.sequence.known_tokens())));
  }

  void Fork(Request& request) {
    TellIds(request);
    Faulty([&] {
      absl::StatusOr<Sequence> child = request.sequence.Fork();
      if (absl::IsFailedPrecondition(child.status())) return;  // suspended
      Request fork = {Must(std::move(child)), request.tokens, request.salt, request.kv};
      // Often one is preempted, and the other writes to what they shared.
      if (Below(3) == 0 && Accept(fork.sequence.Suspend())) {
        request.Truncate(std::max<int64_t>(1, request.sequence.computed_tokens() - 1));
        request.Append({2});
      }
      requests_[Below(requests_.size())] = std::move(fork);
    });
  }

  void RunBatch() {
    std::vector<Row> batch;
    for (Request& request : requests_) {
      if (request.tokens.empty() || Below(2) == 0) continue;
      const int64_t computed = request.sequence.computed_tokens();
      if (std::ssize(request.tokens) == computed) request.tokens = request.tokens + RandomText(3);
      if (Below(4) != 0) TellIds(request);
      const int64_t left = std::ssize(request.tokens) - computed;
      batch.push_back({&request, Below(2) == 0 ? left : Below(left + 1)});
    }
    const Stream on = streams_[Below(2)];
    absl::StatusOr<Step> step;
    Faulty([&] { step = engine_.Prepare(batch, on); });
    if (!Accept(step.status())) return;
    {
      const std::shared_lock lock(world_.weights_mutex);
      engine_.set_weights(world_.weights);
    }
    const bool abandon = Below(10) == 0;
    if (!abandon || Below(2) == 0) engine_.Forward(*step, batch, on);
    if (!batch.empty() && Below(10) == 0) *batch.front().request = {};
    Faulty([&] {
      if (!abandon && !Accept(step->Commit(on))) Accept(step->Commit(on));
      *step = {};
    });
  }

  World& world_;
  StandIn engine_;
  std::mt19937 random_;
  std::mt19937 dice_;
  std::array<OwnedStream, 2> streams_;
  std::vector<Request> requests_;
  Prefix pin_;
  Prefetch aborted_;
  std::vector<std::string> log_;
};

class CacheModel : public OnEachDevice {
 protected:
  // Dropped backups are logged, and these tests drop many.
  CacheModel() {
    SetLogSink([](LogLevel, std::string_view) {});
  }
  ~CacheModel() override { SetLogSink(nullptr); }

  Device DeviceFor(uint64_t seed) const { return is_seeded() ? SeededDevice(seed) : device(); }

  static CacheSpec SpecFor(int seed, int users) {
    return {.device_pages = 10 * users,
            .host_pages = (seed % 2 == 0 ? 6 : 24) * users,
            .page_size = seed % 5 == 4 ? 1 : 3,
            .backup = kBackupPolicies[seed % 3],
            .eviction = seed % 4 < 2 ? EvictionPolicy::kLearned : EvictionPolicy::kLru,
            .max_events = 16};
  }
};
KVTIER_TEST_ON_EACH_DEVICE(CacheModel);

TEST_P(CacheModel, EveryHitIsRightAndAllPagesComeBackWithThreadsAndFailures) {
  int failures = 0;
  int64_t host_hits = 0;
  int64_t storage_hits = 0;
  for (int seed = 0; seed < (is_seeded() ? 15 : 6) && !HasFailure(); ++seed) {
    const int users = seed % 7 == 0 ? 1 : 3;
    const FaultyDevice faulty(DeviceFor(seed));
    CacheSpec spec = SpecFor(seed, users);
    if (seed % 5 < 3) spec.storage.store = FlakyStore(seed);
    World world(MakeCache(faulty.device(), spec));
    faulty.SetHook(SometimesFail);
    const auto play = [&](int index) {
      User user(world, seed * 10 + index);
      for (int turn = 1; turn <= 400; ++turn) {
        user.Act();
        if (turn % 100 != 0) continue;
        ASSERT_TRUE(user.engine().ReadsWereRight()) << "seed " << seed << ", turn " << turn;
      }
    };
    {
      std::vector<std::jthread> threads;
      threads.reserve(users);
      for (int i = 0; i < users; ++i) threads.emplace_back([&, i] { EXPECT_NO_THROW(play(i)); });
    }
    ASSERT_OK(world.cache.Drain(absl::Seconds(60)));
    EXPECT_TRUE(AllPagesComeBack(world.cache)) << "seed " << seed;
    EXPECT_EQ(world.cache.stats().storage.prefetch_pages, 0);
    storage_hits += world.cache.stats().storage.hit_tokens;
    failures += world.injected_failures;
    host_hits += world.cache.stats().host.hit_tokens;
  }
  EXPECT_GT(failures, 20);
  EXPECT_GT(host_hits, 20);
  EXPECT_GT(storage_hits, 20);
}

TEST_P(CacheModel, TheSameCallsGetTheSameAnswersWhateverTheTiming) {
  for (int seed = 0; seed < 6; ++seed) {
    const auto play = [&](bool finish_each_call) {
      World world(MakeCache(DeviceFor(seed), SpecFor(seed, 1)));
      const Device& on = world.cache.device_pool().device();
      User user(world, seed);
      const internal::CacheState& state = *internal::Access::Impl(world.cache);
      const Stream held[] = {user.stream(0), state.backup_gate, user.stream(1), state.load_gate};
      // A GPU's queues are short, so there each hold covers only a few calls.
      const int turns = on.is_cuda() ? 2 : 30;
      for (int round = 0; round < (on.is_cuda() ? 180 : 720) / turns; ++round) {
        std::optional<Hold> hold;
        if (!finish_each_call) hold.emplace(on, held[round % 4]);
        for (int turn = 0; turn < turns; ++turn) {
          user.Act();
          if (finish_each_call) Must(on.Synchronize());
        }
        // Lets all that is not held up overtake what is.
        for (const Stream other : held)
          Must(on.Record(other)).Await(absl::Microseconds(300)).IgnoreError();
        hold.reset();
        EXPECT_TRUE(user.engine().ReadsWereRight());
      }
      return user.log();
    };
    ASSERT_EQ(play(true), play(false)) << "seed " << seed;
  }
}

TEST(CacheFailure, AfterADeviceErrorEveryOperationEndsWithItAndShutdownDoesNotHang) {
  SetLogSink([](LogLevel, std::string_view) {});
  for (const Device& device : {FreshCpuDevice(), SeededDevice(1)}) {
    const OwnedStream stream = Must(device.CreateStream());
    StandIn engine(MakeCache(device, {.device_pages = 4}));
    const KvCache& cache = engine.cache();
    engine.Serve(Text(1, 8), stream);
    {
      const Hold hold(device, stream);
      engine.Serve(Text(2, 16), stream);
      Request loading = engine.Begin(Text(1, 12));
      Request sharing = engine.Begin(Text(1, 9));
      const Step step = Must(engine.Prepare({{&loading, 4}}, stream));
      const absl::StatusCode code = InjectedError().code();
      BreakDevice(device);

      EXPECT_TRUE(Fails(cache.Drain(absl::Seconds(5)), code, {"device has failed"}));
      EXPECT_TRUE(Fails(loading.sequence.status(), code));
      EXPECT_TRUE(Fails(sharing.sequence.status(), code));
      EXPECT_TRUE(Fails(step.Commit(stream), code));
      EXPECT_TRUE(Fails(engine.Prepare({{&sharing, 1}}, stream), code));
      EXPECT_TRUE(Fails(sharing.sequence.Suspend(), code));
      EXPECT_TRUE(Fails(cache.Match(Text(2, 17)), code));
      EXPECT_TRUE(Fails(cache.Lookup(Text(2, 17)), code));
      EXPECT_EQ(cache.stats().device.cached_pages, 3);
    }
    EXPECT_TRUE(AllPagesComeBack(cache));
  }
  SetLogSink(nullptr);
}

}  // namespace
}  // namespace kvtier::test
