#include "server/client/server_store.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/time/clock.h"
#include "core/access.h"
#include "core/status.h"
#include "server/client/ask.h"
#include "server/client/client.h"
#include "server/client/key_locks.h"
#include "server/client/key_of_text.h"
#include "server/client/remote_fetch.h"
#include "storage/built_in_store.h"

namespace kvtier::internal {
namespace {

using Results = absl::Span<absl::Status>;
// One for each key.
using Answers = std::vector<absl::Status>;

// Of one turn with the server, so that a call holds little of the pool at a time.
constexpr int64_t kBatchBytes = 64 * kMiB;
constexpr size_t kBatchPages = 4096;
constexpr absl::Duration kOpeningTime = absl::Seconds(5);
// For a page that is in use, and so cannot be erased yet.
constexpr absl::Duration kBetweenErasures = absl::Milliseconds(1);
constexpr absl::Duration kLongestUse = absl::Seconds(1);
// For the reply to a call that was cut short, without which a client makes no other.
constexpr absl::Duration kBetweenLooks = absl::Microseconds(200);
constexpr absl::Duration kLongestCatchUp = absl::Seconds(1);

// A cache's keys stay as they are, so that it shares the server's stores with other caches.
PageKey KeyOf(std::string_view key) {
  if (key.size() != PageKey::kBytes) return KeyOfText(key);
  PageKey same;
  std::memcpy(same.bytes.data(), key.data(), key.size());
  return same;
}

void Report(const absl::StatusOr<Answers>& answers, Results results) {
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = answers.ok() ? (*answers)[i] : answers.status();
}

// What a step may spend on the server's stores, so that slow ones leave time for its memory.
absl::Duration StoresTime(absl::Time deadline) { return (deadline - absl::Now()) * 0.75; }

// For one call on a client, which other threads with earlier deadlines may have to wait for.
absl::Time Soon(const Client& client, absl::Time deadline) {
  return std::min(deadline, client.deadline());
}

// Items of a call whose pages have one size, and whose keys differ.
struct Batch {
  int64_t page_bytes;
  std::vector<size_t> places{};
  std::vector<PageKey> keys{};
};

template <typename Item>
std::vector<Batch> BatchesOf(absl::Span<const Item> items) {
  std::vector<Batch> batches;
  absl::flat_hash_set<PageKey> seen;
  for (size_t i = 0; i < items.size(); ++i) {
    const int64_t bytes = std::ssize(items[i].page);
    const PageKey key = KeyOf(items[i].key);
    if (batches.empty() || batches.back().page_bytes != bytes || seen.contains(key) ||
        seen.size() == kBatchPages || std::ssize(seen) * bytes >= kBatchBytes) {
      batches.push_back({bytes});
      seen.clear();
    }
    seen.insert(key);
    batches.back().places.push_back(i);
    batches.back().keys.push_back(key);
  }
  return batches;
}

class ServerStore final : public BuiltInStore {
 public:
  explicit ServerStore(std::string socket) : socket_(std::move(socket)) {}

  std::string name() const override { return "kvtier://" + socket_; }
  bool read_only() const override { return false; }
  void ExpectPagesOf(absl::Span<const Pool> pools) override {
    std::map<int64_t, double> bytes;
    for (const Pool& pool : pools) bytes[pool.page_bytes] += pool.page_bytes * pool.pages;
    std::vector<PoolRequest> requests;
    requests.reserve(bytes.size());
    for (const auto& [size, weight] : bytes) {
      requests.push_back({.page_bytes = size, .weight = weight});
    }
    const MutexLock lock(mutex_);
    for (const auto& [size, weight] : bytes) asked_together_[size] = requests;
  }
  // The server's reservations settle who writes a page.
  std::vector<absl::Status> Claim(absl::Span<const std::string_view> keys, absl::Duration /*lease*/,
                                  absl::Time deadline) override {
    return Contains(keys, deadline);
  }
  void Unclaim(absl::Span<const std::string_view> /*keys*/, absl::Time /*deadline*/) override {}

 private:
  void DoContains(absl::Span<const std::string_view> keys, absl::Time deadline,
                  Results results) override {
    Report(AskAbout(Verb::kFind, KeysOf(keys), deadline), results);
  }

  void DoErase(absl::Span<const std::string_view> keys, absl::Time deadline,
               Results results) override {
    const std::vector<PageKey> own = KeysOf(keys);
    // Without its turn the call is past its deadline, and does nothing.
    const std::shared_ptr<void> turn = locks_.Lock(own, deadline);
    Report(EraseOnceUnused(own, deadline), results);
  }

  void DoGet(absl::Span<const Read> reads, absl::Time deadline, Results results) override {
    for (const Batch& batch : BatchesOf(reads)) {
      for (const size_t place : batch.places) results[place] = absl::NotFoundError("");
      const absl::Status status = NoteLateness(GetBatch(batch, reads, deadline, results));
      for (const size_t place : batch.places) {
        if (!status.ok() && !results[place].ok()) results[place] = status;
      }
    }
  }

  // The last batch comes first, so that the earlier keys are the newer ones.
  void DoPut(absl::Span<const Write> writes, absl::Time deadline, Results results) override {
    const std::vector<Batch> batches = BatchesOf(writes);
    for (auto batch = batches.rbegin(); batch != batches.rend(); ++batch) {
      const absl::Status status = NoteLateness(PutBatch(*batch, writes, deadline, results));
      for (const size_t place : batch->places) {
        if (!status.ok()) results[place] = status;
      }
    }
  }

  static std::vector<PageKey> KeysOf(absl::Span<const std::string_view> texts) {
    std::vector<PageKey> keys(texts.size());
    std::ranges::transform(texts, keys.begin(), KeyOf);
    return keys;
  }

  absl::Status StatusFor(uint8_t code) const {
    absl::Status bare(static_cast<absl::StatusCode>(code), "");
    if (bare.ok() || absl::IsNotFound(bare)) return bare;
    return {bare.code(), absl::IsAborted(bare) ? "an engine is using the page"
                                               : "the server's store failed; see kvtier status"};
  }

  absl::StatusOr<Answers> AskAbout(Verb verb, absl::Span<const PageKey> keys,
                                   absl::Time deadline) const {
    Answers answers;
    for (size_t first = 0; first < keys.size(); first += HostCache::kMaxKeys) {
      if (absl::Now() >= deadline) return TimedOut();
      WireRequest request = RequestFor(verb, keys.subspan(first, HostCache::kMaxKeys));
      request.nanoseconds = absl::ToInt64Nanoseconds(StoresTime(deadline));
      KVTIER_ASSIGN_OR_RETURN(const WireReply reply, Ask(socket_, request, deadline));
      for (size_t i = 0; i < request.keys.size(); ++i)
        answers.push_back(StatusFor(reply.codes.at(i)));
    }
    return answers;
  }

  absl::StatusOr<Answers> EraseOnceUnused(absl::Span<const PageKey> keys,
                                          absl::Time deadline) const {
    for (const absl::Time end = std::min(deadline, absl::Now() + kLongestUse);;) {
      KVTIER_ASSIGN_OR_RETURN(Answers answers, AskAbout(Verb::kErase, keys, deadline));
      if (std::ranges::none_of(answers, absl::IsAborted) || absl::Now() >= end) return answers;
      absl::SleepFor(kBetweenErasures);
    }
  }

  static absl::Status TimedOut() { return absl::DeadlineExceededError("the call's time is over"); }

  absl::Status CheckAnswering(const Client& client, absl::Time deadline) const {
    if (absl::Now() >= deadline) return TimedOut();
    if (client.connected()) return absl::OkStatus();
    return absl::UnavailableError(
        absl::StrCat("the server on ", socket_, " has gone or does not answer"));
  }

  absl::Status NoteLateness(absl::Status status) {
    const MutexLock lock(mutex_);
    if (absl::IsDeadlineExceeded(status)) caught_up_by_ = absl::Now() + kLongestCatchUp;
    return status;
  }

  absl::StatusOr<std::shared_ptr<Client>> ClientFor(int64_t page_bytes, absl::Time deadline) {
    if (absl::Now() >= deadline) return TimedOut();
    std::shared_ptr<Client> client;
    std::vector<PoolRequest> pools;
    absl::Time patience;
    {
      const MutexLock lock(mutex_);
      if (const auto known = clients_.find(page_bytes); known != clients_.end()) {
        client = known->second;
      } else {
        pools = asked_together_[page_bytes];
      }
      patience = std::min(deadline, caught_up_by_);
    }
    while (client && !client->connected() && absl::Now() < patience) absl::SleepFor(kBetweenLooks);
    if (client) return client;
    // Connect would wait past the deadline for a server that is silent or starting.
    KVTIER_RETURN_IF_ERROR(Ask(socket_, RequestFor(Verb::kFind), deadline).status());
    if (pools.empty()) pools.push_back({page_bytes});
    KVTIER_ASSIGN_OR_RETURN(const std::vector<HostCache> caches,
                            HostCache::ConnectAll(socket_, pools));
    const MutexLock lock(mutex_);
    for (const HostCache& cache : caches) {
      clients_.try_emplace(cache.page_bytes(), Access::Impl(cache));
    }
    return clients_.at(page_bytes);
  }

  absl::Status GetBatch(const Batch& batch, absl::Span<const Read> reads, absl::Time deadline,
                        Results results) {
    KVTIER_ASSIGN_OR_RETURN(const std::shared_ptr<Client> client,
                            ClientFor(batch.page_bytes, deadline));
    const std::shared_ptr<void> turn = locks_.Lock(batch.keys, deadline);
    if (!turn) return TimedOut();
    // A pool that is smaller than the batch takes several turns.
    for (Batch left = batch; !left.keys.empty();) {
      KVTIER_ASSIGN_OR_RETURN(const int64_t number, client->StartFetch(left.keys, /*each=*/true,
                                                                       Soon(*client, deadline)));
      const RemoteFetch fetch(client, number, deadline);
      const bool has_come = fetch.Await(absl::Now() + StoresTime(deadline));
      KVTIER_ASSIGN_OR_RETURN(const std::vector<HostPageId> ids,
                              client->Hold(left.keys, /*each=*/true, Soon(*client, deadline)));
      Batch missed = {batch.page_bytes};
      std::vector<PageKey> held;
      for (size_t i = 0; i < ids.size(); ++i) {
        if (ids[i] == kNoHostPage) {
          missed.places.push_back(left.places[i]);
          missed.keys.push_back(left.keys[i]);
          continue;
        }
        held.push_back(left.keys[i]);
        const absl::StatusOr<std::shared_ptr<std::byte>> page =
            client->Page(ids[i], Soon(*client, deadline));
        if (page.ok()) std::memcpy(reads[left.places[i]].page.data(), page->get(), left.page_bytes);
        results[left.places[i]] = page.status();
      }
      KVTIER_RETURN_IF_ERROR(client->End(Verb::kRelease, held, Soon(*client, deadline)));
      if (!has_come) return TimedOut();
      if (held.empty()) break;
      left = std::move(missed);
    }
    return CheckAnswering(*client, deadline);
  }

  absl::Status PutBatch(const Batch& batch, absl::Span<const Write> writes, absl::Time deadline,
                        Results results) {
    KVTIER_ASSIGN_OR_RETURN(const std::shared_ptr<Client> client,
                            ClientFor(batch.page_bytes, deadline));
    const std::shared_ptr<void> turn = locks_.Lock(batch.keys, deadline);
    if (!turn) return TimedOut();
    // The server never replaces a page, so old ones go first. As in a stack, a store that fails or
    // takes no writes does not keep the page out of memory.
    KVTIER_ASSIGN_OR_RETURN(const Answers listed, AskAbout(Verb::kFind, batch.keys, deadline));
    std::vector<PageKey> old;
    for (size_t i = 0; i < listed.size(); ++i) {
      if (listed[i].ok()) old.push_back(batch.keys[i]);
    }
    KVTIER_ASSIGN_OR_RETURN(const Answers erased, EraseOnceUnused(old, deadline));
    Batch wanted = {batch.page_bytes};
    auto erasure = erased.begin();
    for (size_t i = 0; i < batch.keys.size(); ++i) {
      const absl::Status status = listed[i].ok() ? *erasure++ : absl::OkStatus();
      results[batch.places[i]] = absl::IsAborted(status) ? status : absl::OkStatus();
      if (absl::IsAborted(status)) continue;
      wanted.places.push_back(batch.places[i]);
      wanted.keys.push_back(batch.keys[i]);
    }
    // A key that another writer has reserved or published since counts as put before its page.
    KVTIER_ASSIGN_OR_RETURN(
        const HostReservation fresh,
        client->Reserve(wanted.keys, std::nullopt, /*each=*/true, Soon(*client, deadline)));
    absl::Status copied;
    for (size_t i = 0; i < fresh.keys.size() && copied.ok(); ++i) {
      const absl::StatusOr<std::shared_ptr<std::byte>> page =
          client->Page(fresh.pages[i], Soon(*client, deadline));
      const Write& write = writes[wanted.places[fresh.positions[i]]];
      if (page.ok()) std::memcpy(page->get(), write.page.data(), write.page.size());
      copied = page.status();
    }
    KVTIER_RETURN_IF_ERROR(client->End(copied.ok() ? Verb::kPublish : Verb::kAbandon, fresh.keys,
                                       Soon(*client, deadline)));
    KVTIER_RETURN_IF_ERROR(copied);
    for (const size_t place : absl::MakeSpan(wanted.places).last(fresh.unplaced)) {
      results[place] = absl::ResourceExhaustedError("the server's pool is in use");
    }
    return CheckAnswering(*client, deadline);
  }

  const std::string socket_;
  // A page is absent while it is replaced, which this store's own calls do not see.
  KeyLocks locks_;
  Mutex mutex_;
  // By their pages' bytes.
  std::map<int64_t, std::shared_ptr<Client>> clients_ ABSL_GUARDED_BY(mutex_);
  absl::Time caught_up_by_ ABSL_GUARDED_BY(mutex_);
  // By size of page. Asked for one by one, the first pool would get all of the server's memory.
  std::map<int64_t, std::vector<PoolRequest>> asked_together_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::shared_ptr<PageStore>> OpenServerStore(const std::string& socket) {
  KVTIER_ASSIGN_OR_RETURN(const Opening opening,
                          OpenWith(socket, RequestFor(Verb::kFind), absl::Now() + kOpeningTime));
  if (!opening.reply.starting) KVTIER_RETURN_IF_ERROR(StatusOf(opening.reply));
  return std::make_shared<ServerStore>(socket);
}

}  // namespace kvtier::internal
