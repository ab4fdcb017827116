#pragma once

#include "runtime/move.h"

namespace kvtier::internal {

// For a move with `args.packed`.
void RunPackedMove(const MoveArgs& args);

}  // namespace kvtier::internal
