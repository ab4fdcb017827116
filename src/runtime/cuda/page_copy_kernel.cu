#include <algorithm>

#include "runtime/cuda/cache_kernels.h"

namespace kvtier::internal {
namespace {

constexpr int kThreads = 256;
// Independent pairs that a thread has in flight at once.
constexpr int kPairsAtOnce = 4;
constexpr int kMaxGridY = 65535;

struct GroupPlan {
  uint64_t row_units;
  uint64_t page_units;
  uint32_t first_block;
  uint32_t end_block;
};

struct Plan {
  GroupPlan groups[PageCopyArgs::kMaxGroups];
};

// `column` is the thread's unit in page 0. No other thread touches that place in any page, so
// going through the pairs in order needs no barrier.
template <typename Unit>
__device__ __forceinline__ void CopyColumn(const PageCopyArgs& args, std::byte* column,
                                           int64_t page_stride) {
  const auto in_page = [&](int32_t page) {
    return reinterpret_cast<Unit*>(column + page * page_stride);
  };
  if (args.in_order) {
#pragma unroll 1
    for (int i = 0; i < args.pair_count; ++i) {
      *in_page(args.pairs[i].destination) = *in_page(args.pairs[i].source);
    }
    return;
  }
#pragma unroll 1
  for (int64_t first = blockIdx.y * kPairsAtOnce; first < args.pair_count;
       first += gridDim.y * kPairsAtOnce) {
    PagePair pairs[kPairsAtOnce];
    bool wanted[kPairsAtOnce];
    Unit units[kPairsAtOnce];
#pragma unroll
    for (int i = 0; i < kPairsAtOnce; ++i) {
      IndexFault fault;
      wanted[i] = first + i < args.pair_count && FindPair(args, first + i, pairs[i], fault);
      if (fault.list != 0 && blockIdx.x == 0 && threadIdx.x == 0) Report(fault, args.fault);
    }
#pragma unroll
    for (int i = 0; i < kPairsAtOnce; ++i) {
      if (wanted[i]) units[i] = *in_page(pairs[i].source);
    }
#pragma unroll
    for (int i = 0; i < kPairsAtOnce; ++i) {
      if (wanted[i]) *in_page(pairs[i].destination) = units[i];
    }
  }
}

// Along x lie the units of one page of every plane, and along y the pairs.
__global__ void __launch_bounds__(kThreads)
    PageCopyKernel(const __grid_constant__ Plan plan, const __grid_constant__ PageCopyArgs args) {
  int g = 0;
  while (blockIdx.x >= plan.groups[g].end_block) ++g;
  const GroupPlan& sizes = plan.groups[g];
  const PageCopyArgs::Group& group = args.groups[g];
  const PageShape& shape = group.shape;

  const uint64_t unit = uint64_t{blockIdx.x - sizes.first_block} * kThreads + threadIdx.x;
  const uint64_t plane = unit / sizes.page_units;
  if (plane >= group.planes) return;
  const uint64_t in_page = unit - plane * sizes.page_units;
  const uint64_t row = shape.rows == 1 ? 0 : in_page / sizes.row_units;
  std::byte* column = args.bases[group.first_plane + plane] + row * shape.row_stride +
                      (in_page - row * sizes.row_units) * shape.unit_bytes;

  switch (shape.unit_bytes) {
    case 16:
      return CopyColumn<uint4>(args, column, shape.page_stride);
    case 8:
      return CopyColumn<uint2>(args, column, shape.page_stride);
    case 4:
      return CopyColumn<uint32_t>(args, column, shape.page_stride);
    case 2:
      return CopyColumn<uint16_t>(args, column, shape.page_stride);
    default:
      return CopyColumn<uint8_t>(args, column, shape.page_stride);
  }
}

}  // namespace

cudaError_t LoadPageCopyKernel() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, PageCopyKernel);
}

cudaError_t LaunchPageCopy(const PageCopyArgs& args, cudaStream_t stream) {
  Plan plan = {};
  uint64_t blocks = 0;
  for (int g = 0; g < args.group_count; ++g) {
    const PageCopyArgs::Group& group = args.groups[g];
    GroupPlan& sizes = plan.groups[g];
    sizes.row_units = group.shape.row_bytes / group.shape.unit_bytes;
    sizes.page_units = sizes.row_units * group.shape.rows;
    sizes.first_block = blocks;
    blocks += (sizes.page_units * group.planes + kThreads - 1) / kThreads;
    if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
    sizes.end_block = blocks;
  }
  const int batches = args.in_order ? 1 : (args.pair_count - 1) / kPairsAtOnce + 1;
  void* parameters[] = {&plan, const_cast<PageCopyArgs*>(&args)};
  return cudaLaunchKernel(reinterpret_cast<const void*>(PageCopyKernel),
                          dim3(blocks, std::min(batches, kMaxGridY)), kThreads, parameters, 0,
                          stream);
}

}  // namespace kvtier::internal
