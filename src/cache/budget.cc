// Divides memory among layer groups.

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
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
  int64_t least;
  int64_t per_sequence;
  // Beside those of the sequences.
  int64_t fixed = 0;
};

Demand OnDevice(const LayerGroup& group, const Budget& budget) {
  const int64_t bytes = group.geometry.page_bytes();
  const int64_t whole = DivideUp(budget.sequence_tokens, group.geometry.page_size());
  if (group.kind == GroupKind::kFull) return {bytes, 1, whole};
  if (group.kind == GroupKind::kRecurrent) return {bytes, kStatesOnDevice, kStatesOnDevice};
  const int64_t running = group.hit_pages() + 2;
  const int64_t step = DivideUp(budget.step_tokens, group.geometry.page_size());
  if (running >= whole) return {bytes, 1, whole};
  return {bytes, std::min(whole, running + step), running, step};
}

Demand OnHost(const LayerGroup& group, const Budget& budget) {
  const int64_t bytes = internal::PaddedPageBytes(HostLayout::kPageMajor, group.geometry);
  const int64_t whole = DivideUp(budget.sequence_tokens, group.geometry.page_size());
  if (group.kind == GroupKind::kFull) return {bytes, 1, whole};
  if (group.kind == GroupKind::kRecurrent) return {bytes, 1, kResumePoints};
  if (group.hit_pages() >= whole) return {bytes, 1, whole};
  return {bytes, group.hit_pages() + 1, std::min(whole, kResumePoints * group.hit_pages())};
}

// Gives each demand its pages for as many sequences as fit, which need be no whole number.
absl::StatusOr<std::vector<int64_t>> Divide(const char* name, int64_t bytes,
                                            absl::Span<const Demand> demands) {
  KVTIER_RETURN_IF_ERROR(CheckRange(name, bytes, 0, kMaxBudgetBytes));
  std::vector<int64_t> pages(demands.size());
  if (bytes == 0) return pages;
  const auto cost_of = [&](double sequences) {
    double cost = 0;
    for (size_t i = 0; i < demands.size(); ++i) {
      const Demand& demand = demands[i];
      const double wanted = sequences * demand.per_sequence + std::min(sequences, 1.0) * demand.fixed;
      pages[i] = std::max<int64_t>(demand.least, std::min<double>(wanted, bytes + 1));
      cost += static_cast<double>(pages[i]) * demand.page_bytes;
    }
    return cost;
  };
  if (const double least = cost_of(0); least > bytes) {
    return internal::InvalidArgument(name, " is ", bytes, "; these groups need at least ",
                                     absl::StrFormat("%.0f", least));
  }
  double fits = 0;
  double too_many = bytes + 1;
  for (int i = 0; i < 128; ++i) {
    const double middle = (fits + too_many) / 2;
    (cost_of(middle) <= bytes ? fits : too_many) = middle;
  }
  // What is left over of a large page goes to the first group that can use it.
  auto left = static_cast<int64_t>(bytes - cost_of(fits));
  for (size_t i = 0; i < demands.size(); ++i) {
    pages[i] += left / demands[i].page_bytes;
    left %= demands[i].page_bytes;
  }
  return pages;
}

}  // namespace

absl::StatusOr<std::vector<GroupPages>> ModelGeometry::Split(const Budget& budget) const {
  KVTIER_RETURN_IF_ERROR(
      CheckRange("sequence_tokens", budget.sequence_tokens, 1, internal::kMaxTokens));
  KVTIER_RETURN_IF_ERROR(CheckRange("step_tokens", budget.step_tokens, 1, internal::kMaxTokens));
  std::vector<Demand> on_device;
  std::vector<Demand> on_host;
  for (const LayerGroup& group : groups_) {
    on_device.push_back(OnDevice(group, budget));
    on_host.push_back(OnHost(group, budget));
  }
  KVTIER_ASSIGN_OR_RETURN(const auto device, Divide("device_bytes", budget.device_bytes, on_device));
  KVTIER_ASSIGN_OR_RETURN(const auto host, Divide("host_bytes", budget.host_bytes, on_host));
  std::vector<GroupPages> pages(groups_.size());
  for (size_t i = 0; i < pages.size(); ++i) pages[i] = {device[i], host[i]};
  return pages;
}

}  // namespace kvtier
