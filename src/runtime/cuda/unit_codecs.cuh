#pragma once

#include <cuda_runtime.h>

#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "runtime/cuda/predicated_access.cuh"
#include "runtime/small_floats.h"

// A codec turns one unit of a row into its form in the cache, and back.
namespace kvtier::internal {

template <typename Word>
struct CopyCodec {
  using RowUnit = Word;
  using CacheUnit = Word;
  static constexpr bool kScaled = false;

  static __device__ Word Pack(Word unit, DType, float) { return unit; }
  static __device__ Word Unpack(Word unit, DType, float) { return unit; }
};

// One element at a time, for views that allow no more.
template <DType kRows>
struct ScalarFp8Codec {
  using RowUnit = std::conditional_t<kRows == DType::kFloat32, uint32_t, uint16_t>;
  using CacheUnit = uint8_t;
  static constexpr bool kScaled = true;

  static __device__ CacheUnit Pack(RowUnit unit, DType fp8, float scale) {
    return Quantize(unit, kRows, fp8, scale);
  }
  static __device__ RowUnit Unpack(CacheUnit unit, DType fp8, float scale) {
    return Dequantize(unit, fp8, kRows, scale);
  }
};

struct TwoVectors {
  uint4 low;
  uint4 high;
};

__device__ __forceinline__ void LoadIf(bool wanted, const void* from, TwoVectors& to) {
  LoadIf(wanted, from, to.low);
  LoadIf(wanted, static_cast<const uint4*>(from) + 1, to.high);
}

// Eight elements at a time.
template <DType kRows>
struct VectorFp8Codec {
  static constexpr bool kWide = kRows == DType::kFloat32;
  using RowUnit = std::conditional_t<kWide, TwoVectors, uint4>;
  using CacheUnit = uint2;
  static constexpr bool kScaled = true;

  static __device__ __forceinline__ CacheUnit Pack(RowUnit unit, DType fp8, float scale) {
    uint32_t words[sizeof(RowUnit) / 4];
    memcpy(words, &unit, sizeof(unit));
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = Widen(words[kWide ? i : i / 2], i % 2);
    Divide(values, scale);
    if (fp8 == DType::kFloat8E4M3) {
      return {Narrow<DType::kFloat8E4M3>(values), Narrow<DType::kFloat8E4M3>(values + 4)};
    }
    return {Narrow<DType::kFloat8E5M2>(values), Narrow<DType::kFloat8E5M2>(values + 4)};
  }

  static __device__ __forceinline__ RowUnit Unpack(CacheUnit unit, DType fp8, float scale) {
    uint32_t words[sizeof(RowUnit) / 4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t code = (i < 4 ? unit.x : unit.y) >> (i % 4 * 8) & 0xFF;
      words[kWide ? i : i / 2] |= Dequantize(code, fp8, kRows, scale) << (kWide ? 0 : i % 2 * 16);
    }
    RowUnit result;
    memcpy(&result, words, sizeof(result));
    return result;
  }

 private:
  static __device__ __forceinline__ float Widen(uint32_t word, bool upper_half) {
    if (kWide) return BitsFloat(word);
    if (kRows == DType::kBFloat16) return BitsFloat(upper_half ? word & 0xFFFF0000 : word << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(word >> upper_half * 16)));
    return value;
  }

  // Gives the fp8 codes that correctly rounded quotients would. This is the arithmetic of the GPU's
  // own division, but with one reciprocal for all values and with no branch.
  static __device__ __forceinline__ void Divide(float (&values)[8], float scale) {
    // Both sides are multiplied by a power of two that makes the divisor positive and moderate. A
    // value that overflows or underflows on the way would have saturated or been zero.
    const float size = fabsf(scale);
    const float shift = copysignf(size < 0x1p-60f ? 0x1p96f : size > 0x1p60f ? 0x1p-96f : 1, scale);
    const float divisor = __fmul_rn(scale, shift);
    float rough;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(divisor));
    const float refined = fmaf(rough, fmaf(-divisor, rough, 1.0f), rough);
    // Only a scale of 0 or infinity needs these two.
    const float inverse = isnan(refined) ? rough : refined;
    const float finite_divisor = fminf(divisor, FLT_MAX);
#pragma unroll
    for (float& value : values) {
      const float dividend = __fmul_rn(value, shift);
      const float estimate = __fmul_rn(dividend, inverse);
      const float excess = fmaf(finite_divisor, estimate, -dividend);
      // What saturates needs no correction, and an infinity would not survive one.
      value = fabsf(estimate) < 0x1p20f ? fmaf(-excess, inverse, estimate) : estimate;
    }
  }

  // Four values.
  template <DType kFp8>
  static __device__ __forceinline__ uint32_t Narrow(const float* values) {
    return NarrowPair<kFp8>(values[0], values[1]) | NarrowPair<kFp8>(values[2], values[3]) << 16;
  }

  template <DType kFp8>
  static __device__ __forceinline__ uint32_t NarrowPair(float low, float high) {
#if __CUDA_ARCH__ >= 890
    uint16_t pair;
    if (kFp8 == DType::kFloat8E4M3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    return pair;
#else
    return EncodeFp8(kFp8, low) | EncodeFp8(kFp8, high) << 8;
#endif
  }
};

}  // namespace kvtier::internal
