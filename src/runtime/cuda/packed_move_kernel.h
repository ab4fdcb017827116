#pragma once

#include <cuda_runtime_api.h>

#include "runtime/move.h"

namespace kvtier::internal {

// As in move_kernel.h, for a move with `args.packed`.
cudaError_t LoadPackedMoveKernels();
cudaError_t LaunchPackedMove(const MoveArgs& args, cudaStream_t stream);

}  // namespace kvtier::internal
