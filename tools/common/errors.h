#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define RETURN_IF_ERROR(...)                                                   \
  do {                                                                         \
    if (::absl::Status failure = (__VA_ARGS__); !failure.ok()) return failure; \
  } while (false)

// `target` may be a declaration.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, ...) ASSIGN_OR_RETURN_AT(__LINE__, target, __VA_ARGS__)
#define ASSIGN_OR_RETURN_AT(line, ...) ASSIGN_OR_RETURN_NUMBERED(line, __VA_ARGS__)
#define ASSIGN_OR_RETURN_NUMBERED(line, target, ...)      \
  auto outcome##line = (__VA_ARGS__);                     \
  if (!outcome##line.ok()) return outcome##line.status(); \
  target = *std::move(outcome##line)
// NOLINTEND(bugprone-macro-parentheses)

namespace kvtier::tools {

template <typename... Parts>
absl::Status BadInput(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Puts `place`, such as a flag or a file's line, before an error's message.
inline absl::Status At(absl::string_view place, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(place, ": ", status.message())};
}

template <typename T>
absl::StatusOr<T> At(absl::string_view place, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return At(place, result.status());
}

}  // namespace kvtier::tools
