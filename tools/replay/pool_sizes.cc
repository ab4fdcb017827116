#include "replay/pool_sizes.h"

#include <algorithm>

#include "common/errors.h"

namespace kvtier::tools::replay {
namespace {

absl::StatusOr<std::vector<int64_t>> Divide(const Model& model, bool on_device, int64_t pages,
                                            int64_t sequence_tokens) {
  const absl::Span<const LayerGroup> groups = model.geometry.groups();
  std::vector<int64_t> shares(groups.size(), pages);
  if (groups.size() == 1) return shares;
  if (pages > kMostDividedBytes / model.page_bytes()) {
    return BadInput(pages, " pages are more than any machine has");
  }
  Budget budget{.sequence_tokens = sequence_tokens};
  (on_device ? budget.device_bytes : budget.host_bytes) = pages * model.page_bytes();
  const absl::StatusOr<std::vector<GroupPages>> split = model.geometry.Split(budget);
  const auto share_of = [&](size_t group) {
    return on_device ? (*split)[group].device : (*split)[group].host;
  };
  // A pool that is small beside the windows does better to keep every layer whole.
  if (model.state_bytes() == 0 && (!split.ok() || share_of(0) < pages)) return shares;
  RETURN_IF_ERROR(split.status());
  for (size_t group = 0; group < shares.size(); ++group) shares[group] = share_of(group);
  return shares;
}

}  // namespace

absl::StatusOr<int64_t> SequenceTokens(const Options& options, const Model& model,
                                       Workload& workload) {
  if (model.geometry.groups().size() == 1) return 0;
  if (options.sequence_tokens) return *options.sequence_tokens;
  return workload.TypicalTokens();
}

// By default, room for the longest prompts of real traces, or for few enough chats that both tiers
// get hits. A large model gets less, but always room for one chat.
absl::StatusOr<int64_t> DevicePages(const Options& options, const Model& model) {
  if (options.device_size.given()) {
    return At("--device-size", options.device_size.InPages(model.page_bytes()));
  }
  const int64_t page_size = model.geometry.page_size();
  const auto pages_for = [&](int64_t tokens) { return (tokens + page_size - 1) / page_size; };
  const int64_t wanted = pages_for(options.workload.trace.empty() ? 8 * kChatTokens : 256 << 10);
  const int64_t least = model.page_bytes() == model.state_bytes() ? 0 : pages_for(kChatTokens);
  const int64_t states = kStatesOfARequest * model.state_bytes();
  return std::clamp(kGiB / model.page_bytes(), least, wanted) +
         (states + model.page_bytes() - 1) / model.page_bytes();
}

absl::StatusOr<std::vector<int64_t>> DivideDevice(const Options& options, const Model& model,
                                                  int64_t pages, int64_t sequence_tokens) {
  const size_t groups = model.geometry.groups().size();
  if (options.device_size.pages == 0 || model.state_bytes() == 0 || groups == 1) {
    return Divide(model, /*on_device=*/true, pages, sequence_tokens);
  }
  // A count of pages promises room for their tokens, so the states come on top.
  const int64_t sequence_pages = std::max<int64_t>(sequence_tokens / model.geometry.page_size(), 1);
  std::vector<int64_t> shares(groups, pages);
  shares.back() =
      kStatesOfARequest * std::clamp<int64_t>(pages / sequence_pages, 1, options.concurrency);
  return shares;
}

absl::StatusOr<std::vector<int64_t>> DivideHost(const Model& model, int64_t pages,
                                                int64_t sequence_tokens) {
  return Divide(model, /*on_device=*/false, pages, sequence_tokens);
}

}  // namespace kvtier::tools::replay
