#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

// Numbers and sizes as people type and read them.
namespace kvtier::tools {

// The same from `low` to `high`, or an error that says so.
absl::StatusOr<int64_t> ParseCount(absl::string_view text, int64_t low, int64_t high);

// A size that a pool could have.
absl::StatusOr<int64_t> ParsePoolBytes(absl::string_view text);

// A pool's size. One of the two is set, or neither for the default.
struct PoolSize {
  int64_t pages = 0;
  int64_t bytes = 0;

  bool given() const { return pages > 0 || bytes > 0; }
  // Whole pages, at least one.
  absl::StatusOr<int64_t> InPages(int64_t page_bytes) const;
};

// A bare number counts pages; anything else is a size with a unit.
absl::StatusOr<PoolSize> ParsePoolSize(absl::string_view text);

std::string FormatBytes(double bytes);   // "1.5 GiB"
std::string FormatCount(int64_t count);  // "12,031"
// A user's text may be a store's URL that was typed in the wrong place. This hides its login.
std::string WithoutLogin(absl::string_view text);
// The start of a user's text, in quotes and safe to print.
std::string Excerpt(absl::string_view text);

}  // namespace kvtier::tools
