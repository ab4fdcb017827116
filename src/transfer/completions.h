#pragma once

#include <functional>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "transfer/transfer_state.h"

namespace kvtier::internal {

// The completion thread and what it shares with the lanes. It watches each direction's oldest
// transfer, reports it when it ends, and sleeps while there is none.
class Completions {
 public:
  static constexpr int kMaxPending = 1024;  // in each direction

  using Observer = std::function<void(const TransferReport&)>;

  static absl::StatusOr<std::unique_ptr<Completions>> Start(Backend& backend, Observer observer);
  // Waits until every transfer has been reported, unless a callback is what destroys it.
  ~Completions();

  LaneCounters& counters(Direction direction);

  // One thread at a time calls these two for a direction. The first blocks until another transfer
  // may be pending, and gives the cleared record for its kernels' faults.
  IndexFault* WaitForRoom(Direction direction);
  void Watch(const std::shared_ptr<TransferState>& transfer);

 private:
  struct Shared;

  Completions(std::shared_ptr<Shared> shared, std::thread thread)
      : shared_(std::move(shared)), thread_(std::move(thread)) {}

  std::shared_ptr<Shared> shared_;
  std::thread thread_;
};

}  // namespace kvtier::internal
