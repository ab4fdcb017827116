#include "kvtier/sequence.h"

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
    return {};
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

Hit Sequence::hit() const { return Locked(impl_, std::mem_fn(&LiveRequest::hit)); }

int64_t Sequence::computed_tokens() const {
  return Locked(impl_, [](LiveRequest& live) { return live.request().computed(); });
}

int64_t Sequence::known_tokens() const {
  return Locked(impl_, [](LiveRequest& live) { return live.request().known_tokens(); });
}

std::vector<PageId> Sequence::pages() const {
  return Locked(impl_, [](LiveRequest& live) {
    return std::vector(live.table().pages().begin(), live.table().pages().end());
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
