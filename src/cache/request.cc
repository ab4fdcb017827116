#include "cache/request.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "core/status.h"

namespace kvtier::internal {

Request::Request(absl::Span<const Token> tokens, RequestScope scope, const KeyVersion& version,
                 std::vector<PageKey> keys, int64_t page_size)
    : scope_(std::move(scope)),
      page_size_(page_size),
      version_(version),
      tokens_(tokens.begin(), tokens.end()),
      keys_(std::move(keys)) {
  assert(std::ssize(keys_) == known_tokens() / page_size_);
}

absl::Status Request::Append(absl::Span<const Token> more) {
  const int64_t before = known_tokens();
  KVTIER_RETURN_IF_ERROR(CheckRange("the number of tokens", more.size(), 0, kMaxTokens - before));
  tokens_.insert(tokens_.end(), more.begin(), more.end());
  if (known_tokens() < (std::ssize(keys_) + 1) * page_size_) return absl::OkStatus();
  absl::Status status = version_.hasher.Extend(tokens_, scope_, keys_);
  if (!status.ok()) {
    tokens_.resize(before);
    keys_.resize(before / page_size_);
  }
  return status;
}

absl::Status Request::Rekey(const KeyVersion& version) {
  KVTIER_ASSIGN_OR_RETURN(keys_, version.hasher.Keys(tokens_, scope_));
  version_ = version;
  return absl::OkStatus();
}

void Request::Truncate(int64_t length) {
  tokens_.resize(std::min(length, known_tokens()));
  keys_.resize(known_tokens() / page_size_);
  SetComputed(std::min(length, computed_));
}

}  // namespace kvtier::internal
