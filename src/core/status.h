#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define KVTIER_RETURN_IF_ERROR(expression)                                    \
  do {                                                                        \
    if (::absl::Status status_ = (expression); !status_.ok()) return status_; \
  } while (false)

#define KVTIER_JOIN_TOKENS(a, b) a##b
#define KVTIER_UNIQUE_NAME(a, b) KVTIER_JOIN_TOKENS(a, b)

// `target` may be a declaration.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define KVTIER_ASSIGN_OR_RETURN(target, ...) \
  KVTIER_ASSIGN_OR_RETURN_VIA(KVTIER_UNIQUE_NAME(result_, __LINE__), target, __VA_ARGS__)
#define KVTIER_ASSIGN_OR_RETURN_VIA(result, target, ...) \
  auto result = (__VA_ARGS__);                           \
  if (!result.ok()) return std::move(result).status();   \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

namespace kvtier::internal {

template <typename... Parts>
absl::Status InvalidArgument(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// For a status that another thread keeps. A plain copy would share its count of owners, which a
// system's Abseil lowers out of ThreadSanitizer's sight, so that it reports a race.
inline absl::Status Unshared(const absl::Status& status) {
  return {status.code(), status.message()};
}

// OK if `low <= value <= high`; otherwise names the argument, its value and what was allowed.
inline absl::Status CheckRange(absl::string_view name, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return InvalidArgument(name, " is ", value, "; it must be from ", low, " to ", high);
}

}  // namespace kvtier::internal
