#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "core/arithmetic.h"
#include "kvtier/page_hasher.h"

namespace kvtier::internal {

inline constexpr int64_t kMaxTokens = int64_t{1} << 30;

// How keys are derived under one weights version, and the tiers' generation for them.
struct KeyVersion {
  PageHasher hasher;
  int64_t generation = 0;
};

// A page boundary where a later request may resume, so that a window or a snapshot is worth
// keeping.
struct ResumePoint {
  int64_t pages = 0;
  // Another request has come this far too.
  bool is_shared = false;
};

// A request's tokens, their keys, and how far it is computed. It knows no page. It has one key for
// each full page of its tokens, and may be computed past them. Its owner's lock guards it.
class Request {
 public:
  // `keys` are those of `tokens` under `version`.
  Request(absl::Span<const Token> tokens, RequestScope scope, const KeyVersion& version,
          std::vector<PageKey> keys, int64_t page_size);

  int64_t generation() const { return version_.generation; }
  absl::Span<const PageKey> keys() const { return keys_; }
  int64_t known_tokens() const { return std::ssize(tokens_); }
  int64_t computed() const { return computed_; }
  int64_t page_size() const { return page_size_; }

  // The pages that `tokens` take, the last one perhaps in part.
  int64_t PagesFor(int64_t tokens) const { return DivideUp(tokens, page_size_); }
  // Of the computed tokens: the pages that they fill, and those that they take.
  int64_t full_pages() const { return full_pages_; }
  int64_t used_pages() const { return used_pages_; }
  bool ends_within_a_page() const { return used_pages_ > full_pages_; }
  // The pages that `tokens` more would add. Most decode steps add none, and divide nothing.
  int64_t FreshPagesFor(int64_t tokens) const {
    const int64_t room = used_pages_ * page_size_ - computed_;
    return tokens <= room ? 0 : PagesFor(tokens - room);
  }
  // The pages that can be hits and leave a token to compute.
  int64_t matchable_pages() const { return (known_tokens() - 1) / page_size_; }

  // How many of its tokens it began with.
  int64_t prompt_tokens() const { return prompt_tokens_; }
  // Ascending, and within its keys.
  absl::Span<const ResumePoint> resume_points() const { return resume_points_; }
  // The next length at which a step should end to leave a snapshot, or else the known tokens.
  int64_t NextStop() const;

  void AddResumePoint(ResumePoint point);
  void SetComputed(int64_t tokens) {
    computed_ = tokens;
    full_pages_ = tokens / page_size_;
    used_pages_ = full_pages_ + (tokens % page_size_ != 0);
  }
  // An error of these two changes nothing.
  absl::Status Append(absl::Span<const Token> more);
  absl::Status Rekey(const KeyVersion& version);
  // Both forget the tokens from `length` on, and the second also that they were computed.
  void ForgetIds(int64_t length);
  void Truncate(int64_t length);

 private:
  const RequestScope scope_;
  const int64_t page_size_;
  KeyVersion version_;
  std::vector<Token> tokens_;
  std::vector<PageKey> keys_;
  int64_t computed_ = 0;
  int64_t full_pages_ = 0;
  int64_t used_pages_ = 0;
  int64_t prompt_tokens_;
  std::vector<ResumePoint> resume_points_;
};

}  // namespace kvtier::internal
