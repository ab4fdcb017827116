#include "kvtier/prefetch.h"

#include "cache/prefetch_state.h"

namespace kvtier {

bool Prefetch::done() const { return !impl_ || impl_->done(); }

absl::Status Prefetch::Await(absl::Duration timeout) const {
  return impl_ ? impl_->Await(timeout) : absl::OkStatus();
}

void Prefetch::Expedite() const {
  if (impl_) impl_->Expedite();
}

absl::StatusOr<Prefix> Prefetch::Take(absl::Duration timeout) const {
  if (!impl_) return absl::FailedPreconditionError("the handle is empty");
  return impl_->Take(timeout);
}

}  // namespace kvtier
