#pragma once

#include <cstdint>
#include <memory>
#include <vector>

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
    // Set by Open: the tokens computed before the step, and the pages, which stay until its end.
    int64_t start = 0;
    absl::Span<const PageId> pages{};

    int64_t length() const { return start + tokens; }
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
  // Its own load, and earlier ones that may still be filling its pages.
  absl::Span<const Transfer> loads() const { return loads_; }

  // Gives every row its pages, or changes none and needs no end.
  absl::Status Open();
  // After an error it is still open.
  absl::Status Commit(Stream commit_stream);
  // Behind what its stream holds.
  void Abandon();
  // Waits for the whole device, since its stream may no longer exist.
  void AbandonWithoutStream();

 private:
  absl::Status CheckRow(size_t i) const;
  void AbandonBehind(const FencePtr& end);

  const std::shared_ptr<CacheState> cache_;
  const Stream stream_;
  std::vector<Row> rows_;
  Sizes sizes_;
  std::vector<Transfer> loads_;
};

}  // namespace kvtier::internal
