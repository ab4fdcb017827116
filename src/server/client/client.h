#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "core/mutex.h"
#include "kvtier/host_cache.h"
#include "server/client/channel.h"
#include "server/client/ledger.h"

namespace kvtier::internal {

// What a HostCache points to: the verbs, on whichever server is there. Each waits until `deadline`
// at most, and `each` says that the keys form no chain. Thread-safe.
class Client {
 public:
  // The pool of the server that is there now.
  struct Pool {
    std::shared_ptr<const Membership> membership;
    Descriptor memory;
  };

  static absl::StatusOr<std::shared_ptr<Client>> Connect(Joiner joiner, absl::Duration timeout);

  const Joiner& joiner() const { return channel_.joiner(); }
  // For a call that begins now.
  absl::Time deadline() const { return absl::Now() + timeout_; }
  bool connected() const;

  // A request that takes no pages. An empty reply stands for a server that does not answer.
  absl::StatusOr<WireReply> Call(const WireRequest& request, absl::Time deadline);
  absl::StatusOr<std::vector<HostPageId>> Hold(absl::Span<const PageKey> keys, bool each,
                                               absl::Time deadline);
  absl::StatusOr<HostReservation> Reserve(absl::Span<const PageKey> keys,
                                          const std::optional<PageKey>& parent, bool each,
                                          absl::Time deadline);
  // `verb` is kRelease, kPublish or kAbandon.
  absl::Status End(Verb verb, absl::Span<const PageKey> keys, absl::Time deadline);
  CacheEvents TakeEvents(absl::Time deadline);

  // Returns the fetch's number. It is done if the server does not answer.
  absl::StatusOr<int64_t> StartFetch(absl::Span<const PageKey> keys, bool each,
                                     absl::Time deadline);
  bool IsFetchDone(int64_t fetch, absl::Time deadline);
  void StopFetch(int64_t fetch, absl::Time deadline);

  absl::StatusOr<std::shared_ptr<std::byte>> Page(HostPageId id, absl::Time deadline);
  // For a caller that maps the pool itself. Unavailable if the server does not answer.
  absl::StatusOr<Pool> OpenPool(absl::Time deadline);
  // Null while there is no server.
  std::shared_ptr<const Membership> membership() const;
  // It rings whenever that changes, for as long as the caller keeps it.
  void Subscribe(const std::shared_ptr<const Bell>& bell);

 private:
  Client(Joiner joiner, Bell bell, absl::Duration timeout);

  void OnServerChanged(ServerChannel::Change change);
  absl::StatusOr<WireReply> CallLocked(const WireRequest& request, absl::Time deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Pool> OpenPoolLocked(absl::Time deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<HostPageId> IdsOf(const std::vector<int32_t>& pages) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteRunning(const WireReply& reply) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const absl::Duration timeout_;
  mutable Mutex mutex_;
  Ledger holds_ ABSL_GUARDED_BY(mutex_);
  Ledger reservations_ ABSL_GUARDED_BY(mutex_);
  int64_t next_fetch_ ABSL_GUARDED_BY(mutex_) = 0;
  // The fetches that the server keeps, and those of them that were not done when it was last asked.
  absl::flat_hash_set<int64_t> open_fetches_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<int64_t> running_fetches_ ABSL_GUARDED_BY(mutex_);
  absl::Time next_poll_ ABSL_GUARDED_BY(mutex_);
  // Made for the first Page, since a scheduler needs none.
  std::shared_ptr<std::byte> mapping_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<const Bell>> subscribers_ ABSL_GUARDED_BY(mutex_);
  // It goes first, since its thread calls OnServerChanged.
  ServerChannel channel_;
};

}  // namespace kvtier::internal
