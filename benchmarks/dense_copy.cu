#include <algorithm>

#include "dense_copy.h"

namespace kvtier::bench {
namespace {

__global__ void DenseCopyKernel(DenseCopy copy) {
  const uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
  const uint32_t column = threadIdx.x * sizeof(uint4);
  if (row >= copy.rows) return;
  const bool both = column < copy.row_bytes[1];
  const uint32_t from = row * copy.source_stride + column;
  const uint4 first = *reinterpret_cast<const uint4*>(copy.sources[0] + from);
  const uint4 second = both ? *reinterpret_cast<const uint4*>(copy.sources[1] + from) : uint4{};
  *reinterpret_cast<uint4*>(copy.destinations[0] + (row * copy.row_bytes[0] + column)) = first;
  if (both) {
    *reinterpret_cast<uint4*>(copy.destinations[1] + (row * copy.row_bytes[1] + column)) = second;
  }
}

}  // namespace

cudaError_t Launch(const DenseCopy& copy, cudaStream_t stream) {
  const int columns = copy.row_bytes[0] / sizeof(uint4);
  const int rows = std::max(256 / columns, 1);
  DenseCopyKernel<<<(copy.rows + rows - 1) / rows, dim3(columns, rows), 0, stream>>>(copy);
  return cudaGetLastError();
}

}  // namespace kvtier::bench
