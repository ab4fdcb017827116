#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kvtier/device_pool.h"
#include "kvtier/host_pool.h"
#include "kvtier/transfer.h"
#include "kvtier/types.h"

namespace kvtier {

namespace internal {
struct EngineState;
}

enum class Direction { kBackup, kLoad };

// What both of a transfer's lists count.
enum class IndexUnit { kPages, kSlots };

enum class CopyPath {
  kAuto,
  kDirect,  // DMA between the pools; needs both lists in host memory
  kStaged,  // DMA through the staging ring; needs the host pool's list in host memory
  kMapped,  // a kernel that reads or writes the host pool
};

// Layers `begin` to `end - 1`.
struct LayerRange {
  int begin = 0;
  int end = 0;
};

// A transfer that has ended. `start` and `end` carry the device's timestamps.
struct TransferReport {
  Direction direction = Direction::kBackup;
  int64_t bytes = 0;
  absl::Status status;
  Event start;
  Event end;
};

struct TransferEngineOptions {
  // Device memory for the staging ring, both directions together: 4 KiB to 1 GiB, and at least 40
  // KiB for a packed host pool. Loads get three fifths of the first 56 MiB and half of the rest.
  // Index lists take 8 MiB more. While one of the model's kernels fills the GPU, a load goes on
  // only until its part is full: by default 0.7 ms at 50 GB/s. Raise it for longer kernels, at the
  // price of longer waits for the model's own copies.
  int64_t staging_bytes = 56 * kMiB;
  CopyPath path = CopyPath::kAuto;
  // The most thread blocks in one of the engine's kernels. 0 leaves the choice to the engine. Fewer
  // leave more of the GPU to the model, and slow the mapped path.
  int max_kernel_blocks = 0;
  // Called for each transfer that moved bytes, on the engine's thread. It must be brief, and must
  // neither throw nor start a transfer. All calls have been made once the engine is destroyed.
  std::function<void(const TransferReport&)> observer;
};

// Totals for one direction since the engine was created. Bytes are counted unpacked.
struct LaneStats {
  int64_t transfers = 0;
  int64_t failed_transfers = 0;
  int64_t direct_bytes = 0;
  int64_t staged_bytes = 0;
  int64_t mapped_bytes = 0;
  // From start to end on the device, summed over the transfers that have ended.
  absl::Duration busy_time;
  // The mean length, in pages, of the runs of adjacent host pages in lists in host memory.
  double mean_run_pages = 0;

  int64_t bytes() const { return direct_bytes + staged_bytes + mapped_bytes; }
};

struct TransferStats {
  // All the device memory that the engine holds: the ring, and room for index lists.
  int64_t device_bytes = 0;
  // The ring alone, at most TransferEngineOptions::staging_bytes.
  int64_t staging_bytes = 0;
  LaneStats backup;
  LaneStats load;
};

// Moves pages between a device pool and a host pool. Backups, loads and the caller's work overlap.
//
// A transfer runs behind what `stream` holds at the call, and behind earlier transfers in its
// direction. Nothing else orders it, and `stream` does not wait for it until told to. Entry i of
// one list pairs with entry i of the other, in any order. Slots need not fill their pages unless
// a plane has no token rows or the host pool is packed.
//
// A call queues all its work and returns. It blocks only while its direction has 1,024 transfers
// or 4 MiB of index lists pending, or while the driver's own queue is full. It refuses a stream
// that is being captured.
//
// Bad input is refused and changes nothing. Lists in device memory are checked there: a pair with
// an index out of range is skipped, and the transfer ends with OutOfRange. A destination that such
// a list names twice gets bytes from either source, or in a packed pool any bytes. If the device
// fails during a call, the call waits for what it has queued and returns the error; the destination
// is then undefined.
//
// Copies share the engine, which keeps both pools. Thread-safe. Dropping the last copy waits for
// the whole device, which CUDA forbids while any of its streams is being captured.
class TransferEngine {
 public:
  static absl::StatusOr<TransferEngine> Create(const DevicePool& device_pool,
                                               const HostPool& host_pool,
                                               const TransferEngineOptions& options = {});

  // Device to host, all layers.
  absl::StatusOr<Transfer> Backup(IndexList device, IndexList host, Stream stream,
                                  IndexUnit unit = IndexUnit::kPages) const;
  // Host to device, all layers in ascending order, so that WaitLayer lets compute start early.
  // A list of more than 196,608 entries goes in batches, and a layer arrives with the last.
  absl::StatusOr<Transfer> Load(IndexList host, IndexList device, Stream stream,
                                IndexUnit unit = IndexUnit::kPages) const;
  // Host to device, `layers` as one piece: they all arrive at the transfer's end.
  absl::StatusOr<Transfer> LoadLayers(IndexList host, IndexList device, LayerRange layers,
                                      Stream stream, IndexUnit unit = IndexUnit::kPages) const;

  TransferStats stats() const;
  const DevicePool& device_pool() const;
  const HostPool& host_pool() const;

 private:
  friend struct internal::Access;
  explicit TransferEngine(std::shared_ptr<internal::EngineState> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<internal::EngineState> impl_;
};

}  // namespace kvtier
