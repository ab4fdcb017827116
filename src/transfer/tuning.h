#pragma once

#include <cstdint>

#include "kvtier/types.h"

// The planner's crossover points and the lanes' sizes.
namespace kvtier::internal {

inline constexpr int64_t kStages = 2;
inline constexpr int64_t kDirectStepBytes = 14 * kMiB;
inline constexpr int64_t kMappedStepBytes = 256 * kMiB;
inline constexpr int64_t kMinCopyBytes = 2 * kMiB;
inline constexpr int64_t kMinCopyRowBytes = 16 * kKiB;
inline constexpr int64_t kFewCopies = 4;
inline constexpr int64_t kMinMappedPieceBytes = 4 * kKiB;
inline constexpr int64_t kMinGroupBytes = 4 * kMiB;
inline constexpr int64_t kMaxGroupShare = 8;
inline constexpr int64_t kMaxCommands = 1500;
inline constexpr int64_t kMappedBlocks = 4;
inline constexpr int64_t kStagedBlocks = 32;

}  // namespace kvtier::internal
