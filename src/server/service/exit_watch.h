#pragma once

#include "absl/status/statusor.h"
#include "server/wire/descriptor.h"

namespace kvtier::internal {

// Tells when a client can no longer reach the memory. A closed connection does not prove that: the
// process may go on writing, a child may have inherited the mapping, and a GPU may still be copying
// for a process that is being torn down.
class ExitWatch {
 public:
  // `process` is the client's pidfd, where its kernel has them.
  static absl::StatusOr<ExitWatch> Create(Descriptor process);

  // The descriptor that the client keeps while it has the memory mapped. Call this once.
  Descriptor TakeToken() { return std::move(token_); }
  // False if `stop` rings first. Of a client that cannot have started a copy, the token is enough.
  bool Await(bool may_be_copying, const Bell& stop) const;

 private:
  ExitWatch(Descriptor process, Descriptor own, Descriptor token)
      : process_(std::move(process)), own_(std::move(own)), token_(std::move(token)) {}

  Descriptor process_;
  Descriptor own_;
  Descriptor token_;
};

}  // namespace kvtier::internal
