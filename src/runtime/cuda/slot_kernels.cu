#include <algorithm>
#include <bit>

#include "core/arithmetic.h"
#include "runtime/cuda/cache_kernels.h"
#include "runtime/cuda/unit_codecs.cuh"

namespace kvtier::internal {
namespace {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 256;
// With no such bound, the compiler saves registers by putting one load behind the use of another.
constexpr int kMinBlocks = 4;
constexpr uint32_t kMaxGridY = 65535;

// In the blocked layout a warp takes two units of each of 16 tokens.
constexpr int kTileUnits = 2;
constexpr int kTileTokens = kWarp / kTileUnits;
// A tile whose slots form more runs than this counts as scattered.
constexpr int kMaxTileRuns = 4;

// From Hopper on, a launch starts while the kernel before it is still ending (programmatic
// dependent launch). This waits until that kernel has ended and its writes can be seen, and must
// come before any access to memory.
__device__ __forceinline__ void AwaitEarlierKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A token's entry in the list of slots. It is read as two words, which are the same one in an
// int32 list, so that nothing has to wait for it until it is used.
struct Slot {
  __device__ __forceinline__ Slot(const SlotArgs& args, uint32_t token) {
    const uint32_t wide = args.slots_are_int64;
    const uint32_t* words = static_cast<const uint32_t*>(args.slots) + (token << wide);
    number = words[0];
    last_word = words[wide];
    valid = (number < args.slot_limit) & ((last_word & -wide) == 0);
  }

  __device__ __forceinline__ void ReportIfPastEnd(const SlotArgs& args, uint32_t token) const {
    if (valid || last_word < 0) return;
    const int64_t high = args.slots_are_int64 ? last_word : 0;
    Report({high << 32 | number, static_cast<int32_t>(token), kSlotList}, args.fault);
  }

  uint32_t number;
  int32_t last_word;
  bool valid;
};

// One thread's unit of K or V.
template <typename Codec>
struct Piece {
  using RowUnit = typename Codec::RowUnit;
  using CacheUnit = typename Codec::CacheUnit;

  __device__ __forceinline__ Piece(const SlotArgs& args, int side_number, uint32_t token,
                                   uint32_t unit, const Slot& slot) {
    const SlotSide& side = args.sides[side_number];
    const uint32_t head = side.head_units.Divide(unit);
    const uint32_t unit_in_head = unit - head * side.head_units.value();
    exists = (token < args.tokens) & (unit < side.units);
    moves = exists & slot.valid;
    in_rows = side.InRows(token, head, unit_in_head);
    in_cache = side.InCache(head, unit_in_head, sizeof(CacheUnit)) +
               side.SlotOffset(slot.number, args.page_size);
    fp8 = args.cache_dtype;
    if (Codec::kScaled) scale = exists ? side.Scale(head) : 1;
  }

  // Padding rows are read too, so that this load need not wait for the slot's.
  __device__ __forceinline__ RowUnit LoadRow() const {
    RowUnit unit = {};
    LoadIf(exists, in_rows, unit);
    return unit;
  }
  __device__ __forceinline__ CacheUnit LoadCache() const {
    CacheUnit unit = {};
    LoadIf(moves, in_cache, unit);
    return unit;
  }
  __device__ __forceinline__ CacheUnit Pack(RowUnit unit) const {
    return Codec::Pack(unit, fp8, scale);
  }
  __device__ __forceinline__ void StoreCache(RowUnit unit) const {
    StoreIf(moves, in_cache, Pack(unit));
  }
  __device__ __forceinline__ void StoreRow(CacheUnit unit) const {
    if (moves) *reinterpret_cast<RowUnit*>(in_rows) = Codec::Unpack(unit, fp8, scale);
  }

  bool exists;
  bool moves;
  std::byte* in_rows;
  std::byte* in_cache;
  DType fp8;
  float scale = 1;
};

// Neighbouring threads take neighbouring units of a token, and the grid's z chooses K or V. Each
// loads its row and its slot together, and has no branch before its store, so a small launch takes
// about one memory latency.
template <typename Codec, SlotDirection kDirection>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks)
    RowKernel(const __grid_constant__ SlotArgs args) {
  const uint32_t token = blockIdx.x * blockDim.y + threadIdx.y;
  const uint32_t unit = blockIdx.y * blockDim.x + threadIdx.x;
  AwaitEarlierKernel();
  const Slot slot(args, min(token, args.tokens - 1));
  const Piece<Codec> piece(args, blockIdx.z, token, unit, slot);
  if constexpr (kDirection == SlotDirection::kWrite) {
    piece.StoreCache(piece.LoadRow());
  } else {
    piece.StoreRow(piece.LoadCache());
  }
  if (unit == 0 && piece.exists) slot.ReportIfPastEnd(args, token);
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
  __shared__ Unit units[kMaxThreads];
  __shared__ std::byte* addresses[kMaxThreads];
  units[threadIdx.x] = unit;
  addresses[threadIdx.x] = address;
  const uint32_t previous_slot = __shfl_up_sync(kWholeWarp, slot, kTileUnits);
  const uint32_t starts =
      __ballot_sync(kWholeWarp, (address != nullptr) & (slot != previous_slot + 1));
  Element elements[kElements];

  if (__popc(starts) <= kMaxTileRuns * kTileUnits) {
    memcpy(elements, &unit, sizeof(unit));
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      StoreIf(address != nullptr, address + i * element_stride, elements[i]);
    }
    return;
  }

  __syncwarp();
  const uint32_t in_warp = threadIdx.x % kWarp;
  const uint32_t first = threadIdx.x - in_warp;
  std::byte* targets[kElements];
#pragma unroll
  for (int i = 0; i < kElements; ++i) {
    targets[i] = addresses[first + in_warp / kElements + i * (kWarp / kElements)];
    elements[i] = reinterpret_cast<const Element*>(units + first)[in_warp + i * kWarp];
  }
#pragma unroll
  for (int i = 0; i < kElements; ++i) {
    StoreIf(targets[i] != nullptr, targets[i] + in_warp % kElements * element_stride, elements[i]);
  }
}

template <typename Element, typename Unit>
__device__ __forceinline__ Unit LoadElements(const std::byte* address, int64_t element_stride) {
  Element elements[sizeof(Unit) / sizeof(Element)];
#pragma unroll
  for (Element& element : elements) {
    element = *reinterpret_cast<const Element*>(address);
    address += element_stride;
  }
  Unit unit;
  memcpy(&unit, elements, sizeof(unit));
  return unit;
}

// For the blocked layout, where `Element` is one element of V in the cache.
template <typename Codec, typename Element, SlotDirection kDirection>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks)
    TileKernel(const __grid_constant__ SlotArgs args) {
  const uint32_t tile = blockIdx.z * gridDim.y + blockIdx.y;
  const uint32_t token = tile * kTileTokens + threadIdx.x % kWarp / kTileUnits;
  const uint32_t unit =
      (blockIdx.x * blockDim.x + threadIdx.x) / kWarp * kTileUnits + threadIdx.x % kTileUnits;
  AwaitEarlierKernel();
  const Slot slot(args, min(token, args.tokens - 1));
  const Piece<Codec> key(args, 0, token, unit, slot);
  const Piece<Codec> value(args, 1, token, unit, slot);

  if constexpr (kDirection == SlotDirection::kWrite) {
    const auto value_unit = value.LoadRow();
    const auto key_unit = key.LoadRow();
    key.StoreCache(key_unit);
    StoreTile<Element>(value.Pack(value_unit), value.moves ? value.in_cache : nullptr,
                       args.value_element_stride, slot.number);
  } else {
    key.StoreRow(key.LoadCache());
    if (value.moves) {
      value.StoreRow(LoadElements<Element, typename Codec::CacheUnit>(value.in_cache,
                                                                      args.value_element_stride));
    }
  }
  if (unit == 0 && key.exists) slot.ReportIfPastEnd(args, token);
}

// Not a std::array: nvcc 12.1 crashes on constant tables of those.
struct KernelPair {
  void (*write)(SlotArgs);
  void (*gather)(SlotArgs);
};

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

void ShapeRowLaunch(uint32_t tokens, uint32_t units, dim3& grid, dim3& block) {
  grid.y = DivideUp(units, kMaxThreads);
  block.x = grid.y == 1 ? units : RoundUp(DivideUp(units, grid.y), kWarp);
  block.y = kMaxThreads / block.x;
  grid.x = DivideUp(tokens, block.y);
  grid.z = 2;
}

void ShapeTileLaunch(uint32_t tokens, uint32_t units, dim3& grid, dim3& block) {
  // Few tokens get small blocks, so that their stores leave from every multiprocessor.
  constexpr int64_t kEnoughBlocks = 192;
  const int64_t tiles = DivideUp(tokens, kTileTokens);
  const int64_t warps = DivideUp(units, kTileUnits);
  const int64_t block_warps = std::bit_floor<uint64_t>(
      std::clamp<int64_t>(std::min(tiles * warps / kEnoughBlocks, warps), 1, kMaxThreads / kWarp));
  block.x = block_warps * kWarp;
  grid.x = DivideUp(warps, block_warps);
  grid.z = DivideUp(tiles, kMaxGridY);
  grid.y = DivideUp(tiles, grid.z);
}

}  // namespace

cudaError_t LoadSlotKernels() {
  cudaError_t error = cudaSuccess;
  const auto load = [&](const KernelPair& kernels) {
    for (auto* kernel : {kernels.write, kernels.gather}) {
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

bool CanOverlapSlotKernels() {
  // The code that was loaded must hold the wait, and the driver must be able to capture the launch.
  cudaFuncAttributes attributes;
  int driver = 0;
  return cudaFuncGetAttributes(&attributes, kRowCopies[0].write) == cudaSuccess &&
         attributes.ptxVersion >= 90 && cudaDriverGetVersion(&driver) == cudaSuccess &&
         driver >= 12030;
}

cudaError_t LaunchSlotKernel(const SlotArgs& args, bool overlap, cudaStream_t stream) {
  cudaLaunchAttribute overlapped = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlapped.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {
      .stream = stream, .attrs = &overlapped, .numAttrs = overlap ? 1u : 0u};
  const uint32_t units = std::max(args.sides[0].units, args.sides[1].units);
  const auto shape = args.value_element_stride != 0 ? ShapeTileLaunch : ShapeRowLaunch;
  shape(args.tokens, units, config.gridDim, config.blockDim);
  const KernelPair& kernels = ChooseKernels(args);
  return cudaLaunchKernelEx(
      &config, args.direction == SlotDirection::kWrite ? kernels.write : kernels.gather, args);
}

}  // namespace kvtier::internal
