#include "kvtier/sequence.h"

#include <algorithm>
#include <functional>
#include <type_traits>

#include "cache/live_request.h"
#include "core/status.h"

namespace kvtier {
namespace {

using internal::LiveRequest;
using internal::MutexLock;

absl::Status Empty() { return absl::FailedPreconditionError("the handle is empty"); }

// Runs `call` on a handle's request, under the lock. An empty handle gives an error or a zero.
template <typename Call, typename Result = std::invoke_result_t<Call, LiveRequest&>>
Result Locked(const std::shared_ptr<LiveRequest>& live, Call call) {
  if (!live) {
    if constexpr (std::is_same_v<Result, absl::Status>) return Empty();
    return Result();
  }
  const MutexLock lock(live->cache()->mutex());
  return call(*live);
}

}  // namespace

Hit Prefix::hit() const { return Locked(impl_, std::mem_fn(&LiveRequest::hit)); }

absl::Status Prefix::Truncate(int64_t tokens) const {
  return Locked(impl_, [&](LiveRequest& live) {
    if (tokens < 0) {
      return internal::InvalidArgument("tokens is ", tokens, "; it must not be negative");
    }
    live.CutMatch(tokens / live.request().page_size());
    return absl::OkStatus();
  });
}

absl::StatusOr<int64_t> Prefix::CatchUp() const {
  if (!impl_) return Empty();
  return Locked(impl_, std::mem_fn(&LiveRequest::CatchUp));
}

Hit Sequence::hit() const { return Locked(impl_, std::mem_fn(&LiveRequest::hit)); }

int64_t Sequence::computed_tokens() const {
  return Locked(impl_, [](LiveRequest& live) { return live.request().computed(); });
}

int64_t Sequence::known_tokens() const {
  return Locked(impl_, [](LiveRequest& live) { return live.request().known_tokens(); });
}

int64_t Sequence::next_step_tokens() const {
  return Locked(impl_, [](LiveRequest& live) {
    const internal::Request& request = live.request();
    const int64_t stop =
        live.cache()->Has(GroupKind::kRecurrent) ? request.NextStop() : request.known_tokens();
    return std::max<int64_t>(0, stop - request.computed());
  });
}

bool Sequence::suspended() const { return Locked(impl_, std::mem_fn(&LiveRequest::suspended)); }

std::vector<PageId> Sequence::pages(int group) const {
  return Locked(impl_, [&](LiveRequest& live) {
    const auto groups = live.cache()->model().groups();
    std::vector<PageId> pages;
    if (group < 0 || group >= std::ssize(groups)) return pages;
    const internal::PageRun run = live.table(group).run();
    if (groups[group].kind != GroupKind::kRecurrent) pages.resize(run.first, kNoPage);
    pages.insert(pages.end(), run.pages.begin(), run.pages.end());
    while (!pages.empty() && pages.back() == kNoPage) pages.pop_back();
    return pages;
  });
}

absl::Status Sequence::status() const { return impl_ ? impl_->cache()->link().status() : Empty(); }

absl::Status Sequence::Append(absl::Span<const Token> tokens) const {
  return Locked(impl_, [&](LiveRequest& live) { return live.Append(tokens); });
}

absl::Status Sequence::Truncate(int64_t tokens) const {
  return Locked(impl_, [&](LiveRequest& live) { return live.Truncate(tokens); });
}

absl::StatusOr<Sequence> Sequence::Fork() const {
  if (!impl_) return Empty();
  auto child = std::make_shared<LiveRequest>(impl_->cache());
  KVTIER_RETURN_IF_ERROR(Locked(impl_, [&](LiveRequest& live) { return child->ForkFrom(live); }));
  return Sequence(std::move(child));
}

absl::Status Sequence::Suspend() const { return Locked(impl_, std::mem_fn(&LiveRequest::Suspend)); }

}  // namespace kvtier
