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
      keys_(std::move(keys)),
      prompt_tokens_(known_tokens()) {
  assert(std::ssize(keys_) == known_tokens() / page_size_);
}

int64_t Request::NextStop() const {
  for (const ResumePoint& point : resume_points_) {
    if (point.pages > full_pages_) return point.pages * page_size_;
  }
  return matchable_pages() > full_pages_ ? matchable_pages() * page_size_ : known_tokens();
}

void Request::AddResumePoint(ResumePoint point) {
  assert(point.pages <= std::ssize(keys_));
  if (point.pages == 0) return;
  const auto at = std::ranges::lower_bound(resume_points_, point.pages, {}, &ResumePoint::pages);
  if (at != resume_points_.end() && at->pages == point.pages) {
    at->is_shared |= point.is_shared;
  } else {
    resume_points_.insert(at, point);
  }
}

absl::Status Request::Append(absl::Span<const Token> more) {
  const int64_t before = known_tokens();
  KVTIER_RETURN_IF_ERROR(CheckRange("the number of tokens", more.size(), 0, kMaxTokens - before));
  tokens_.insert(tokens_.end(), more.begin(), more.end());
  if (known_tokens() < (std::ssize(keys_) + 1) * page_size_) return absl::OkStatus();
  absl::Status status = version_.hasher.Extend(tokens_, scope_, keys_);
  if (!status.ok()) ForgetIds(before);
  return status;
}

absl::Status Request::Rekey(const KeyVersion& version) {
  KVTIER_ASSIGN_OR_RETURN(keys_, version.hasher.Keys(tokens_, scope_));
  version_ = version;
  return absl::OkStatus();
}

void Request::ForgetIds(int64_t length) {
  tokens_.resize(std::min(length, known_tokens()));
  keys_.resize(known_tokens() / page_size_);
}

void Request::Truncate(int64_t length) {
  ForgetIds(length);
  SetComputed(std::min(length, computed_));
  prompt_tokens_ = std::min(length, prompt_tokens_);
  std::erase_if(resume_points_,
                [&](const ResumePoint& point) { return point.pages > std::ssize(keys_); });
}

}  // namespace kvtier::internal
