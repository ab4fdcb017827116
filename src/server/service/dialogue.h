#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "server/service/exit_watch.h"
#include "server/service/pool_set.h"
#include "server/wire/messages.h"

namespace kvtier::internal {

// Answers one connection's requests. It trusts nothing in them, and knows no socket.
class Dialogue {
 public:
  struct Answer {
    WireReply reply;
    // Goes with the reply.
    Descriptor descriptor{};
  };

  Dialogue(PoolSet& pools, int process) : pools_(pools), process_(process) {}
  Dialogue(const Dialogue&) = delete;
  Dialogue& operator=(const Dialogue&) = delete;
  ~Dialogue() { LeaveSeat(); }

  // `descriptor` came with the request.
  Answer Reply(Connection::Bytes request, Descriptor descriptor);
  // After the last request: waits until the client can no longer reach the memory, and then takes
  // it out of its attachment. If `stop` rings first, its pages stay as they are.
  void End(const Bell& stop);

 private:
  absl::Status Serve(const WireRequest& request, Descriptor descriptor, Answer& answer);
  absl::Status Join(const WireRequest& request, Descriptor process, Answer& answer);
  absl::Status ServePool(const WireRequest& request, Answer& answer);
  void LeaveSeat();

  PoolSet& pools_;
  const int process_;
  // All three are set by Join.
  std::optional<PoolSet::Member> member_;
  std::optional<ExitWatch> watch_;
  ServedPool::Seat* seat_ = nullptr;
  // A client that gave up waiting for the answer to Join has not, and may live on.
  bool has_used_pool_ = false;
};

}  // namespace kvtier::internal
