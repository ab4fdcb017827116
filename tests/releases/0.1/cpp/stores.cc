// The built-in stores, an engine's own, and the log.

#include "kvtier/stores.h"

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/clock.h"
#include "kvtier/log.h"
#include "kvtier/page_store.h"
#include "program.h"

namespace release {
namespace {

using Store = std::shared_ptr<PageStore>;
using Bytes = std::vector<std::byte>;

class MapStore final : public PageStore {
 private:
  void DoContains(absl::Span<const std::string_view> keys, absl::Time /*deadline*/,
                  absl::Span<absl::Status> results) override {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < keys.size(); ++i) {
      const bool found = pages_.contains(std::string(keys[i]));
      results[i] = found ? absl::OkStatus() : absl::NotFoundError("absent");
    }
  }

  void DoGet(absl::Span<const Read> reads, absl::Time /*deadline*/,
             absl::Span<absl::Status> results) override {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < reads.size(); ++i) {
      const auto entry = pages_.find(std::string(reads[i].key));
      const bool found = entry != pages_.end() && entry->second.size() == reads[i].page.size();
      if (found) std::copy(entry->second.begin(), entry->second.end(), reads[i].page.begin());
      results[i] = found ? absl::OkStatus() : absl::NotFoundError("absent");
    }
  }

  void DoPut(absl::Span<const Write> writes, absl::Time /*deadline*/,
             absl::Span<absl::Status> results) override {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < writes.size(); ++i) {
      pages_[std::string(writes[i].key)].assign(writes[i].page.begin(), writes[i].page.end());
      results[i] = absl::OkStatus();
    }
  }

  void DoErase(absl::Span<const std::string_view> keys, absl::Time /*deadline*/,
               absl::Span<absl::Status> results) override {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < keys.size(); ++i) {
      pages_.erase(std::string(keys[i]));
      results[i] = absl::OkStatus();
    }
  }

  std::mutex mutex_;
  std::map<std::string, Bytes> pages_;
};

// Passes every call on, as a wrapper for metrics or encryption would.
class WrappedStore final : public PageStore {
 public:
  explicit WrappedStore(Store inner) : inner_(std::move(inner)) {}

 private:
  void DoContains(absl::Span<const std::string_view> keys, absl::Time deadline,
                  absl::Span<absl::Status> results) override {
    std::ranges::copy(inner_->Contains(keys, deadline), results.begin());
  }
  void DoGet(absl::Span<const Read> reads, absl::Time deadline,
             absl::Span<absl::Status> results) override {
    std::ranges::copy(inner_->Get(reads, deadline), results.begin());
  }
  void DoPut(absl::Span<const Write> writes, absl::Time deadline,
             absl::Span<absl::Status> results) override {
    std::ranges::copy(inner_->Put(writes, deadline), results.begin());
  }
  void DoErase(absl::Span<const std::string_view> keys, absl::Time deadline,
               absl::Span<absl::Status> results) override {
    std::ranges::copy(inner_->Erase(keys, deadline), results.begin());
  }

  Store inner_;
};

absl::Time Soon() { return absl::Now() + absl::Minutes(1); }

// Puts through one store, and finds through another that stands for the same place.
void PutAndGet(const Store& writer, const Store& reader) {
  static_assert(PageStore::kMaxKeyBytes >= 64 && PageStore::kMaxPageBytes >= kGiB);
  const Bytes one(100, std::byte{1}), two(100, std::byte{2});
  const std::vector<absl::Status> all_ok(2);
  CHECK(writer->Put({{"one", one}, PageStore::Write{.key = "two", .page = two}}, Soon()) == all_ok);
  const std::vector<absl::Status> listed = reader->Contains({"one", "three"}, Soon());
  CHECK(listed.at(0).ok() && absl::IsNotFound(listed.at(1)));
  Bytes a(100), b(100);
  CHECK(reader->Get(
            {{"one", absl::MakeSpan(a)}, PageStore::Read{.key = "two", .page = absl::MakeSpan(b)}},
            Soon()) == all_ok);
  CHECK(a == one && b == two);
  CHECK(reader->Erase({"one", "two"}, Soon()) == all_ok);
  CHECK(absl::IsNotFound(writer->Get({{"one", absl::MakeSpan(a)}}, Soon()).at(0)));
  CHECK(absl::IsInvalidArgument(writer->Contains({""}, Soon()).at(0)));
}

KvCache CacheOn(const StorageOptions& storage) {
  const DevicePool gpu = Must(DevicePool::Create(Must(Device::Open("cpu")),
                                                 Must(KvGeometry::Mha({2, 1, 8})), {.pages = 8}));
  return Must(KvCache::Create(
      gpu, Must(HostPool::Create(gpu, {.pages = 16})),
      {{"model"}, BackupPolicy::kWriteThrough, EvictionPolicy::kLearned, {kMiB}, 0, storage}));
}

// Stores through one cache, and fetches through another.
void UnderACache(const Store& store) {
  const std::vector<Token> prompt = Count(0, 49);
  const KvCache writer = CacheOn({.store = store,
                                  .max_queued_pages = 64,
                                  .max_prefetch_pages = 8,
                                  .timeout = absl::Minutes(1),
                                  .fetch_threads = 1});
  Serve(writer, Must(writer.Match(prompt)), prompt);
  Must(writer.Drain());
  const StorageStats wrote = writer.stats().storage;
  CHECK(wrote.stored_pages == 3 && wrote.queued_pages == 0 && wrote.store_latency.count() > 0);
  CHECK(wrote.dropped_stores == 0 && wrote.failed_stores == 0);

  const KvCache reader = CacheOn({store, 64, 8, absl::Minutes(1), 2});
  const Prefetch prefetch = Must(reader.StartPrefetch(prompt));
  CHECK(Serve(reader, Must(prefetch.Take(absl::InfiniteDuration())), prompt).hit() ==
        Hit{0, 0, 48});
  Must(reader.Drain());
  const StorageStats read = reader.stats().storage;
  CHECK(read.hit_tokens == 48 && read.fetched_pages == 3 && read.fetch_latency.count() > 0);
  CHECK(read.failed_fetches == 0 && read.prefetch_pages == 0 && read.stored_pages == 0);
}

void Exercise(const Store& store) {
  PutAndGet(store, store);
  UnderACache(store);
}

void OwnAndDiskStores() {
  Exercise(std::make_shared<MapStore>());
  Exercise(std::make_shared<WrappedStore>(Must(OpenDiskStore({Scratch("a"), kMiB, true, true}))));
  Exercise(Must(OpenDiskStore(
      {.directory = Scratch("b"), .bytes = kMiB, .direct_io = false, .io_uring = false})));
  Exercise(Must(OpenStore("file://" + Scratch("c%20d?size=2MiB&direct_io=true&io_uring=false"))));
  CHECK(std::filesystem::is_directory(Scratch("c d")));

  const Store near = std::make_shared<MapStore>();
  const Store far = Must(OpenStore("file://" + Scratch("e?size=1.5MB")));
  const Store stack = Must(StackStores({near, far}));
  PutAndGet(far, stack);
  Exercise(stack);
  CHECK(absl::IsFailedPrecondition(OpenDiskStore(DiskStoreOptions{Scratch("e"), kMiB}).status()));
}

void ValkeyStores(const std::string& open, const std::string& locked) {
  const Store plain = Must(OpenValkeyStore({.servers = {open}, .database = 1}));
  PutAndGet(plain, Must(OpenStore("valkey://" + open + "/1?prefix=kvtier:")));
  UnderACache(plain);

  const Store named = Must(OpenValkeyStore({.servers = {locked},
                                            .user = "engine",
                                            .password = "p@ss/word",
                                            .database = 2,
                                            .prefix = "a b:",
                                            .expiry = absl::Hours(1),
                                            .connections = 2,
                                            .timeout = absl::Seconds(30)}));
  PutAndGet(named, Must(OpenValkeyStore(ValkeyStoreOptions{
                       {locked}, "", "secret", 2, "a b:", absl::Hours(1), 1, absl::Seconds(30)})));
  PutAndGet(named, Must(OpenStore("redis://engine:p%40ss%2Fword@" + locked +
                                  "/2?prefix=a%20b:&expiry=12h&connections=3&timeout=30s")));
  PutAndGet(named, Must(OpenStore("redis://:secret@" + locked + "/2?prefix=a%20b%3A")));
  CHECK(!OpenStore("redis://:wrong@" + locked).ok());
}

// A store says so when it reads a damaged page.
void Logging() {
  const Store store = Must(OpenDiskStore({Scratch("damaged"), kMiB}));
  Bytes page(100, std::byte{'x'});
  Must(store->Put({{"key", page}}, Soon()).at(0));
  for (const auto& entry : std::filesystem::directory_iterator(Scratch("damaged"))) {
    std::fstream file(entry.path());
    const size_t at = std::string(std::istreambuf_iterator(file), {}).find(std::string(100, 'x'));
    if (at != std::string::npos) file.seekp(at).put('y');
  }
  static_assert(LogLevel::kDebug < LogLevel::kInfo && LogLevel::kInfo < LogLevel::kWarning &&
                LogLevel::kWarning < LogLevel::kError);
  std::atomic<int> messages = 0;
  const LogSink sink = [&](LogLevel level, std::string_view message) {
    messages += level >= LogLevel::kDebug && !message.empty();
  };
  SetLogSink(sink, LogLevel::kDebug);
  CHECK(absl::IsNotFound(store->Get({{"key", absl::MakeSpan(page)}}, Soon()).at(0)));
  SetLogSink(nullptr);
  CHECK(messages > 0);
}

}  // namespace

void UseStores() {
  OwnAndDiskStores();
  if (const std::string open = Server("OPEN_SERVER"); !open.empty()) {
    ValkeyStores(open, Server("LOCKED_SERVER"));
  }
  Logging();
}

}  // namespace release
