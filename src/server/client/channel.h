#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "absl/status/statusor.h"
#include "core/mutex.h"
#include "server/client/joiner.h"

namespace kvtier::internal {

// A link to whichever server is on a socket. Its thread notices when that server goes, even if
// nobody calls, catches up with one that was slow, and joins the next. It shares its owner's lock,
// which all calls but the constructor, Start and the destructor need.
class ServerChannel {
 public:
  enum class Change {
    kLost,
    // Only the connection had broken. What the attachment had, it still has.
    kSamePool,
    kNewPool,
  };

  // The thread calls `on_change` under the lock.
  ServerChannel(Mutex& mutex, Joiner joiner, Bell bell, std::function<void(Change)> on_change)
      : mutex_(mutex),
        joiner_(std::move(joiner)),
        bell_(std::move(bell)),
        on_change_(std::move(on_change)) {}
  ~ServerChannel();
  absl::Status Start();

  // It needs no lock.
  const Joiner& joiner() const { return joiner_; }
  // Null while there is no server.
  std::shared_ptr<const Membership> membership() const;
  bool responsive() const;

  // As Link's. Both are empty while there is no server.
  std::optional<WireReply> Call(const WireRequest& request, absl::Time deadline);
  std::optional<WireReply> Deliver(WireRequest request, absl::Time deadline);
  Descriptor TakeDescriptor();
  // Since the last call. A server that has gone counts as one.
  int64_t TakeLostEvents();

 private:
  void Watch();
  void WatchServer() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FindServer() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex& mutex_;
  const Joiner joiner_;
  const Bell bell_;
  const std::function<void(Change)> on_change_;
  // Only the thread replaces it, once that runs.
  std::optional<Joiner::Joined> joined_ ABSL_GUARDED_BY(mutex_);
  // While there is none. The server may live, and must then keep the attachment's pages and be told
  // of those that have been ended meanwhile.
  std::shared_ptr<const Membership> former_ ABSL_GUARDED_BY(mutex_);
  std::deque<WireRequest> undelivered_ ABSL_GUARDED_BY(mutex_);
  int64_t lost_events_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace kvtier::internal
