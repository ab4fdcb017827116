#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace kvtier::bench {

// The cache kernels' baseline: two strided tensors copied to two dense ones, with no slot list.
// Everything is a multiple of 16 bytes, and the second's rows are no wider than the first's.
struct DenseCopy {
  const std::byte* sources[2];
  std::byte* destinations[2];
  int row_bytes[2];
  int source_stride;
  int rows;
  // Writes only the odd bytes, and so moves as many as a conversion from 16 bits to 8.
  bool narrow = false;
};

// Whether a launch may start while the kernel before it is ending. The cache kernels' launches do,
// on the same conditions.
bool CanOverlapLaunches();

cudaError_t Launch(const DenseCopy& copy, bool overlap, cudaStream_t stream);

}  // namespace kvtier::bench
