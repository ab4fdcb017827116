#pragma once

#include <cstddef>
#include <cstdint>

#include "kvtier/geometry.h"
#include "runtime/index_fault.h"
#include "runtime/move.h"

// The arguments of the kernels behind CacheOps, and the addressing that both backends share.
// Strides count bytes. Arguments travel by value, so a launch needs no memory of its own.
namespace kvtier::internal {

// Values of IndexFault::list.
inline constexpr int32_t kSlotList = 1;
inline constexpr int32_t kSourceList = 2;
inline constexpr int32_t kDestinationList = 3;
inline constexpr int32_t kPageTable = 4;  // the position is a row, and the value its token

// The widest access, and how many elements a thread converts to or from fp8 where it can.
inline constexpr int kVectorBytes = 16;
inline constexpr int kConvertedElements = 8;

KVTIER_HOST_DEVICE int64_t LoadIndex(const void* list, bool is_int64, int64_t i) {
  return is_int64 ? static_cast<const int64_t*>(list)[i] : static_cast<const int32_t*>(list)[i];
}

// K or V. A token's row is cut into units: neighbouring elements of one head that one thread moves.
struct SlotSide {
  std::byte* rows = nullptr;
  int64_t row_token_stride = 0;
  int64_t row_head_stride = 0;
  int64_t row_unit_stride = 0;
  uint32_t units = 0;  // of all heads
  Divisor head_units{1};

  std::byte* cache = nullptr;
  uint64_t token_stride = 0;
  uint64_t page_skip = 0;  // the page stride less that of `page_size` tokens
  int64_t head_stride = 0;
  int64_t group_stride = 0;
  Divisor group_units{1};  // a group's units are adjacent in the cache

  uint32_t scale_stride = 0;  // from head to head, in floats
  const float* scales = nullptr;

  KVTIER_HOST_DEVICE std::byte* InRows(uint32_t token, uint32_t head, uint32_t unit) const {
    return rows + token * row_token_stride + head * row_head_stride + unit * row_unit_stride;
  }
  // The unit's address in slot 0.
  KVTIER_HOST_DEVICE std::byte* InCache(uint32_t head, uint32_t unit, uint32_t unit_bytes) const {
    const uint32_t group = group_units.Divide(unit);
    return cache + head * head_stride + group * group_stride +
           (unit - group * group_units.value()) * unit_bytes;
  }
  // The terms may wrap; their sum does not.
  KVTIER_HOST_DEVICE int64_t SlotOffset(uint32_t slot, const Divisor& page_size) const {
    return slot * token_stride + page_size.Divide(slot) * page_skip;
  }
  KVTIER_HOST_DEVICE float Scale(uint32_t head) const {
    return scales == nullptr ? 1.0f : scales[head * scale_stride];
  }
};

enum class SlotDirection : int32_t { kWrite, kGather };

// Moves rows between two dense tensors and the slots of two caches.
struct SlotArgs {
  const void* slots = nullptr;
  uint32_t tokens = 0;      // from 1 to 2^31 - 1
  uint32_t slot_limit = 0;  // less than 2^31
  Divisor page_size{1};
  bool slots_are_int64 = false;
  SlotSide sides[2];

  // If not 0, V has the blocked layout: a unit's elements are this far apart in the cache. Units
  // then have their full size.
  int64_t value_element_stride = 0;
  IndexFault* fault = nullptr;

  SlotDirection direction = SlotDirection::kWrite;
  DType rows_dtype = DType::kBFloat16;
  DType cache_dtype = DType::kBFloat16;  // the same, or fp8
  // A power of two up to kVectorBytes' worth for a copy; 1 or kConvertedElements otherwise.
  int32_t unit_elements = 1;
};
// A row has at most this many elements, so that its blocks fit a grid's y.
inline constexpr int64_t kMaxRowElements = int64_t{1} << 21;

// Turns page tables into a list of slots. The fields are those of PageTablesView.
struct SlotLookupArgs {
  const int32_t* pages = nullptr;
  const int32_t* row_starts = nullptr;
  const int32_t* first_tokens = nullptr;
  int64_t sequence_stride = 0;  // in entries
  int32_t sequences = 0;
  int32_t max_pages = 0;
  int32_t page_size = 1;

  int32_t rows = 0;  // not 0
  int64_t* slots = nullptr;
  IndexFault* fault = nullptr;
};

// -1 for a row that has none. Stays within the lists, whatever they hold.
KVTIER_HOST_DEVICE int64_t SlotOfRow(const SlotLookupArgs& args, int32_t row) {
  // The first sequence that ends after the row.
  int32_t sequence = 0;
  for (int32_t end = args.sequences; sequence < end;) {
    const int32_t middle = sequence + (end - sequence) / 2;
    if (args.row_starts[middle + 1] <= row) {
      sequence = middle + 1;
    } else {
      end = middle;
    }
  }
  if (sequence == args.sequences || row < args.row_starts[sequence]) return -1;
  const int64_t token = int64_t{row} - args.row_starts[sequence] +
                        (args.first_tokens == nullptr ? 0 : args.first_tokens[sequence]);
  if (token < 0 || token / args.page_size >= args.max_pages) {
    Report({token, row, kPageTable}, args.fault);
    return -1;
  }
  const int64_t page = args.pages[sequence * args.sequence_stride + token / args.page_size];
  return page < 0 ? -1 : page * args.page_size + token % args.page_size;
}

// How a page of a plane lies: `rows` runs of `row_bytes`.
struct PageShape {
  int64_t page_stride = 0;
  int64_t row_stride = 0;
  int64_t row_bytes = 0;
  int64_t rows = 1;
  int32_t unit_bytes = 1;  // a power of two that divides row_bytes and every row's address

  auto operator<=>(const PageShape&) const = default;  // NOLINT(modernize-use-nullptr)
};

struct PagePair {
  int32_t source;
  int32_t destination;
};

// Copies pages within each of some planes.
struct PageCopyArgs {
  static constexpr int kMaxGroups = 8;
  static constexpr int kMaxPlanes = 512;
  static constexpr int kMaxHostPairs = 1024;

  // Planes of one shape, which are neighbours in `bases`.
  struct Group {
    PageShape shape;
    int32_t first_plane = 0;
    int32_t planes = 0;
  };

  int32_t pages = 0;
  int32_t pair_count = 0;  // not 0
  // True if the pairs must be copied one after another.
  bool in_order = false;

  // Pairs on the device, if `sources` is set; otherwise they are in `pairs`, and in range.
  bool sources_are_int64 = false;
  bool destinations_are_int64 = false;
  int32_t list_stride = 1;  // in entries
  const void* sources = nullptr;
  const void* destinations = nullptr;
  IndexFault* fault = nullptr;

  int32_t group_count = 0;
  Group groups[kMaxGroups];
  std::byte* bases[kMaxPlanes] = {};
  PagePair pairs[kMaxHostPairs] = {};
};

// False for a pair to skip. Sets `fault` if that is because a page is past the end.
KVTIER_HOST_DEVICE bool FindPair(const PageCopyArgs& args, int32_t i, PagePair& pair,
                                 IndexFault& fault) {
  if (args.sources == nullptr) {
    pair = args.pairs[i];
    return true;
  }
  const int64_t entry = int64_t{i} * args.list_stride;
  const int64_t source = LoadIndex(args.sources, args.sources_are_int64, entry);
  const int64_t destination = LoadIndex(args.destinations, args.destinations_are_int64, entry);
  if (source < 0 || destination < 0) return false;
  if (source >= args.pages || destination >= args.pages) {
    fault = source >= args.pages ? IndexFault{source, i, kSourceList}
                                 : IndexFault{destination, i, kDestinationList};
    return false;
  }
  pair = {static_cast<int32_t>(source), static_cast<int32_t>(destination)};
  return source != destination;
}

}  // namespace kvtier::internal
