#pragma once

#include <cuda_runtime_api.h>

#include "runtime/move.h"

namespace kvtier::internal {

// A kernel's first launch waits for every running stream, unless it was loaded before.
cudaError_t LoadMoveKernels();
cudaError_t LaunchMove(const MoveArgs& args, cudaStream_t stream);

}  // namespace kvtier::internal
