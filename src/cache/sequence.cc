#include "kvtier/sequence.h"

#include "cache/sequence_state.h"
#include "core/status.h"

namespace kvtier {
namespace {

using internal::SequenceState;

absl::Status Empty() { return absl::FailedPreconditionError("the handle is empty"); }

template <typename Value>
Value Read(const std::shared_ptr<SequenceState>& state, Value SequenceState::*member) {
  if (!state) return {};
  const std::lock_guard lock(state->cache->mutex);
  return (*state).*member;
}

}  // namespace

Hit Prefix::hit() const { return Read(impl_, &SequenceState::hit); }

absl::Status Prefix::Truncate(int64_t tokens) const {
  if (!impl_) return Empty();
  if (tokens < 0)
    return internal::InvalidArgument("tokens is ", tokens, "; it must not be negative");
  const std::lock_guard lock(impl_->cache->mutex);
  impl_->CutMatch(tokens / impl_->cache->page_size);
  internal::MergeDuplicates(*impl_->cache);
  return absl::OkStatus();
}

Hit Sequence::hit() const { return Read(impl_, &SequenceState::hit); }
int64_t Sequence::computed_tokens() const { return Read(impl_, &SequenceState::computed); }
std::vector<PageId> Sequence::pages() const { return Read(impl_, &SequenceState::pages); }
absl::Status Sequence::status() const { return impl_ ? impl_->cache->monitor->status() : Empty(); }

int64_t Sequence::known_tokens() const {
  if (!impl_) return 0;
  const std::lock_guard lock(impl_->cache->mutex);
  return std::ssize(impl_->tokens);
}

absl::Status Sequence::Append(absl::Span<const Token> tokens) const {
  if (!impl_) return Empty();
  const std::lock_guard lock(impl_->cache->mutex);
  return impl_->Append(tokens);
}

absl::Status Sequence::Truncate(int64_t tokens) const {
  if (!impl_) return Empty();
  const std::lock_guard lock(impl_->cache->mutex);
  return impl_->Truncate(tokens);
}

absl::StatusOr<Sequence> Sequence::Fork() const {
  if (!impl_) return Empty();
  std::shared_ptr<SequenceState> child;  // outlives the lock
  const std::lock_guard lock(impl_->cache->mutex);
  child = std::make_shared<SequenceState>(impl_->cache, impl_->scope);
  KVTIER_RETURN_IF_ERROR(impl_->ForkInto(*child));
  return Sequence(child);
}

absl::Status Sequence::Suspend() const {
  if (!impl_) return Empty();
  const std::lock_guard lock(impl_->cache->mutex);
  return impl_->Suspend();
}

}  // namespace kvtier
