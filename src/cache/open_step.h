#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "cache/cache_state.h"
#include "cache/live_request.h"

namespace kvtier::internal {

// The rows of a step from Prepare to its end, and the loads that they wait for. It is committed or
// abandoned once. All calls need the cache's lock, but the constructor and the destructor are
// called without: dropping a row can end its request.
class OpenStep {
 public:
  struct Row {
    std::shared_ptr<LiveRequest> request;
    int64_t tokens = 0;
    // Set by Open: the tokens computed before the step.
    int64_t start = 0;

    int64_t length() const { return start + tokens; }
    // They stay until the step's end.
    PageRun pages(int group) const { return request->table(group).run(); }
  };
  struct Sizes {
    int64_t rows = 0;
    int64_t tokens = 0;
    int64_t max_pages = 0;
    int64_t total_pages = 0;
  };

  OpenStep(std::shared_ptr<CacheState> cache, std::vector<Row> rows, Stream stream)
      : cache_(std::move(cache)), stream_(stream), rows_(std::move(rows)) {}

  CacheState& cache() const { return *cache_; }
  Stream stream() const { return stream_; }
  // Of its stream. Needs no lock.
  absl::Status CheckNotCapturing() const {
    return cache_->link().backend().CheckNotCapturing(stream_);
  }
  absl::Span<const Row> rows() const { return rows_; }
  const Sizes& sizes() const { return sizes_; }
  // Order `stream` behind its own loads, and earlier ones that may still be filling its pages.
  absl::Status WaitLayer(int layer, Stream stream) const;
  absl::Status Wait(Stream stream) const;

  // In place of Open: the available pages that it would take in each group.
  absl::StatusOr<std::vector<int64_t>> CountPages();
  // Gives every row its pages, or changes none and needs no end.
  absl::Status Open();
  // After an error it is still open.
  absl::Status Commit(Stream commit_stream);
  // Behind what its stream holds.
  void Abandon();
  // Waits for the whole device, since its stream may no longer exist.
  void AbandonWithoutStream();

 private:
  using Pages = absl::InlinedVector<StepPages, 1>;

  // Why the row cannot enter.
  absl::Status RefuseRow(size_t i) const;
  // Has all rows ask for their pages, or none.
  absl::Status Enter(Pages& pages);
  void Leave(size_t rows);
  absl::Status Acquire(Pages& pages);
  void AbandonBehind(const FencePtr& end);

  const std::shared_ptr<CacheState> cache_;
  const Stream stream_;
  std::vector<Row> rows_;
  Sizes sizes_;
  // For each group.
  absl::InlinedVector<std::vector<Transfer>, 1> loads_;
};

}  // namespace kvtier::internal
