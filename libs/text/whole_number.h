#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/string_view.h"

namespace kvtier::internal {

// A whole number written as 12, 12.0 or 1.2e1. Refuses a spelling that may have lost digits, and
// "1.000", which is a thousand in much of the world.
inline std::optional<int64_t> ParseWhole(absl::string_view text) {
  // Doubles hold every whole number below this.
  constexpr double kExactLimit = 9007199254740992.0;
  text = absl::StripAsciiWhitespace(text);
  if (int64_t whole = 0; absl::SimpleAtoi(text, &whole)) return whole;
  if (text.find_first_not_of("0123456789+-.eE") != absl::string_view::npos) return std::nullopt;
  if (text.size() <= 7 && absl::EndsWith(text, ".000") && text.front() != '0') return std::nullopt;
  double value = 0;
  if (!absl::SimpleAtod(text, &value) || std::abs(value) >= kExactLimit ||
      value != std::floor(value)) {
    return std::nullopt;
  }
  return static_cast<int64_t>(value);
}

}  // namespace kvtier::internal
