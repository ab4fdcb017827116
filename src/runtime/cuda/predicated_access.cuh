#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// Loads and stores of global memory under a condition, but with no branch. A small launch takes
// little more than one load's latency. Given a branch, the compiler moves the store's address
// arithmetic into it, and so from the time spent waiting for the load to the time after.
namespace kvtier::internal {

#define KVTIER_PREDICATED(condition, instruction) \
  "{ .reg .pred p; setp.ne.u32 p, " condition ", 0; @p " instruction "; }"

// Each leaves `to` as it is unless `wanted`.
__device__ __forceinline__ void LoadIf(bool wanted, const void* from, uint4& to) {
  asm volatile(KVTIER_PREDICATED("%4", "ld.global.v4.u32 {%0, %1, %2, %3}, [%5]")
               : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
               : "r"(uint32_t{wanted}), "l"(from));
}

template <typename Unit>
__device__ __forceinline__ void LoadIf(bool wanted, const void* from, Unit& to) {
  if (wanted) to = *static_cast<const Unit*>(from);
}

__device__ __forceinline__ void StoreIf(bool wanted, void* to, uint4 unit) {
  asm volatile(KVTIER_PREDICATED("%0", "st.global.v4.u32 [%1], {%2, %3, %4, %5}")
               :
               : "r"(uint32_t{wanted}), "l"(to), "r"(unit.x), "r"(unit.y), "r"(unit.z),
                 "r"(unit.w));
}

__device__ __forceinline__ void StoreIf(bool wanted, void* to, uint2 unit) {
  asm volatile(KVTIER_PREDICATED("%0", "st.global.v2.u32 [%1], {%2, %3}")
               :
               : "r"(uint32_t{wanted}), "l"(to), "r"(unit.x), "r"(unit.y));
}

template <typename Unit>
__device__ __forceinline__ void StoreIf(bool wanted, void* to, Unit unit) {
  static_assert(sizeof(Unit) <= 4);
  asm volatile(KVTIER_PREDICATED("%0", "st.global.u%3 [%1], %2")
               :
               : "r"(uint32_t{wanted}), "l"(to), "r"(uint32_t{unit}), "n"(sizeof(Unit) * 8));
}

#undef KVTIER_PREDICATED

}  // namespace kvtier::internal
