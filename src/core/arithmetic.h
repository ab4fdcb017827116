#pragma once

#include <cstdint>

namespace kvtier::internal {

// For `value >= 0` and `unit > 0`.
constexpr int64_t DivideUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t RoundUp(int64_t value, int64_t unit) { return DivideUp(value, unit) * unit; }

}  // namespace kvtier::internal
