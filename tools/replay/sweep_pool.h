#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvtier/model_geometry.h"
#include "kvtier/page_index.h"

namespace kvtier::tools::replay {

// A host tier without its bytes: a PageIndex for each layer group. Like KvCache, it keeps windows
// and snapshots only where a later request may resume.
class SweepPool {
 public:
  // `model` must outlive the pool. `pages` has each group's, or only zeros.
  static absl::StatusOr<SweepPool> Create(const ModelGeometry& model,
                                          absl::Span<const int64_t> pages, EvictionPolicy eviction);

  // Serves one request, and returns its hit in pages, which is at most `matchable`.
  absl::StatusOr<int64_t> Play(absl::Span<const PageKey> keys, int64_t matchable);

 private:
  struct Group {
    const LayerGroup* layers;
    PageIndex index;

    bool is_full() const { return layers->kind == GroupKind::kFull; }
    // Those that a hit of `end` pages needs.
    absl::Span<const PageKey> Needed(absl::Span<const PageKey> keys, int64_t end) const;
  };

  SweepPool() = default;

  int64_t LongestHit(absl::Span<const PageKey> keys, int64_t limit) const;
  static absl::Status KeepAll(const Group& group, absl::Span<const PageKey> keys);
  static absl::Status KeepEnds(const Group& group, absl::Span<const PageKey> keys, int64_t hit,
                               absl::Span<const int64_t> ends);

  std::vector<Group> groups_;
};

}  // namespace kvtier::tools::replay
