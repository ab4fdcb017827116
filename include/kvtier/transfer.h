#pragma once

#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kvtier/device.h"

namespace kvtier {

namespace internal {
class TransferState;
}

// A backup or load that has been queued. It keeps its pools alive while it runs, and dropping it
// does not cancel it. Copies share the transfer. Thread-safe. `Transfer()` has already succeeded.
class Transfer {
 public:
  Transfer() = default;

  // Orders later work on `stream` behind the whole transfer, or behind one of its layers, without
  // blocking. Both refuse a stream that is being captured: wait before the graph's replay.
  absl::Status Wait(Stream stream) const;
  absl::Status WaitLayer(int layer, Stream stream) const;

  // The transfer's one status, or nothing while it runs.
  std::optional<absl::Status> Poll() const;
  // Blocks for that status. DeadlineExceeded means that the transfer is still running.
  absl::Status Await(absl::Duration timeout = absl::InfiniteDuration()) const;

  // The transfer's end, as Pool::Free takes it.
  operator Event() const;  // NOLINT(google-explicit-constructor)

 private:
  friend struct internal::Access;
  explicit Transfer(std::shared_ptr<internal::TransferState> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<internal::TransferState> impl_;
};

}  // namespace kvtier
