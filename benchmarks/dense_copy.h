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
};

cudaError_t Launch(const DenseCopy& copy, cudaStream_t stream);

}  // namespace kvtier::bench
