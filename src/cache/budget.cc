// Divides memory among layer groups.

#include <algorithm>
#include <vector>

#include "cache/request.h"
#include "core/arithmetic.h"
#include "core/status.h"
#include "host_pool/host_layout.h"
#include "kvtier/model_geometry.h"

namespace kvtier {
namespace {

using internal::CheckRange;
using internal::DivideUp;

constexpr int64_t kMaxBudgetBytes = int64_t{1} << 50;
// The state that a step reads, the one that it writes, and a snapshot.
constexpr int64_t kStatesOnDevice = 3;
// The ends of a prompt and of its reply.
constexpr int64_t kResumePoints = 2;

// What one group asks of one tier, in pages.
struct Demand {
  int64_t page_bytes;
  int64_t per_sequence;
  // Beside those of the sequences.
  int64_t fixed = 0;
};
using DemandOf = Demand (*)(const LayerGroup& group, int64_t sequence_pages, int64_t step_pages);

Demand OnDevice(const LayerGroup& group, int64_t sequence_pages, int64_t step_pages) {
  const int64_t bytes = group.geometry.page_bytes();
  if (group.kind == GroupKind::kFull) return {bytes, sequence_pages};
  if (group.kind == GroupKind::kRecurrent) return {bytes, kStatesOnDevice};
  // A running window starts and ends within a page.
  const int64_t running = std::min(sequence_pages, group.hit_pages() + 2);
  return {bytes, running, std::min(step_pages, sequence_pages - running)};
}

Demand OnHost(const LayerGroup& group, int64_t sequence_pages, int64_t /*step_pages*/) {
  const int64_t bytes = internal::PaddedPageBytes(HostLayout::kPageMajor, group.geometry);
  if (group.kind == GroupKind::kFull) return {bytes, sequence_pages};
  return {bytes, std::min(sequence_pages, kResumePoints * group.hit_pages())};
}

// The last value from `fits` up to `too_much` for which `holds` does.
template <typename Holds>
double Bisect(double fits, double too_much, Holds holds) {
  for (int i = 0; i < 128; ++i) {
    const double middle = (fits + too_much) / 2;
    (holds(middle) ? fits : too_much) = middle;
  }
  return fits;
}

// Gives each group its pages for as many sequences as fit, which need be no whole number, or else
// for the longest one that fits.
absl::StatusOr<std::vector<int64_t>> Divide(const char* name, int64_t bytes,
                                            absl::Span<const LayerGroup> groups,
                                            const Budget& budget, DemandOf demand_of) {
  KVTIER_RETURN_IF_ERROR(CheckRange(name, bytes, 0, kMaxBudgetBytes));
  std::vector<int64_t> pages(groups.size());
  if (bytes == 0) return pages;
  const int64_t page_size = groups.front().geometry.page_size();
  const auto cost_of = [&](double sequences, int64_t sequence_pages) {
    double cost = 0;
    for (size_t i = 0; i < groups.size(); ++i) {
      const Demand demand =
          demand_of(groups[i], sequence_pages, DivideUp(budget.step_tokens, page_size));
      pages[i] = std::min<double>(sequences * demand.per_sequence + demand.fixed, bytes + 1);
      cost += static_cast<double>(pages[i]) * demand.page_bytes;
    }
    return cost;
  };
  if (cost_of(1, 1) > bytes) {
    int64_t least = 0;
    for (const LayerGroup& group : groups) {
      const Demand demand = demand_of(group, 1, 1);
      least += demand.per_sequence * demand.page_bytes;
    }
    return internal::InvalidArgument(name, " is ", bytes, "; these groups need at least ", least);
  }
  const auto length = static_cast<int64_t>(
      Bisect(1, DivideUp(budget.sequence_tokens, page_size) + 0.5,
             [&](double tried) { return cost_of(1.0, static_cast<int64_t>(tried)) <= bytes; }));
  const double sequences =
      Bisect(1, bytes + 1, [&](double tried) { return cost_of(tried, length) <= bytes; });
  // What is left over of a large page goes to the first group that can use it.
  auto left = static_cast<int64_t>(bytes - cost_of(sequences, length));
  for (size_t i = 0; i < groups.size(); ++i) {
    const int64_t page_bytes = demand_of(groups[i], 1, 1).page_bytes;
    pages[i] += left / page_bytes;
    left %= page_bytes;
  }
  return pages;
}

}  // namespace

absl::StatusOr<std::vector<GroupPages>> ModelGeometry::Split(const Budget& budget) const {
  KVTIER_RETURN_IF_ERROR(
      CheckRange("sequence_tokens", budget.sequence_tokens, 1, internal::kMaxTokens));
  KVTIER_RETURN_IF_ERROR(CheckRange("step_tokens", budget.step_tokens, 1, internal::kMaxTokens));
  KVTIER_ASSIGN_OR_RETURN(const auto device,
                          Divide("device_bytes", budget.device_bytes, groups_, budget, OnDevice));
  KVTIER_ASSIGN_OR_RETURN(const auto host,
                          Divide("host_bytes", budget.host_bytes, groups_, budget, OnHost));
  std::vector<GroupPages> pages(groups_.size());
  for (size_t i = 0; i < pages.size(); ++i) pages[i] = {device[i], host[i]};
  return pages;
}

}  // namespace kvtier
