#include <algorithm>

#include "runtime/cuda/packed_move_kernel.h"
#include "runtime/packed_move.h"

namespace kvtier::internal {
namespace packed {
namespace {

// A warp takes a segment, and each of its threads one slice of each tile. Thread i also keeps word
// i of the segment's headers, so that they cross the link together.
constexpr uint32_t kThreads = 1024;
constexpr uint32_t kWarps = kThreads / kSlices;
constexpr uint32_t kWholeWarp = 0xFFFFFFFF;
// The tiles whose loads are in flight together.
constexpr uint32_t kPackBatch = 2;
constexpr uint32_t kUnpackBatch = 4;

struct Shape {
  uint32_t segments;
  Divisor segments_per_fragment;
  Divisor inner_count;  // strips or items, whichever are neighbours in host memory
  Divisor page_size;
};

// Streaming loads and stores keep the model's data in L2.
__device__ Words LoadValues(const uint64_t* values) {
  const ulonglong2 words = __ldcs(reinterpret_cast<const ulonglong2*>(values));
  return {words.x, words.y};
}

__device__ void StoreValues(uint64_t* values, Words words) {
  __stcs(reinterpret_cast<ulonglong2*>(values), ulonglong2{words.first, words.second});
}

__device__ void CopyWords(const uint64_t* source, uint32_t count, uint64_t* destination,
                          uint32_t lane) {
#pragma unroll 1
  for (uint32_t i = lane; i < count; i += kSlices) __stcs(destination + i, __ldcs(source + i));
}

// Over the warp's earlier threads. Few tiles have a slice with more than one escape.
__device__ uint32_t SumBefore(uint32_t own, uint32_t lane) {
  uint32_t sum = 0;
#pragma unroll 1
  for (uint32_t level = 0, lanes; (lanes = __ballot_sync(kWholeWarp, own > level)) != 0; ++level) {
    sum += __popc(lanes & ((1U << lane) - 1));
  }
  return sum;
}

__device__ uint64_t OrOverWarp(uint64_t word) {
  return __reduce_or_sync(kWholeWarp, static_cast<uint32_t>(word)) |
         uint64_t{__reduce_or_sync(kWholeWarp, static_cast<uint32_t>(word >> 32))} << 32;
}

// Returns the tile's header.
__device__ Words PackTile(const Segment& segment, uint32_t tile, const Slice& slice,
                          uint32_t lane) {
  const uint32_t largest = __reduce_max_sync(kWholeWarp, LargestByte(slice.exponents));
  uint64_t codes = CodesOf(slice.exponents, largest);
  const uint64_t escapes = EscapesIn(codes);
  const uint32_t escape_count = __reduce_add_sync(kWholeWarp, CountBits(escapes));
  Words header = {largest};
  if (largest == kSpilled || escape_count > kMaxEscapes) {
    header = {kSpilled};
    codes = JoinHalves(slice.exponents);
    __stcs(segment.tail_of(tile) + lane, TailOf(slice.exponents));
  } else if (escape_count != 0) {
    AddEscapes(slice.exponents, escapes, SumBefore(CountBits(escapes), lane), header);
    header = {OrOverWarp(header.first), OrOverWarp(header.second)};
  }
  uint64_t* const body = segment.body_of(tile) + lane;
  __stcs(body, slice.fractions.first);
  __stcs(body + kSlices, slice.fractions.second);
  __stcs(body + 2 * kSlices, codes);
  return header;
}

__device__ void Pack(const Segment& segment, uint32_t lane) {
  if (segment.values == nullptr) {
    return CopyWords(segment.host_head, segment.head_words(), segment.head, lane);
  }
  // It comes over the link while the tiles are packed.
  const uint64_t own_mark = lane == 0 ? __ldcs(segment.mark) : 0;
  uint64_t header_word = 0;
  uint32_t spilled = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < segment.tiles; first += kPackBatch) {
    Words values[kPackBatch][2];
#pragma unroll
    for (uint32_t i = 0; i < kPackBatch; ++i) {
      if (first + i >= segment.tiles) break;
      values[i][0] = LoadValues(segment.values_of(first + i) + 2 * lane);
      values[i][1] = LoadValues(segment.values_of(first + i) + 2 * (kSlices + lane));
    }
#pragma unroll
    for (uint32_t i = 0; i < kPackBatch; ++i) {
      const uint32_t tile = first + i;
      if (tile >= segment.tiles) break;
      const Words header = PackTile(segment, tile, SliceOf(values[i][0], values[i][1]), lane);
      if (lane / 2 == tile) header_word = lane % 2 == 0 ? header.first : header.second;
      if (header.first == kSpilled) spilled |= 1U << tile;
    }
  }
  if (lane / 2 < segment.tiles) __stcs(segment.headers() + lane, header_word);
  CopyWords(segment.rest_in_values(), segment.rest_words, segment.rest_in_head(), lane);

  const uint64_t old_mark = __shfl_sync(kWholeWarp, own_mark, 0);
  const uint64_t mark = segment.clean_mark() | spilled;
  if (mark == old_mark) return;
  const uint32_t stale = UsedTails(old_mark, segment.clean_mark()) & ~spilled;
#pragma unroll 1
  for (uint32_t tile = 0; tile < segment.tiles; ++tile) {
    if ((stale >> tile & 1) != 0) __stcs(segment.tail_of(tile) + lane, uint64_t{0});
  }
  if (lane == 0) __stcs(segment.mark, mark);
}

__device__ void Unpack(const Segment& segment, uint32_t lane) {
  const uint64_t header_word = lane / 2 < segment.tiles ? __ldcs(segment.headers() + lane) : 0;
#pragma unroll 1
  for (uint32_t first = 0; first < segment.tiles; first += kUnpackBatch) {
    uint64_t bodies[kUnpackBatch][3];
#pragma unroll
    for (uint32_t i = 0; i < kUnpackBatch; ++i) {
      if (first + i >= segment.tiles) break;
#pragma unroll
      for (uint32_t row = 0; row < 3; ++row) {
        bodies[i][row] = __ldcs(segment.body_of(first + i) + row * kSlices + lane);
      }
    }
#pragma unroll
    for (uint32_t i = 0; i < kUnpackBatch; ++i) {
      const uint32_t tile = first + i;
      if (tile >= segment.tiles) break;
      const Words header = {__shfl_sync(kWholeWarp, header_word, 2 * tile),
                            __shfl_sync(kWholeWarp, header_word, 2 * tile + 1)};
      const uint64_t codes = bodies[i][2];
      const Words exponents =
          ByteOf(header, 0) == kSpilled
              ? SpilledExponents(codes, __ldcs(segment.tail_of(tile) + lane))
              : ExponentsOf(codes, header, SumBefore(CountBits(EscapesIn(codes)), lane));
      uint64_t* const values = segment.values_of(tile) + 2 * lane;
      StoreValues(values, JoinValues(bodies[i][0], exponents.first));
      StoreValues(values + 2 * kSlices, JoinValues(bodies[i][1], exponents.second));
    }
  }
  CopyWords(segment.rest_in_head(), segment.rest_words, segment.rest_in_values(), lane);
}

// Segments are numbered in the order of host memory.
template <bool kToDevice>
__global__ void __launch_bounds__(kThreads)
    PackedMoveKernel(const __grid_constant__ MoveArgs args, const __grid_constant__ Shape shape) {
  for (uint32_t number = blockIdx.x * kWarps + threadIdx.x / kSlices; number < shape.segments;
       number += gridDim.x * kWarps) {
    const uint32_t fragment = shape.segments_per_fragment.Divide(number);
    const uint32_t outer = shape.inner_count.Divide(fragment);
    const uint32_t inner = fragment - outer * shape.inner_count.value();
    const Segment segment = FindSegment(
        args, args.strips_adjacent ? inner : outer, args.strips_adjacent ? outer : inner,
        number - fragment * shape.segments_per_fragment.value(), shape.page_size);
    if (segment.head == nullptr) continue;
    kToDevice ? Unpack(segment, threadIdx.x % kSlices) : Pack(segment, threadIdx.x % kSlices);
  }
}

const void* KernelFor(bool to_device) {
  return reinterpret_cast<const void*>(to_device ? PackedMoveKernel<true>
                                                 : PackedMoveKernel<false>);
}

}  // namespace
}  // namespace packed

cudaError_t LoadPackedMoveKernels() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, packed::KernelFor(false));
  return error != cudaSuccess ? error : cudaFuncGetAttributes(&attributes, packed::KernelFor(true));
}

cudaError_t LaunchPackedMove(const MoveArgs& args, cudaStream_t stream) {
  const auto per_fragment = static_cast<uint32_t>(packed::Segments(args.fragment_bytes));
  packed::Shape shape = {per_fragment * args.strip_count * args.item_count, Divisor(per_fragment),
                         Divisor(args.strips_adjacent ? args.strip_count : args.item_count),
                         Divisor(args.page_size)};
  const uint32_t blocks =
      std::min<uint32_t>((shape.segments + packed::kWarps - 1) / packed::kWarps, args.max_blocks);
  void* parameters[] = {const_cast<MoveArgs*>(&args), &shape};
  return cudaLaunchKernel(packed::KernelFor(args.to_device), blocks, packed::kThreads, parameters,
                          0, stream);
}

}  // namespace kvtier::internal
