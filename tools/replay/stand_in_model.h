#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvtier/device_pool.h"
#include "kvtier/step.h"
#include "replay/model_kernel.h"
#include "replay/timeline.h"

namespace kvtier::tools::replay {

// One sequence's part of a step.
struct ModelInput {
  // Tokens that the cache claims to have, from the sequence's start. Only its first step has any.
  absl::Span<const Token> reused;
  absl::Span<const Token> fresh;
  // The hash of the sequence's earlier tokens, 0 at its start, which the model carries forward.
  uint64_t* prefix = nullptr;
};

// Stands in for a transformer. It writes KV that depends on the whole prefix, the plane and the
// place in the row, and compares each reused byte with what it would have written. It knows the
// tokens only, not the cache's keys.
//
// All of that runs on one stream, each layer behind that layer's wait and nothing else. The host
// waits only for work that is many steps old, so a missing wait shows as wrong bytes.
class StandInModel {
 public:
  // `timeline` may be null. It and `stream` must outlive the model.
  static absl::StatusOr<StandInModel> Create(const DevicePool& pool, Stream stream,
                                             Timeline* timeline);

  // Queues the forward pass. `batch` is in the order of the step's rows.
  absl::Status Forward(const Step& step, absl::Span<const ModelInput> batch);

  // Waits for the stream.
  absl::StatusOr<CheckCounts> ReadCounts() const;

 private:
  // Queued work. It reads the ring from `ring_begin` on, counted in rows and never wrapped.
  struct InFlight {
    int64_t ring_begin = 0;
    Event end;
  };

  StandInModel(DevicePool pool, Stream stream, Timeline* timeline)
      : pool_(std::move(pool)), stream_(stream), timeline_(timeline) {}

  const Device& device() const { return pool_.device(); }
  template <typename T>
  absl::StatusOr<Buffer> ToDevice(const std::vector<T>& values) const;

  absl::Status ListRows(const Step& step, absl::Span<const ModelInput> batch);
  absl::Status RunPiece(const Step& step, absl::Span<const TokenRow> rows);
  absl::Status AwaitOldest();
  absl::StatusOr<const TokenRow*> Upload(absl::Span<const TokenRow> rows);
  // `layer` is -1 for all layers.
  absl::Status Launch(int layer);

  DevicePool pool_;
  Stream stream_;
  Timeline* timeline_;

  // The planes of layer i are `layer_starts_[i]` to `layer_starts_[i + 1] - 1`.
  std::vector<int> layer_starts_;
  int64_t widest_row_bytes_ = 0;
  Buffer planes_;
  Buffer wrong_in_step_;
  Buffer counts_;
  ModelPass pass_{};

  // The same ring of rows in pinned and in device memory.
  Buffer host_ring_;
  Buffer device_ring_;
  int64_t ring_end_ = 0;
  std::deque<InFlight> in_flight_;

  // Kept between steps for their capacity.
  std::vector<TokenRow> rows_;
  std::vector<int32_t> slots_;
  std::vector<int32_t> table_offsets_;
  std::vector<PageId> table_pages_;
};

}  // namespace kvtier::tools::replay
