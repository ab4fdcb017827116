#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>

#include "cache/scripted_store.h"
#include "cache/stand_in.h"
#include "kvtier/log.h"

namespace kvtier::test {

// Lets so many callers pass, and holds up the rest for at most 10 s.
class Turnstile {
 public:
  void Allow(int64_t callers) {
    const std::lock_guard lock(mutex_);
    allowed_ = callers;
    changed_.notify_all();
  }
  void Open() { Allow(INT64_MAX); }

  void AwaitBlockedCaller() {
    std::unique_lock lock(mutex_);
    ASSERT_TRUE(changed_.wait_for(lock, kPatience, [&] { return inside_ > 0 && allowed_ <= 0; }));
  }

  absl::Status operator()(std::string_view /*key*/) {
    std::unique_lock lock(mutex_);
    ++inside_;
    changed_.notify_all();
    changed_.wait_for(lock, kPatience, [&] { return allowed_ > 0; });
    --inside_;
    --allowed_;
    return absl::OkStatus();
  }

 private:
  static constexpr std::chrono::seconds kPatience{10};

  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t allowed_ = 0;
  int inside_ = 0;
};

// Caches on a scripted store. Pages have 4 tokens.
class CacheStorage : public OnEachDevice {
 protected:
  CacheStorage() {
    SetLogSink([](LogLevel, std::string_view) {});
  }
  ~CacheStorage() override { SetLogSink(nullptr); }

  // A cache on `store_` unless `spec` names another store.
  StandIn NewEngine(CacheSpec spec = {.device_pages = 16, .host_pages = 64}) {
    if (!spec.storage.store) spec.storage.store = store_;
    return StandIn(MakeCache(device(), spec));
  }

  // As an earlier process would have.
  void Seed(const Tokens& tokens) { NewEngine().Serve(tokens, stream()); }

  // Fetches and runs a request, and checks its bytes.
  Hit FetchAndRun(StandIn& engine, const Tokens& tokens, const RequestScope& scope = {}) {
    Request request = engine.Fetch(tokens, scope);
    engine.Run(request, stream());
    EXPECT_TRUE(engine.ReadsWereRight());
    return request.sequence.hit();
  }

  static void EmptyMemory(const KvCache& cache) {
    ASSERT_OK(cache.Drain());
    EXPECT_TRUE(AllPagesComeBack(cache));
  }

  static std::string StoreKey(const KvCache& cache, const Tokens& tokens, int page) {
    const PageHasher hasher =
        Must(PageHasher::Create(CacheSpec().identity, cache.device_pool().geometry()));
    const PageKey key = Must(hasher.Keys(tokens)).at(page);
    return {key.bytes.begin(), key.bytes.end()};
  }

  Turnstile turnstile_;
  const std::shared_ptr<ScriptedStore> store_ = std::make_shared<ScriptedStore>();
};

}  // namespace kvtier::test
