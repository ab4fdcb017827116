#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/host_device.h"
#include "runtime/index_fault.h"

// The one kernel that transfers need: for each item of a pair of index lists and each of some
// strips, it copies one contiguous fragment between the device pool and either the host pool or
// the staging ring. Both backends share the addressing in this file.
namespace kvtier::internal {

// A fragment is at `base + page * page_stride + token * token_stride`.
struct StripSide {
  uint64_t base = 0;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
};

// From a packed plane's head in a host page to its tails and to its marks, in bytes.
struct Spill {
  int64_t tails = 0;
  int64_t marks = 0;
};

// One plane as a move sees it.
struct Strip {
  StripSide device;
  StripSide host;
  StripSide staged;  // `base` is an offset into MoveArgs::staging
  Spill spill{};
};

// How an item's number becomes a page and a token.
enum class Addressing : int32_t {
  kPages,          // entry i is a page, and the item is all of it
  kSlots,          // entry i is a slot
  kTokensOfPages,  // the item is token i % page_size of the page in entry i / page_size
};

struct MoveList {
  const void* entries = nullptr;  // in device memory
  int32_t limit = 0;              // entries must be less
  bool is_int64 = false;
  Addressing addressing = Addressing::kPages;
};

// Values of IndexFault::list.
inline constexpr int32_t kDeviceList = 1;
inline constexpr int32_t kHostList = 2;

struct MoveArgs {
  bool to_device = false;
  // True if neighbouring strips, and not neighbouring items, are neighbours in host memory.
  bool strips_adjacent = false;
  // True if the host pool and the staging ring hold the fragments packed: see packed_move.h. Items
  // are then pages, and `fragment_bytes` and `column` count bytes on the device.
  bool packed = false;
  int32_t page_size = 1;

  const Strip* strips = nullptr;  // in device memory
  int32_t strip_count = 0;
  // strip_count * item_count * fragment_bytes is less than 2^31.
  int32_t fragment_bytes = 0;
  // Where the fragments start within the pools' rows, for rows that are moved in parts.
  int64_t column = 0;
  // 1, 2, 4, 8 or 16; divides fragment_bytes and every fragment's address.
  int32_t alignment = 1;

  MoveList device;
  MoveList host;
  int32_t first_item = 0;
  int32_t item_count = 0;

  // If set, stands in for the host pool, and holds the items in order from `first_item`.
  std::byte* staging = nullptr;
  Addressing staged_addressing = Addressing::kPages;

  IndexFault* fault = nullptr;
  int32_t fault_position_offset = 0;
  int32_t max_blocks = 1;
};

// Division of numbers below 2^31 by one multiplication (Granlund and Montgomery, 1994).
class Divisor {
 public:
  explicit Divisor(uint32_t value) : value_(value) {
    while ((uint64_t{1} << shift_) < value) ++shift_;
    multiplier_ = (uint64_t{1} << 32) * ((uint64_t{1} << shift_) - value) / value + 1;
  }

  KVTIER_HOST_DEVICE uint32_t value() const { return value_; }
  KVTIER_HOST_DEVICE uint32_t Divide(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * multiplier_ >> 32) + n) >> shift_;
  }

 private:
  uint32_t value_;
  uint32_t multiplier_ = 0;
  uint32_t shift_ = 0;
};

struct Place {
  uint32_t page = 0;
  uint32_t token = 0;
};

KVTIER_HOST_DEVICE uint64_t AddressOf(const StripSide& side, Place place) {
  return side.base + place.page * side.page_stride + place.token * side.token_stride;
}

KVTIER_HOST_DEVICE Place PlaceOfSlot(uint32_t slot, const Divisor& page_size) {
  const uint32_t page = page_size.Divide(slot);
  return {page, slot - page * page_size.value()};
}

// False, after reporting it, if the item's entry in the list named by `which` is out of range.
KVTIER_HOST_DEVICE bool FindPlace(const MoveArgs& args, int32_t which, uint32_t item,
                                  const Divisor& page_size, Place& place) {
  const MoveList& list = which == kDeviceList ? args.device : args.host;
  // The entry's position, and the token within the page that it names.
  const Place at =
      list.addressing == Addressing::kTokensOfPages ? PlaceOfSlot(item, page_size) : Place{item, 0};
  const int64_t entry = list.is_int64 ? static_cast<const int64_t*>(list.entries)[at.page]
                                      : static_cast<const int32_t*>(list.entries)[at.page];
  if (entry < 0 || entry >= list.limit) {
    Report({entry, static_cast<int32_t>(at.page) + args.fault_position_offset, which}, args.fault);
    return false;
  }
  const auto index = static_cast<uint32_t>(entry);
  place = list.addressing == Addressing::kSlots ? PlaceOfSlot(index, page_size)
                                                : Place{index, at.token};
  return true;
}

// Both are 0 for a fragment that is skipped.
struct Fragment {
  uint64_t source = 0;
  uint64_t destination = 0;
};

// `item` counts from `args.first_item`.
KVTIER_HOST_DEVICE Fragment FindFragment(const MoveArgs& args, uint32_t strip_index, uint32_t item,
                                         const Divisor& page_size) {
  const Strip& strip = args.strips[strip_index];
  Place place;
  uint64_t on_device = 0;
  if (FindPlace(args, kDeviceList, args.first_item + item, page_size, place)) {
    on_device = AddressOf(strip.device, place) + args.column;
  }
  uint64_t on_host = 0;
  if ((args.staging == nullptr || on_device == 0) &&
      FindPlace(args, kHostList, args.first_item + item, page_size, place)) {
    on_host = AddressOf(strip.host, place) + args.column;
  }

  uint64_t outside = on_host;
  if (args.staging != nullptr) {
    place = args.staged_addressing == Addressing::kSlots ? PlaceOfSlot(item, page_size)
                                                         : Place{item, 0};
    outside = reinterpret_cast<uint64_t>(args.staging) + AddressOf(strip.staged, place);
    // A backup's DMA cannot skip a bad pair, so it is given the bytes that the host has already.
    if (on_device == 0 && !args.to_device) on_device = on_host;
  }
  if (on_device == 0 || outside == 0) return {};
  return args.to_device ? Fragment{outside, on_device} : Fragment{on_device, outside};
}

}  // namespace kvtier::internal
