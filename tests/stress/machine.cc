#include "stress/machine.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "kvtier/stores.h"

namespace kvtier::test {
namespace {

constexpr int64_t kDiskBytes = 2 * kMiB;
constexpr int kTurnsBetweenChecks = 50;
constexpr absl::Duration kPatience = absl::Minutes(2);

// Counts a real store's hits, and makes it slow, fail and throw now and then.
class UnreliableStore final : public PageStore {
 public:
  UnreliableStore(std::shared_ptr<PageStore> real, const MachineSpec& spec,
                  std::atomic<int64_t>& hits, std::atomic<int64_t>& faults)
      : real_(std::move(real)),
        on_fetch_(spec.on_fetch),
        hits_(hits),
        faults_(faults),
        random_(spec.seed) {}

 private:
  bool OneIn(int odds) {
    const std::lock_guard lock(mutex_);
    if (random_() % odds != 0) return false;
    ++faults_;
    return true;
  }

  void Pass(const std::vector<absl::Status>& answers, absl::Span<absl::Status> results) {
    if (OneIn(50)) absl::SleepFor(absl::Milliseconds(2));
    if (OneIn(100)) throw std::runtime_error("injected fault");
    for (size_t i = 0; i < answers.size(); ++i) {
      results[i] = OneIn(30) ? absl::UnavailableError("injected fault") : answers[i];
    }
  }

  // A deadline that may come in the middle of the call.
  absl::Time Hurry(absl::Time deadline) {
    return OneIn(30) ? std::min(deadline, absl::Now() + absl::Microseconds(200)) : deadline;
  }

  void DoContains(absl::Span<const std::string_view> keys, absl::Time deadline,
                  absl::Span<absl::Status> results) override {
    Pass(real_->Contains(keys, Hurry(deadline)), results);
  }

  void DoGet(absl::Span<const Read> reads, absl::Time deadline,
             absl::Span<absl::Status> results) override {
    if (OneIn(30)) real_->Erase({reads.back().key}, deadline);
    Pass(real_->Get(reads, Hurry(deadline)), results);
    for (size_t i = 0; i < reads.size(); ++i) {
      if (results[i].ok() && on_fetch_) results[i] = on_fetch_(reads[i].page);
      if (results[i].ok()) {
        ++hits_;
      } else {
        std::ranges::fill(reads[i].page, std::byte{0xEE});
      }
    }
  }

  void DoPut(absl::Span<const Write> writes, absl::Time deadline,
             absl::Span<absl::Status> results) override {
    Pass(real_->Put(writes, Hurry(deadline)), results);
  }

  void DoErase(absl::Span<const std::string_view> keys, absl::Time deadline,
               absl::Span<absl::Status> results) override {
    Pass(real_->Erase(keys, Hurry(deadline)), results);
  }

  const std::shared_ptr<PageStore> real_;
  const FetchHook on_fetch_;
  std::atomic<int64_t>& hits_;
  std::atomic<int64_t>& faults_;
  std::mutex mutex_;
  std::mt19937_64 random_;
};

// A full store evicts from the start, and its index has no more to grow.
void Fill(PageStore& disk, int64_t page_bytes) {
  const std::vector<std::byte> page(page_bytes);
  std::vector<std::string> keys(kDiskBytes / (page_bytes + 128));
  std::vector<PageStore::Write> writes(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    keys[i] = absl::StrFormat("%032d", i);
    writes[i] = {keys[i], page};
  }
  disk.Put(writes, absl::InfiniteFuture());
}

}  // namespace

Machine::Machine(const Device& device, MachineSpec spec, Tally& tally)
    : directory_(spec.directory), tally_(tally) {
  const bool is_new = !std::filesystem::exists(directory_);
  const std::shared_ptr<PageStore> disk =
      Must(OpenDiskStore({.directory = directory_, .bytes = kDiskBytes}));
  std::vector<std::shared_ptr<PageStore>> stores = {
      std::make_shared<UnreliableStore>(disk, spec, tally.disk_hits, tally.store_faults)};
  if (!spec.valkey_url.empty()) {
    ++spec.seed;
    stores.push_back(std::make_shared<UnreliableStore>(Must(OpenStore(spec.valkey_url)), spec,
                                                       tally.valkey_hits, tally.store_faults));
  }
  spec.cache.storage.store = Must(StackStores(stores));
  world_.emplace(MakeCache(device, spec.cache));
  if (is_new) Fill(*disk, cache().device_pool().geometry().page_bytes());
}

absl::Status Machine::Play(uint64_t seed, int turns) try {
  // Forks share pages, so each row of a pass may be as long as the pool.
  int64_t largest_pass = 0;
  for (const GroupPools& pools : cache().pools()) {
    largest_pass += pools.device.bytes() * User::kRequests * 2;
  }
  User user(*world_, seed, largest_pass + 4 * kMiB);
  for (int turn = 1; turn <= turns; ++turn) {
    user.Act();
    ++tally_.calls;
    if (turn < turns && turn % kTurnsBetweenChecks != 0 &&
        user.engine().scratch_bytes_left() >= largest_pass) {
      continue;
    }
    if (const ::testing::AssertionResult right = user.engine().ReadsWereRight(); !right) {
      return absl::DataLossError(
          absl::StrCat("a wrong byte by turn ", turn, ": ", right.message()));
    }
  }
  return absl::OkStatus();
} catch (const std::exception& error) {
  return absl::InternalError(absl::StrCat("an unexpected answer: ", error.what()));
}

void Machine::DamageDisk(std::mt19937_64& random) const {
  // It may be absent.
  std::fstream segment(absl::StrCat(directory_, "/segment-", random() % 16),
                       std::ios::in | std::ios::out | std::ios::binary | std::ios::ate);
  const std::streamoff bytes = segment.tellg();
  if (bytes <= 0) return;
  const std::streamoff at = random() % bytes;
  const char flipped = static_cast<char>(segment.seekg(at).get() ^ 1);
  segment.seekp(at).put(flipped);
}

void Machine::CountHits() {
  const CacheStats now = cache().stats();
  const CacheStats before = std::exchange(counted_, now);
  tally_.device_hits += now.device.hit_tokens - before.device.hit_tokens;
  tally_.host_hits += now.host.hit_tokens - before.host.hit_tokens;
  tally_.storage_hits += now.storage.hit_tokens - before.storage.hit_tokens;
  tally_.device_faults += world_->injected_failures.exchange(0);
}

absl::Status Machine::Empty() {
  if (absl::Status drained = cache().Drain(kPatience); !drained.ok()) return drained;
  CountHits();
  if (const ::testing::AssertionResult back = AllPagesComeBack(cache()); !back) {
    return absl::InternalError(absl::StrCat("a leaked page: ", back.message()));
  }
  const StorageStats& storage = counted_.storage;
  if (storage.queued_pages == 0 && storage.prefetch_pages == 0) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("a leaked page: ", storage.queued_pages,
                                          " count as queued and ", storage.prefetch_pages,
                                          " as prefetched"));
}

absl::Status Machine::Close() {
  CountHits();
  const Pool pools[] = {cache().device_pool(), cache().host_pool()};
  world_.reset();
  for (const Pool& pool : pools) {
    if (pool.free_pages() == pool.pages()) continue;
    return absl::InternalError(absl::StrCat("a leaked page: a closed cache left ",
                                            pool.free_pages(), " of ", pool.pages(), " free"));
  }
  return absl::OkStatus();
}

}  // namespace kvtier::test
