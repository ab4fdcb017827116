#include "replay/conversations.h"

#include <algorithm>
#include <vector>

#include "replay/mix.h"

namespace kvtier::tools::replay {
namespace {

// One conversation may part from itself once at a place, by a retry or an edit. A prefix that goes
// on in more ways is a common one, such as a system prompt.
constexpr int64_t kMostBranches = 2;

}  // namespace

int64_t Conversations::Of(const Request& request) {
  if (request.conversation) {
    count_ = std::max(count_, *request.conversation + 1);
    return *request.conversation;
  }
  std::vector<uint64_t> hashes;
  uint64_t hash = 0;
  for (int64_t end = block_tokens_; end <= request.prompt_tokens; end += block_tokens_) {
    for (int64_t i = end - block_tokens_; i < end; ++i) hash = Mix(hash ^ request.tokens[i]);
    hashes.push_back(hash);
  }
  const auto unseen =
      std::ranges::find_if(hashes, [&](uint64_t each) { return !prefixes_.contains(each); });

  int64_t conversation = count_;
  if (unseen != hashes.begin()) {
    Prefix& longest = prefixes_[*(unseen - 1)];
    if (longest.branches < kMostBranches) conversation = longest.conversation;
    longest.branches += unseen != hashes.end();
  }
  count_ = std::max(count_, conversation + 1);
  for (auto next = unseen; next != hashes.end(); ++next) {
    prefixes_[*next] = {.conversation = conversation, .branches = next + 1 != hashes.end()};
  }
  return conversation;
}

}  // namespace kvtier::tools::replay
