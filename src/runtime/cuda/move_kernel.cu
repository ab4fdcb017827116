#include <algorithm>

#include "runtime/cuda/move_kernel.h"

namespace kvtier::internal {
namespace {

// Few large blocks with many loads in flight: each block takes a multiprocessor from the model.
constexpr uint32_t kThreads = 1024;
constexpr uint32_t kWordsPerThread = 4;
constexpr uint32_t kWordsPerBlock = kThreads * kWordsPerThread;

struct MoveShape {
  uint32_t words;
  Divisor words_per_fragment;
  Divisor inner_count;  // strips or items, whichever are neighbours in host memory
  Divisor page_size;
};

// Words are numbered in the order of host memory, so that neighbouring threads touch neighbouring
// bytes there. Streaming loads and stores keep the model's data in L2.
template <typename Word>
__global__ void __launch_bounds__(kThreads)
    MoveKernel(const __grid_constant__ MoveArgs args, const __grid_constant__ MoveShape shape) {
  for (uint32_t first = blockIdx.x * kWordsPerBlock + threadIdx.x; first < shape.words;
       first += gridDim.x * kWordsPerBlock) {
    const Word* sources[kWordsPerThread];
    Word* destinations[kWordsPerThread];
#pragma unroll
    for (uint32_t i = 0; i < kWordsPerThread; ++i) {
      const uint32_t word = first + i * kThreads;
      sources[i] = nullptr;
      if (word >= shape.words) continue;
      const uint32_t index = shape.words_per_fragment.Divide(word);
      const uint32_t column = word - index * shape.words_per_fragment.value();
      const uint32_t outer = shape.inner_count.Divide(index);
      const uint32_t inner = index - outer * shape.inner_count.value();
      const Fragment fragment = FindFragment(args, args.strips_adjacent ? inner : outer,
                                             args.strips_adjacent ? outer : inner, shape.page_size);
      if (fragment.source == 0) continue;
      sources[i] = reinterpret_cast<const Word*>(fragment.source) + column;
      destinations[i] = reinterpret_cast<Word*>(fragment.destination) + column;
    }
    Word values[kWordsPerThread];
#pragma unroll
    for (uint32_t i = 0; i < kWordsPerThread; ++i) {
      if (sources[i] != nullptr) values[i] = __ldcs(sources[i]);
    }
#pragma unroll
    for (uint32_t i = 0; i < kWordsPerThread; ++i) {
      if (sources[i] != nullptr) __stcs(destinations[i], values[i]);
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
  MoveShape shape = {
      words_per_fragment * args.strip_count * args.item_count, Divisor(words_per_fragment),
      Divisor(args.strips_adjacent ? args.strip_count : args.item_count), Divisor(args.page_size)};
  const uint32_t blocks =
      std::min<uint32_t>((shape.words + kWordsPerBlock - 1) / kWordsPerBlock, args.max_blocks);
  void* parameters[] = {const_cast<MoveArgs*>(&args), &shape};
  return cudaLaunchKernel(KernelFor(args.alignment), blocks, kThreads, parameters, 0, stream);
}

}  // namespace kvtier::internal
