#include <algorithm>

#include "runtime/cuda/move_kernel.h"

namespace kvtier::internal {
namespace {

// Few large blocks with many loads in flight: each block takes a multiprocessor from the model.
constexpr uint32_t kThreads = 1024;
// A team of threads moves one tile of a fragment, and finds its addresses once. With 16-byte words,
// each of its accesses is a whole line of 128 bytes.
constexpr uint32_t kTeam = 8;
constexpr uint32_t kWordsPerThread = 4;
constexpr uint32_t kTileWords = kTeam * kWordsPerThread;
constexpr uint32_t kTeamsPerBlock = kThreads / kTeam;

struct MoveShape {
  uint32_t tiles;
  uint32_t words_per_fragment;
  Divisor tiles_per_fragment;
  Divisor inner_count;  // strips or items, whichever are neighbours in host memory
  Divisor page_size;
};

// Tiles are numbered in the order of host memory. Streaming loads and stores keep the model's data
// in L2.
template <typename Word>
__global__ void __launch_bounds__(kThreads)
    MoveKernel(const __grid_constant__ MoveArgs args, const __grid_constant__ MoveShape shape) {
  for (uint32_t tile = blockIdx.x * kTeamsPerBlock + threadIdx.x / kTeam; tile < shape.tiles;
       tile += gridDim.x * kTeamsPerBlock) {
    const uint32_t index = shape.tiles_per_fragment.Divide(tile);
    const uint32_t outer = shape.inner_count.Divide(index);
    const uint32_t inner = index - outer * shape.inner_count.value();
    const Fragment fragment = FindFragment(args, args.strips_adjacent ? inner : outer,
                                           args.strips_adjacent ? outer : inner, shape.page_size);
    if (fragment.source == 0) continue;
    const uint32_t first =
        (tile - index * shape.tiles_per_fragment.value()) * kTileWords + threadIdx.x % kTeam;
    const Word* source = reinterpret_cast<const Word*>(fragment.source) + first;
    Word* destination = reinterpret_cast<Word*>(fragment.destination) + first;
    Word values[kWordsPerThread];
#pragma unroll
    for (uint32_t i = 0; i < kWordsPerThread; ++i) {
      if (first + i * kTeam < shape.words_per_fragment) values[i] = __ldcs(source + i * kTeam);
    }
#pragma unroll
    for (uint32_t i = 0; i < kWordsPerThread; ++i) {
      if (first + i * kTeam < shape.words_per_fragment) __stcs(destination + i * kTeam, values[i]);
    }
  }
}

const void* KernelFor(int alignment) {
  switch (alignment) {
    case 16:
      return reinterpret_cast<const void*>(MoveKernel<uint4>);
    case 8:
      return reinterpret_cast<const void*>(MoveKernel<uint2>);
    case 4:
      return reinterpret_cast<const void*>(MoveKernel<uint32_t>);
    case 2:
      return reinterpret_cast<const void*>(MoveKernel<uint16_t>);
    default:
      return reinterpret_cast<const void*>(MoveKernel<uint8_t>);
  }
}

}  // namespace

cudaError_t LoadMoveKernels() {
  cudaError_t error = cudaSuccess;
  for (int alignment = 1; alignment <= 16 && error == cudaSuccess; alignment *= 2) {
    cudaFuncAttributes attributes;
    error = cudaFuncGetAttributes(&attributes, KernelFor(alignment));
  }
  return error;
}

cudaError_t LaunchMove(const MoveArgs& args, cudaStream_t stream) {
  const uint32_t words_per_fragment = args.fragment_bytes / args.alignment;
  const uint32_t tiles_per_fragment = (words_per_fragment + kTileWords - 1) / kTileWords;
  MoveShape shape = {tiles_per_fragment * args.strip_count * args.item_count, words_per_fragment,
                     Divisor(tiles_per_fragment),
                     Divisor(args.strips_adjacent ? args.strip_count : args.item_count),
                     Divisor(args.page_size)};
  const uint32_t blocks =
      std::min<uint32_t>((shape.tiles + kTeamsPerBlock - 1) / kTeamsPerBlock, args.max_blocks);
  void* parameters[] = {const_cast<MoveArgs*>(&args), &shape};
  return cudaLaunchKernel(KernelFor(args.alignment), blocks, kThreads, parameters, 0, stream);
}

}  // namespace kvtier::internal
