#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvtier/kv_cache.h"
#include "replay/group_rows.h"
#include "replay/model_kernel.h"
#include "replay/timeline.h"

namespace kvtier::tools::replay {

// Stands in for a transformer. It writes KV and states that depend on the whole prefix, the plane
// and the place in the row, and compares each reused byte with what it would have written. It knows
// the tokens only, not the cache's keys.
//
// All of that runs on one stream, each layer behind that layer's wait and nothing else. The host
// waits only for work that is many steps old, so a missing wait shows as wrong bytes.
class StandInModel {
 public:
  // `timeline` may be null. It and `stream` must outlive the model.
  static absl::StatusOr<StandInModel> Create(const KvCache& cache, Stream stream,
                                             Timeline* timeline);

  // Queues the forward pass. `batch` is in the order of the step's rows.
  absl::Status Forward(const Step& step, absl::Span<const ModelInput> batch);

  // Waits for the stream. One for each layer group.
  absl::StatusOr<std::vector<CheckCounts>> ReadCounts() const;

 private:
  // Queued work. It reads the ring from `ring_begin` on, counted in rows and never wrapped.
  struct InFlight {
    int64_t ring_begin = 0;
    Event end;
  };

  // One layer group's planes, and its part of the step that is being queued.
  struct Group {
    GroupRows rows;
    // The planes of its layer i are `layer_starts[i]` to `layer_starts[i + 1] - 1`.
    std::vector<int> layer_starts{};
    int64_t widest_row_bytes = 0;
    Buffer planes{};
    Buffer wrong_in_step{};
    Buffer counts{};
    ModelPass pass{};
  };

  StandInModel(const KvCache& cache, Stream stream, Timeline* timeline)
      : model_(cache.model()),
        device_(cache.device_pool().device()),
        stream_(stream),
        timeline_(timeline) {}

  const Device& device() const { return device_; }
  template <typename T>
  absl::StatusOr<Buffer> ToDevice(const std::vector<T>& values) const;

  absl::Status AddGroup(const DevicePool& pool);
  // Runs up to `count` of each group's rows, from `first`.
  absl::Status RunPiece(const Step& step, size_t first, size_t count);
  absl::Status AwaitOldest();
  absl::StatusOr<const TokenRow*> Upload(absl::Span<const TokenRow> rows);
  // `layer` is the group's own, or -1 for all.
  absl::Status Launch(int group, int layer);

  ModelGeometry model_;
  Device device_;
  Stream stream_;
  Timeline* timeline_;
  std::vector<Group> groups_;

  // The same ring of rows in pinned and in device memory.
  Buffer host_ring_;
  Buffer device_ring_;
  int64_t ring_end_ = 0;
  std::deque<InFlight> in_flight_;

  // Kept between steps for its capacity.
  std::vector<uint64_t> prefixes_;
};

}  // namespace kvtier::tools::replay
