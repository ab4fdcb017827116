#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define REPLAY_HOST_DEVICE __host__ __device__
#else
#define REPLAY_HOST_DEVICE
#endif

namespace kvtier::tools::replay {

// One step of SplitMix64: a bijection in which each input bit reaches each output bit.
REPLAY_HOST_DEVICE inline uint64_t Mix(uint64_t value) {
  value += 0x9E3779B97F4A7C15;
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
  value = (value ^ value >> 27) * 0x94D049BB133111EB;
  return value ^ value >> 31;
}

}  // namespace kvtier::tools::replay
