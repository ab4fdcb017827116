#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "transfer/plan.h"
#include "transfer/transfer_request.h"

namespace kvtier::internal {

// The copies that a group of layers would take on one path, judged by a run of the mean length.
struct Estimate {
  int64_t copies = 0;
  int64_t mean_copy_bytes = 0;
  // The shortest piece that is contiguous in host memory.
  int64_t piece_bytes = 0;
};

// Turns groups of layers into bursts, for one pair of lists on one path. Its *unit* is what the
// copy engine counts in: pages where a page is one piece, otherwise tokens.
class Route {
 public:
  // The arguments outlive the route, and the lists suit the path. A burst moves at most
  // `burst_bytes`. There is no route if the copy engine would meet more than `max_runs` runs.
  static std::optional<Route> Make(const Topology& topology, const CheckedLists& lists,
                                   Direction direction, CopyPath path, int64_t burst_bytes,
                                   int64_t max_runs);

  Estimate EstimateFor(LayerRange layers) const;
  void AddBursts(LayerRange layers, Plan& plan) const;

 private:
  // Units that are neighbours in the host pool, and on the direct path in the device pool too.
  struct Run {
    int32_t first_unit = 0;  // counted along the lists
    int32_t units = 0;
    int32_t host_slot = 0;
    int32_t device_slot = 0;
  };

  // Planes whose units one copy can take together, because they are neighbours in host memory.
  struct Band {
    absl::Span<const PlanePair* const> planes;
    int64_t unit_bytes = 0;
  };

  // The bands that share bursts, and the range of bytes of each unit that those bursts move: all of
  // it, unless a single plane's unit is more than a burst holds.
  struct Bundle {
    std::vector<Band> bands;
    int64_t unit_bytes = 0;
    // `unit_bytes` cross the link. These two count on the device.
    int64_t unpacked_bytes = 0;
    int64_t column = 0;
    int64_t units_per_burst = 0;
  };

  Route(const Topology& topology, const CheckedLists& lists, Direction direction, CopyPath path,
        int64_t burst_bytes, int64_t max_runs);

  // Stops once it has more than `max_runs`.
  void ListRuns(int64_t max_runs);
  int64_t BytesOf(const PlanePair& plane, int tokens) const;
  int64_t UnpackedBytesOf(const PlanePair& plane, int tokens) const;
  int64_t UnitStride(const StripSide& side) const;
  void AddColumns(const PlanePair* const& plane, std::vector<Bundle>& bundles) const;
  bool Continues(const Band& band, const PlanePair& plane) const;
  std::vector<const PlanePair*> PlanesOf(LayerRange layers) const;
  std::vector<Bundle> BundlesOf(const std::vector<const PlanePair*>& planes) const;
  std::vector<Launch> AddStrips(const Bundle& bundle, std::vector<Strip>& strips) const;
  // `run` starts at unit `staged_unit` of the burst.
  void AppendCopies(const Bundle& bundle, const Run& run, int64_t staged_unit,
                    std::vector<DmaCopy>& copies) const;

  const Topology& topology_;
  const CheckedLists& lists_;
  const Direction direction_;
  const CopyPath path_;
  const int64_t burst_bytes_;
  int item_tokens_ = 1;  // what the kernel counts in
  int unit_tokens_ = 1;
  int64_t units_ = 0;
  std::vector<Run> runs_;  // none on the mapped path
};

}  // namespace kvtier::internal
