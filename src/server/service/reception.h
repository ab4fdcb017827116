#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "core/mutex.h"
#include "server/service/pool_set.h"
#include "server/wire/message_socket.h"

namespace kvtier::internal {

// Accepts connections, and gives each a thread, so that a stopped client or a slow store holds up
// no other. Thread-safe.
class Reception {
 public:
  // It answers at once, but only that the server is starting. `listener` outlives it.
  static absl::StatusOr<std::unique_ptr<Reception>> Start(int listener);
  ~Reception();

  // `pools` outlives Close.
  void Open(PoolSet& pools);
  // Drops every client, and from now on answers that the server is stopping.
  void Close();

 private:
  struct Guest {
    // Its thread closes it, under the lock.
    std::optional<MessageSocket> connection;
    std::thread thread;
    std::atomic<bool> gone = false;
  };

  Reception(int listener, Bell closed, Bell ended)
      : listener_(listener), closed_(std::move(closed)), ended_(std::move(ended)) {}

  void AcceptAll();
  void Admit(Descriptor socket);
  void Serve(Guest& guest);
  // Returns the pools, or null if the client has been turned away.
  PoolSet* Greet(MessageSocket& connection);
  void HangUp(Guest& guest);

  const int listener_;
  const Bell closed_;
  const Bell ended_;
  Mutex mutex_;
  PoolSet* pools_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::list<Guest> guests_ ABSL_GUARDED_BY(mutex_);
  std::thread acceptor_;
};

}  // namespace kvtier::internal
