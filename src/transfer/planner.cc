#include "transfer/planner.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "core/arithmetic.h"
#include "transfer/route.h"
#include "transfer/tuning.h"

namespace kvtier::internal {
namespace {

bool KeepsTheLinkBusy(const Estimate& estimate) {
  return estimate.piece_bytes >= kMinCopyRowBytes && estimate.mean_copy_bytes >= kMinCopyBytes;
}

// Of all layers together.
double BytesOf(const Topology& topology, const CheckedLists& lists) {
  double page_bytes = 0;
  for (const PlanePair& plane : topology.planes) page_bytes += plane.page_bytes;
  return page_bytes / topology.page_size * lists.tokens;
}

// The route on `candidate`, if the engine's `path` and the lists allow one.
std::optional<Route> RouteOn(CopyPath candidate, const Topology& topology, Direction direction,
                             const CheckedLists& lists, CopyPath path, int64_t burst_bytes) {
  if ((path != CopyPath::kAuto && path != candidate) ||
      (candidate != CopyPath::kMapped && !lists.host.in_host_memory()) ||
      (candidate == CopyPath::kDirect && (!lists.device.in_host_memory() || topology.packed))) {
    return std::nullopt;
  }
  // With more runs than this the copies would be too short to be chosen, so listing them all would
  // only delay the transfer.
  const int64_t max_runs =
      path == CopyPath::kAuto
          ? std::max<int64_t>(kFewCopies, BytesOf(topology, lists) / kMinCopyBytes)
          : lists.tokens;
  return Route::Make(topology, lists, direction, candidate, burst_bytes, max_runs);
}

class Planner {
 public:
  Planner(const Topology& topology, const TransferRequest& request, const CheckedLists& lists,
          CopyPath path, int64_t stage_bytes)
      : topology_(topology),
        request_(request),
        lists_(lists),
        mapped_(RouteOn(CopyPath::kMapped, topology, request.direction, lists, path,
                        kMappedBurstBytes)),
        staged_(RouteOn(CopyPath::kStaged, topology, request.direction, lists, path, stage_bytes)),
        direct_(RouteOn(CopyPath::kDirect, topology, request.direction, lists, path,
                        kDirectBurstBytes)) {}

  // Groups start small, so that the first layer comes early, and double only as far as their pieces
  // require: the model's last layers cannot start until the whole last group is there.
  Plan Make() const {
    const auto [begin, end] = request_.layers;
    int size = request_.layer_by_layer ? SmallestGroup() : end - begin;
    const int largest = request_.layer_by_layer ? LargestGroup(size) : size;
    Plan plan;
    for (int layer = begin; layer < end;) {
      size = std::clamp(layer - begin, size, largest);
      const int rest = end - layer;
      // The largest groups share the rest evenly. A short last one could need the mapped kernel,
      // which holds up a GEMM that wants the whole card.
      const int count =
          size == largest ? DivideUp(rest, std::max(1, rest / size)) : std::min(size, rest);
      const LayerRange group = {layer, layer + count};
      RouteFor(group).AddBursts(group, plan);
      layer = group.end;
    }
    return plan;
  }

 private:
  LayerRange FirstLayers(int count) const {
    return {request_.layers.begin, std::min(request_.layers.begin + count, request_.layers.end)};
  }

  // Doubles a group's `size` until the mapped kernel's pieces have `piece_bytes`.
  int GrownForTheKernel(int size, int64_t piece_bytes) const {
    if (!mapped_ || FirstLayers(size).end == request_.layers.end) return size;
    // In some layouts more layers make no longer pieces.
    const int64_t wanted = std::min(piece_bytes, mapped_->EstimateFor(request_.layers).piece_bytes);
    while (mapped_->EstimateFor(FirstLayers(size)).piece_bytes < wanted) size *= 2;
    return size;
  }

  int SmallestGroup() const {
    const double layer_bytes = BytesOf(topology_, lists_) / topology_.layers;
    return GrownForTheKernel(
        static_cast<int>(std::clamp<double>(kMinGroupBytes / layer_bytes, 1, topology_.layers)),
        kMinFirstPieceBytes);
  }

  // The smallest group with the widest useful rows, or 0 if no group suits the staged path.
  int LargestStagedGroup(int smallest) const {
    const int layers = request_.layers.end - request_.layers.begin;
    const int64_t wide = topology_.packed ? kWidePackedRowBytes : kWideCopyRowBytes;
    int best = 0;
    int64_t best_row_bytes = 0;
    for (int size = smallest;
         size <= std::max<int>(smallest, layers / kMaxGroupShare) && best_row_bytes < wide;
         size += topology_.packed ? 1 : size) {
      const Estimate estimate = staged_->EstimateFor(FirstLayers(size));
      if (KeepsTheLinkBusy(estimate) && estimate.piece_bytes > best_row_bytes) {
        best = size;
        best_row_bytes = estimate.piece_bytes;
      }
    }
    return best;
  }

  int LargestGroup(int smallest) const {
    if (const int size = staged_ ? LargestStagedGroup(smallest) : 0; size > 0) return size;
    return GrownForTheKernel(smallest, kMinMappedPieceBytes);
  }

  const Route& RouteFor(LayerRange group) const {
    if (!mapped_) return staged_ ? *staged_ : *direct_;
    if (direct_) {
      const Estimate direct = direct_->EstimateFor(group);
      if ((direct.copies <= kFewCopies && direct.piece_bytes >= kMinFewCopiesRowBytes) ||
          (KeepsTheLinkBusy(direct) && direct.mean_copy_bytes >= kDirectBurstBytes / 2)) {
        return *direct_;
      }
    }
    return staged_ && KeepsTheLinkBusy(staged_->EstimateFor(group)) ? *staged_ : *mapped_;
  }

  const Topology& topology_;
  const TransferRequest& request_;
  const CheckedLists& lists_;
  const std::optional<Route> mapped_;
  const std::optional<Route> staged_;
  const std::optional<Route> direct_;
};

// Whole bursts take the link's two streams in turn, so one of them may get most of the copies. A
// burst's launches count there too, as a margin for its events, and all together on one staging
// stream.
bool FitsTheDriversQueues(const Plan& plan) {
  std::array<int64_t, 2> on_link = {};
  int64_t launches = 0;
  int link = 0;
  CopyPath last = CopyPath::kAuto;
  for (const Burst& burst : plan.bursts) {
    if (ChangesLink(std::exchange(last, burst.path), burst.path)) link = 1 - link;
    on_link[link] += std::ssize(burst.copies) + std::ssize(burst.launches);
    launches += std::ssize(burst.launches);
  }
  return std::max({on_link[0], on_link[1], launches}) <= kMaxStreamCommands;
}

}  // namespace

Plan MakePlan(const Topology& topology, const TransferRequest& request, const CheckedLists& lists,
              CopyPath path, int64_t stage_bytes) {
  if (path != CopyPath::kAuto || topology.has_copy_engine) {
    Plan plan = Planner(topology, request, lists, path, stage_bytes).Make();
    if (path != CopyPath::kAuto || FitsTheDriversQueues(plan)) return plan;
  }
  return Planner(topology, request, lists, CopyPath::kMapped, stage_bytes).Make();
}

}  // namespace kvtier::internal
