#include "cache/running_prompts.h"

#include <algorithm>
#include <vector>

namespace kvtier::internal {

// The result does not depend on the order of the set.
int64_t RunningPrompts::Await(absl::Span<const PageKey> keys, int64_t cached, int64_t generation) {
  int64_t longest = cached;
  std::vector<Request*> leaders;
  for (Request* request : requests_) {
    const auto prompt = request->keys().first(request->prompt_tokens() / request->page_size());
    const auto shared = keys.subspan(0, prompt.size());
    if (request->generation() != generation || request->full_pages() >= std::ssize(shared))
      continue;
    // A key stands for all before it.
    const auto agrees = [&](const PageKey& key) { return key == prompt[&key - keys.data()]; };
    const int64_t common = std::ranges::partition_point(shared, agrees) - shared.begin();
    if (common <= std::max(cached, request->full_pages()) || common < longest) continue;
    if (common > longest) leaders.clear();
    longest = common;
    leaders.push_back(request);
  }
  for (Request* leader : leaders) leader->AddResumePoint({longest, /*is_shared=*/true});
  return longest;
}

}  // namespace kvtier::internal
