#include "server/service/hit_estimator.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/status.h"
#include "index/entry_table.h"

namespace kvtier::internal {
namespace {

// A model has at least so many pages, and one of them stands for at most so many tokens. Beyond
// either, the policy would see other traffic than the pool's.
constexpr int64_t kFewestPages = 2048;
constexpr int64_t kMostTokens = 512;
constexpr int64_t kTurnoversInWindow = 64;

int StrideFor(const PageIndexOptions& pool) {
  const int64_t most = std::min(pool.pages / kFewestPages, kMostTokens / pool.page_size);
  return std::bit_floor(static_cast<uint32_t>(std::max<int64_t>(most, 1)));
}

// An engine's keys need not be random.
uint32_t Scramble(const PageKey& key) {
  uint64_t words[4];
  std::memcpy(words, key.bytes.data(), sizeof words);
  uint64_t mixed = 0;
  for (const uint64_t word : words) mixed = std::rotl((mixed ^ word) * 0x9e3779b97f4a7c15, 32);
  return mixed;
}

}  // namespace

int64_t HitEstimator::ModelPages(const PageIndexOptions& pool) {
  return pool.pages / StrideFor(pool) * 7 / 2;
}

absl::StatusOr<std::unique_ptr<HitEstimator>> HitEstimator::Create(const PageIndexOptions& pool) {
  const int stride = StrideFor(pool);
  const int64_t pages = pool.pages / stride;
  std::vector<PageIndex> models;
  for (const int64_t size : {(pages + 1) / 2, pages, 2 * pages}) {
    KVTIER_ASSIGN_OR_RETURN(PageIndex model,
                            PageIndex::Create({std::min(size, EntryTable::kMaxCapacity),
                                               pool.page_size, pool.eviction}));
    models.push_back(std::move(model));
  }
  return std::unique_ptr<HitEstimator>(new HitEstimator(
      std::move(models), stride, kTurnoversInWindow * std::max(pool.pages, kFewestPages)));
}

void HitEstimator::Add(absl::Span<const PageKey> request) {
  std::vector<PageKey> sample;
  for (const PageKey& key : request) {
    if (Scramble(key) <= UINT32_MAX / stride_) sample.push_back(key);
  }
  const MutexLock lock(mutex_);
  keys_ += request.size();
  for (int i = 0; i < kSizes && !sample.empty(); ++i) {
    misses_[i] += stride_ * (std::ssize(sample) - models_[i].Lookup(sample));
    // A key that is listed twice leaves the model as it is.
    if (const absl::StatusOr<Reservation> fresh = models_[i].Reserve(sample); fresh.ok()) {
      models_[i].Publish(fresh->keys).IgnoreError();
      models_[i].Touch(sample);
    }
  }
  if (keys_ < window_) return;
  keys_ /= 2;
  for (double& misses : misses_) misses /= 2;
}

std::optional<HitRatioEstimate> HitEstimator::estimate() const {
  const MutexLock lock(mutex_);
  if (keys_ == 0) return std::nullopt;
  const auto hit_ratio = [keys = keys_](double misses) {
    return std::max(0.0, (keys - misses) / keys);
  };
  return HitRatioEstimate{hit_ratio(misses_[0]), hit_ratio(misses_[1]), hit_ratio(misses_[2])};
}

}  // namespace kvtier::internal
