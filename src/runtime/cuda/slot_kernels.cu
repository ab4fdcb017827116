#include <algorithm>
#include <array>

#include "runtime/cuda/cache_kernels.h"
#include "runtime/cuda/unit_codecs.cuh"

namespace kvtier::internal {
namespace {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 256;

// In the blocked layout a warp takes two units of each of 16 tokens.
constexpr int kTileUnits = 2;
constexpr int kTileTokens = kWarp / kTileUnits;
// A tile whose slots form more runs than this counts as scattered.
constexpr int kMaxTileRuns = 4;

// Volatile, so that the load is issued beside that of the slot and not moved behind its check.
template <typename Unit>
__device__ __forceinline__ Unit LoadEarly(const std::byte* address) {
  if constexpr (std::is_same_v<Unit, uint4>) {
    uint4 unit;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(unit.x), "=r"(unit.y), "=r"(unit.z), "=r"(unit.w)
                 : "l"(address));
    return unit;
  } else if constexpr (std::is_same_v<Unit, TwoVectors>) {
    return {LoadEarly<uint4>(address), LoadEarly<uint4>(address + sizeof(uint4))};
  } else {
    return *reinterpret_cast<const Unit*>(address);
  }
}

// One thread's unit of K or V.
template <typename Codec>
struct Piece {
  using RowUnit = typename Codec::RowUnit;
  using CacheUnit = typename Codec::CacheUnit;

  __device__ __forceinline__ Piece(const SlotSide& side, uint32_t token, uint32_t unit, bool wanted)
      : exists(wanted && unit < side.units) {
    const uint32_t head = side.head_units.Divide(unit);
    const uint32_t unit_in_head = unit - head * side.head_units.value();
    row = side.InRows(token, head, unit_in_head);
    in_slot_zero = side.InCache(head, unit_in_head, sizeof(CacheUnit));
    if (Codec::kScaled && exists) scale = side.Scale(head);
  }

  __device__ __forceinline__ RowUnit LoadRow() const {
    return exists ? LoadEarly<RowUnit>(row) : RowUnit{};
  }
  __device__ __forceinline__ void StoreRow(CacheUnit unit, const SlotArgs& args) const {
    *reinterpret_cast<RowUnit*>(row) = Codec::Unpack(unit, args.cache_dtype, scale);
  }
  __device__ __forceinline__ CacheUnit Pack(RowUnit unit, const SlotArgs& args) const {
    return Codec::Pack(unit, args.cache_dtype, scale);
  }
  __device__ __forceinline__ CacheUnit* InSlot(const SlotSide& side, int64_t slot,
                                               const SlotArgs& args) const {
    return reinterpret_cast<CacheUnit*>(in_slot_zero + side.SlotOffset(slot, args.page_size));
  }

  bool exists;
  std::byte* row;
  std::byte* in_slot_zero;
  float scale = 1.0f;
};

// False for padding and for a slot past the end, which the thread of unit 0 reports.
__device__ __forceinline__ bool Admit(const SlotArgs& args, int64_t slot, uint32_t token,
                                      uint32_t unit) {
  if (static_cast<uint64_t>(slot) < args.slot_limit) [[likely]] {
    return true;
  }
  if (slot >= 0 && unit == 0) Report({slot, static_cast<int32_t>(token), kSlotList}, args.fault);
  return false;
}

// Neighbouring threads take neighbouring units of a token, in both K and V.
template <typename Codec, SlotDirection kDirection>
__global__ void __launch_bounds__(kMaxThreads) RowKernel(const __grid_constant__ SlotArgs args) {
  const uint32_t token = blockIdx.x * blockDim.y + threadIdx.y;
  const uint32_t unit = blockIdx.y * blockDim.x + threadIdx.x;
  if (token >= args.tokens) return;
  const int64_t slot = LoadIndex(args.slots, args.slots_are_int64, token);
  const Piece<Codec> key(args.sides[0], token, unit, true);
  const Piece<Codec> value(args.sides[1], token, unit, true);

  if constexpr (kDirection == SlotDirection::kWrite) {
    const auto key_row = key.LoadRow();
    const auto value_row = value.LoadRow();
    const auto key_unit = key.Pack(key_row, args);
    const auto value_unit = value.Pack(value_row, args);
    const bool admitted = Admit(args, slot, token, unit);
    if (admitted && key.exists) *key.InSlot(args.sides[0], slot, args) = key_unit;
    if (admitted && value.exists) *value.InSlot(args.sides[1], slot, args) = value_unit;
  } else {
    if (!Admit(args, slot, token, unit)) return;
    typename Codec::CacheUnit key_unit{};
    typename Codec::CacheUnit value_unit{};
    if (key.exists) key_unit = *key.InSlot(args.sides[0], slot, args);
    if (value.exists) value_unit = *value.InSlot(args.sides[1], slot, args);
    if (key.exists) key.StoreRow(key_unit, args);
    if (value.exists) value.StoreRow(value_unit, args);
  }
}

// Stores a warp's units of V element by element; `address` is null where there is none. Stores
// cost by the cache lines that each touches. Within a run of slots neighbouring tokens share
// lines, so each thread stores its own unit. Among scattered slots only a token's neighbouring
// elements do, so the warp first transposes its tile.
template <typename Element, typename Unit>
__device__ __forceinline__ void StoreTile(Unit unit, std::byte* address, int64_t element_stride,
                                          uint32_t slot) {
  constexpr int kElements = sizeof(Unit) / sizeof(Element);
  constexpr uint32_t kWholeWarp = 0xFFFFFFFF;
  const uint32_t previous_slot = __shfl_up_sync(kWholeWarp, slot, kTileUnits);
  const uint32_t starts = __ballot_sync(kWholeWarp, address && slot != previous_slot + 1);

  if (__popc(starts) <= kMaxTileRuns * kTileUnits) {
    if (address == nullptr) return;
    Element elements[kElements];
    memcpy(elements, &unit, sizeof(unit));
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      *reinterpret_cast<Element*>(address + i * element_stride) = elements[i];
    }
    return;
  }

  __shared__ Unit units[kMaxThreads];
  __shared__ std::byte* addresses[kMaxThreads];
  units[threadIdx.x] = unit;
  addresses[threadIdx.x] = address;
  __syncwarp();
  const uint32_t lane = threadIdx.x % kWarp;
  const uint32_t first = threadIdx.x - lane;
  const int64_t offset = lane % kElements * element_stride;
  std::byte* targets[kElements];
  Element elements[kElements];
#pragma unroll
  for (int i = 0; i < kElements; ++i) {
    targets[i] = addresses[first + (i * kWarp + lane) / kElements];
    elements[i] = reinterpret_cast<const Element*>(units + first)[i * kWarp + lane];
  }
#pragma unroll
  for (int i = 0; i < kElements; ++i) {
    if (targets[i] != nullptr) __stwb(reinterpret_cast<Element*>(targets[i] + offset), elements[i]);
  }
}

// For the blocked layout, where `Element` is one element of V in the cache.
template <typename Codec, typename Element, SlotDirection kDirection>
__global__ void __launch_bounds__(kMaxThreads) TileKernel(const __grid_constant__ SlotArgs args) {
  using CacheUnit = typename Codec::CacheUnit;
  const uint32_t token = blockIdx.x * kTileTokens + threadIdx.x % kWarp / kTileUnits;
  const uint32_t unit =
      (blockIdx.y * blockDim.x + threadIdx.x) / kWarp * kTileUnits + threadIdx.x % kTileUnits;
  const bool listed = token < args.tokens;
  const int64_t slot = listed ? LoadIndex(args.slots, args.slots_are_int64, token) : -1;
  const Piece<Codec> key(args.sides[0], token, unit, listed);
  const Piece<Codec> value(args.sides[1], token, unit, listed);

  if constexpr (kDirection == SlotDirection::kWrite) {
    const auto key_row = key.LoadRow();
    const auto value_row = value.LoadRow();
    const CacheUnit key_unit = key.Pack(key_row, args);
    const CacheUnit value_unit = value.Pack(value_row, args);
    const bool admitted = Admit(args, slot, token, unit);
    if (admitted && key.exists) *key.InSlot(args.sides[0], slot, args) = key_unit;
    auto* address = reinterpret_cast<std::byte*>(value.InSlot(args.sides[1], slot, args));
    StoreTile<Element>(value_unit, admitted && value.exists ? address : nullptr,
                       args.value_element_stride, slot);
  } else {
    if (!Admit(args, slot, token, unit)) return;
    if (key.exists) key.StoreRow(*key.InSlot(args.sides[0], slot, args), args);
    if (!value.exists) return;
    const auto* address = reinterpret_cast<std::byte*>(value.InSlot(args.sides[1], slot, args));
    Element elements[sizeof(CacheUnit) / sizeof(Element)];
#pragma unroll
    for (Element& element : elements) {
      element = *reinterpret_cast<const Element*>(address);
      address += args.value_element_stride;
    }
    CacheUnit value_unit;
    memcpy(&value_unit, elements, sizeof(value_unit));
    value.StoreRow(value_unit, args);
  }
}

// Indexed by SlotDirection.
using KernelPair = std::array<void (*)(SlotArgs), 2>;

template <typename Codec>
constexpr KernelPair kRow = {RowKernel<Codec, SlotDirection::kWrite>,
                             RowKernel<Codec, SlotDirection::kGather>};
template <typename Codec, typename Element>
constexpr KernelPair kTile = {TileKernel<Codec, Element, SlotDirection::kWrite>,
                              TileKernel<Codec, Element, SlotDirection::kGather>};

// Indexed by the logarithm of the bytes of a unit, and of an element.
constexpr KernelPair kRowCopies[] = {kRow<CopyCodec<uint8_t>>, kRow<CopyCodec<uint16_t>>,
                                     kRow<CopyCodec<uint32_t>>, kRow<CopyCodec<uint2>>,
                                     kRow<CopyCodec<uint4>>};
constexpr KernelPair kTileCopies[] = {kTile<CopyCodec<uint4>, uint8_t>,
                                      kTile<CopyCodec<uint4>, uint16_t>,
                                      kTile<CopyCodec<uint4>, uint32_t>};

struct Conversions {
  KernelPair scalar;
  KernelPair vector;
  KernelPair tile;
};
template <DType kRows>
constexpr Conversions kFrom = {kRow<ScalarFp8Codec<kRows>>, kRow<VectorFp8Codec<kRows>>,
                               kTile<VectorFp8Codec<kRows>, uint8_t>};
// Indexed by the rows' DType.
constexpr Conversions kConversions[] = {kFrom<DType::kFloat32>, kFrom<DType::kFloat16>,
                                        kFrom<DType::kBFloat16>};

const KernelPair& ChooseKernels(const SlotArgs& args) {
  const bool tiled = args.value_element_stride != 0;
  if (args.rows_dtype == args.cache_dtype) {
    const int element_bytes = DTypeBytes(args.cache_dtype);
    return tiled ? kTileCopies[__builtin_ctz(element_bytes)]
                 : kRowCopies[__builtin_ctz(element_bytes * args.unit_elements)];
  }
  const Conversions& from = kConversions[static_cast<int>(args.rows_dtype)];
  return tiled ? from.tile : args.unit_elements == 1 ? from.scalar : from.vector;
}

uint32_t CeilDiv(uint32_t n, uint32_t d) { return (n + d - 1) / d; }

}  // namespace

cudaError_t LoadSlotKernels() {
  cudaError_t error = cudaSuccess;
  const auto load = [&](const KernelPair& kernels) {
    for (auto* kernel : kernels) {
      cudaFuncAttributes attributes;
      if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, kernel);
    }
  };
  for (const KernelPair& kernels : kRowCopies) load(kernels);
  for (const KernelPair& kernels : kTileCopies) load(kernels);
  for (const Conversions& from : kConversions) {
    load(from.scalar);
    load(from.vector);
    load(from.tile);
  }
  return error;
}

cudaError_t LaunchSlotKernel(const SlotArgs& args, cudaStream_t stream) {
  const uint32_t units = std::max(args.sides[0].units, args.sides[1].units);
  dim3 grid;
  dim3 block;
  if (args.value_element_stride != 0) {
    // Few tokens get small blocks, so that their stores leave from every multiprocessor.
    const uint32_t warps = CeilDiv(units, kTileUnits);
    grid.x = CeilDiv(args.tokens, kTileTokens);
    const uint32_t block_warps = uint64_t{grid.x} * warps < 1024 && warps < 1024 ? 1 : 8;
    grid.y = CeilDiv(warps, block_warps);
    block.x = block_warps * kWarp;
  } else {
    grid.y = CeilDiv(units, kMaxThreads);
    block.x = CeilDiv(units, grid.y);
    if (grid.y > 1) block.x = CeilDiv(block.x, kWarp) * kWarp;
    block.y = kMaxThreads / block.x;
    grid.x = CeilDiv(args.tokens, block.y);
  }
  void* parameters[] = {const_cast<SlotArgs*>(&args)};
  return cudaLaunchKernel(ChooseKernels(args)[static_cast<int>(args.direction)], grid, block,
                          parameters, 0, stream);
}

}  // namespace kvtier::internal
