#pragma once

#include "runtime/move.h"

namespace kvtier::internal {

// Carries out `args` on the calling thread.
void RunMove(const MoveArgs& args);

}  // namespace kvtier::internal
