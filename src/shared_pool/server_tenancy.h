#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <thread>

#include "core/backlog.h"
#include "core/mutex.h"
#include "host_pool/pinning.h"
#include "host_pool/tenancy.h"
#include "kvtier/device.h"
#include "kvtier/geometry.h"
#include "server/client/client.h"

namespace kvtier::internal {

// Keeps the pool of a client's server mapped and pinned at fixed addresses. Its thread gives a dead
// server's memory back once the transfers on it have ended, and pins the next server's.
class ServerTenancy final : public Tenancy {
 public:
  // Unavailable if the server does not answer.
  static absl::StatusOr<std::unique_ptr<ServerTenancy>> Create(Device device, KvGeometry geometry,
                                                               std::shared_ptr<Client> client);
  // The device has been synchronised.
  ~ServerTenancy() override;

  std::byte* base() const { return room_.get(); }
  absl::StatusOr<std::shared_ptr<const Term>> Enter() override;
  absl::StatusOr<std::shared_ptr<const Term>> Prolong() override;

 private:
  // Members go in reverse order: it is unpinned, and then unmapped.
  struct Stay {
    std::shared_ptr<const Membership> membership;
    std::shared_ptr<std::byte> mapping;
    Pinning pinning;
  };

  ServerTenancy(Device device, KvGeometry geometry, std::shared_ptr<Client> client,
                std::shared_ptr<std::byte> room, int64_t room_bytes, Bell bell);

  absl::Status Gone() const;
  void Await(const Backlog& backlog) const;
  absl::Status MoveIn();
  void MoveOut();
  void Follow();

  const Device device_;
  const KvGeometry geometry_;
  const std::shared_ptr<Client> client_;
  const std::shared_ptr<std::byte> room_;
  const int64_t room_bytes_;
  const std::shared_ptr<const Bell> bell_;
  Backlog transfers_{"transfers"};
  Backlog prolongations_{"pins"};
  // Only the thread touches it, once that runs.
  std::unique_ptr<Stay> stay_;

  Mutex mutex_;
  // That of `stay_`, while transfers may begin.
  std::shared_ptr<const Term> term_ ABSL_GUARDED_BY(mutex_);
  // Its server has gone, so that only the prolongations made before keep it.
  bool is_ending_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

}  // namespace kvtier::internal
