#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "core/mutex.h"
#include "kvtier/host_cache_server.h"
#include "kvtier/page_index.h"

namespace kvtier::internal {

// Replays a pool's requests on indexes of half, the same and twice its size. A large pool is
// modelled by a fixed sample of the keys, on indexes that are smaller in proportion. Thread-safe.
class HitEstimator {
 public:
  // `pool` describes the real index.
  static absl::StatusOr<std::unique_ptr<HitEstimator>> Create(const PageIndexOptions& pool);
  // The pages of all three indexes.
  static int64_t ModelPages(const PageIndexOptions& pool);

  void Add(absl::Span<const PageKey> request);
  std::optional<HitRatioEstimate> estimate() const;

 private:
  static constexpr int kSizes = 3;

  HitEstimator(std::vector<PageIndex> models, int stride, int64_t window)
      : models_(std::move(models)), stride_(stride), window_(window) {}

  const std::vector<PageIndex> models_;
  // One key in so many is in the sample. A power of two.
  const int stride_;
  // The counts are halved whenever they cover so many keys, so that old traffic fades.
  const int64_t window_;
  mutable Mutex mutex_;
  double keys_ ABSL_GUARDED_BY(mutex_) = 0;
  // Misses are of many keys, so a sample counts them well. Most hits may be of a few.
  std::array<double, kSizes> misses_ ABSL_GUARDED_BY(mutex_){};
};

}  // namespace kvtier::internal
