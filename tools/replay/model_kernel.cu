#include <cuda_runtime.h>

#include "replay/model_kernel.h"

namespace kvtier::tools::replay {
namespace {

constexpr int kBlockThreads = 256;

// Threads span a row's chunks in x and rows in y. Blocks span rows in x and planes in y.
__global__ void __launch_bounds__(kBlockThreads)
    StandInAttention(const __grid_constant__ ModelPass pass) {
  const int index = blockIdx.x * blockDim.y + threadIdx.y;
  if (index >= pass.row_count) return;
  const int plane = pass.first_plane + blockIdx.y;
  const PlaneRows rows = pass.planes[plane];
  const TokenRow row = pass.rows != nullptr ? pass.rows[index] : pass.inline_rows[index];

  if (!VisitRow(row, rows, plane, threadIdx.x, blockDim.x) &&
      atomicExch(&pass.wrong_in_step[row.page], pass.step) != pass.step) {
    atomicAdd(&pass.counts->mismatched_pages, 1ULL);
  }
  if (threadIdx.x == 0 && CountsPage(pass, row, plane)) {
    atomicAdd(&pass.counts->verified_pages, 1ULL);
  }
}

const char* Describe(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace

const char* PrepareCudaModel(int ordinal) {
  if (const char* error = Describe(cudaSetDevice(ordinal))) return error;
  cudaFuncAttributes attributes;
  return Describe(cudaFuncGetAttributes(&attributes, StandInAttention));
}

const char* LaunchCudaModel(const ModelPass& pass, int64_t widest_row_bytes, void* stream) {
  unsigned row_threads = 1;
  while (row_threads < 32 && row_threads * 16 < widest_row_bytes) row_threads *= 2;
  const dim3 block(row_threads, kBlockThreads / row_threads);
  const dim3 grid((pass.row_count + block.y - 1) / block.y, pass.plane_count);
  void* arguments[] = {const_cast<ModelPass*>(&pass)};
  return Describe(cudaLaunchKernel(reinterpret_cast<const void*>(StandInAttention), grid, block,
                                   arguments, 0, static_cast<cudaStream_t>(stream)));
}

}  // namespace kvtier::tools::replay
