#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/index_fault.h"

#ifdef __CUDACC__
#define KVTIER_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define KVTIER_HOST_DEVICE inline
#endif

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

// A plane, or a range of bytes cut from each of its fragments.
struct Strip {
  StripSide device;
  StripSide host;
  StripSide staged;  // `base` is an offset into MoveArgs::staging
};

// How an item's number becomes a page and a token.
enum class Addressing : int32_t {
  kPages,          // entry i is a page, and the item is all of it
  kSlots,          // entry i is a slot
  kTokensOfPages,  // the item is token i % page_size of the page in entry i / page_size
};

struct MoveList {
  const void* entries = nullptr;  // in device memory; null stands for 0, 1, 2, ...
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
  int32_t page_size = 1;

  const Strip* strips = nullptr;  // in device memory
  int32_t strip_count = 0;
  // strip_count * item_count * fragment_bytes is less than 2^31.
  int32_t fragment_bytes = 0;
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

}  // namespace kvtier::internal
