#pragma once

#include <cstdint>
#include <cstring>

#include "kvtier/geometry.h"
#include "runtime/host_device.h"

// Conversions between float and the narrower types, which give the same bits on both backends.
// Rounding is to nearest even. A NaN comes out with no sign and every other bit set, as it does
// from a GPU's own instructions.
namespace kvtier::internal {

KVTIER_HOST_DEVICE uint32_t FloatBits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

KVTIER_HOST_DEVICE float BitsFloat(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

inline constexpr uint32_t kFloatInfinity = 0x7F800000;
inline constexpr uint32_t kFloatNan = 0x7FFFFFFF;

// `kOverflow` is the code for what is too large, and `kInfinity` the code below the first NaN if
// that is infinite, or else 0.
template <int kExponentBits, int kMantissaBits, uint32_t kOverflow, uint32_t kInfinity>
struct SmallFloat {
  static constexpr int kSignBit = kExponentBits + kMantissaBits;
  static constexpr uint32_t kNan = (1u << kSignBit) - 1;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  // The difference between float's exponent bias and this type's, in place.
  static constexpr uint32_t kRebias = (128u - (1u << (kExponentBits - 1))) << 23;
  // The float whose last place is worth this type's smallest subnormal.
  static constexpr uint32_t kSubnormalAnchor = kRebias + ((kDroppedBits + 1u) << 23);

  static KVTIER_HOST_DEVICE uint32_t Encode(float value) {
    const uint32_t magnitude = FloatBits(value) & kFloatNan;
    const uint32_t rebiased = magnitude - kRebias;
    const uint32_t half = (1u << (kDroppedBits - 1)) - 1 + (rebiased >> kDroppedBits & 1);
    const uint32_t normal = (rebiased + half) >> kDroppedBits;
    const uint32_t subnormal =
        FloatBits(BitsFloat(magnitude) + BitsFloat(kSubnormalAnchor)) - kSubnormalAnchor;
    const uint32_t code = magnitude < kRebias + (1u << 23) ? subnormal : normal;
    const uint32_t sign = FloatBits(value) >> 31 << kSignBit;
    return magnitude > kFloatInfinity ? kNan : sign | (code < kOverflow ? code : kOverflow);
  }

  static KVTIER_HOST_DEVICE float Decode(uint32_t bits) {
    const uint32_t code = bits & kNan;
    uint32_t magnitude = (code << kDroppedBits) + kRebias;
    if (code < (1u << kMantissaBits)) {
      magnitude = FloatBits(BitsFloat(kSubnormalAnchor + code) - BitsFloat(kSubnormalAnchor));
    }
    if (kInfinity != 0 && code == kInfinity) magnitude = kFloatInfinity;
    if (kInfinity != 0 ? code > kInfinity : code == kNan) magnitude = kFloatNan;
    return BitsFloat(magnitude | bits >> kSignBit << 31);
  }
};

using Float16 = SmallFloat<5, 10, 0x7C00, 0x7C00>;
using BFloat16 = SmallFloat<8, 7, 0x7F80, 0x7F80>;
// The fp8 types saturate.
using Float8E4M3 = SmallFloat<4, 3, 0x7E, 0>;
using Float8E5M2 = SmallFloat<5, 2, 0x7B, 0x7C>;

KVTIER_HOST_DEVICE uint32_t EncodeFp8(DType dtype, float value) {
  return dtype == DType::kFloat8E4M3 ? Float8E4M3::Encode(value) : Float8E5M2::Encode(value);
}

// `bits` is an element of `from`: fp32, fp16 or bf16.
KVTIER_HOST_DEVICE uint32_t Quantize(uint32_t bits, DType from, DType to, float scale) {
  const float value = from == DType::kFloat32   ? BitsFloat(bits)
                      : from == DType::kFloat16 ? Float16::Decode(bits)
                                                : BFloat16::Decode(bits);
  return EncodeFp8(to, value / scale);
}

KVTIER_HOST_DEVICE uint32_t Dequantize(uint32_t bits, DType from, DType to, float scale) {
  const float value =
      scale * (from == DType::kFloat8E4M3 ? Float8E4M3::Decode(bits) : Float8E5M2::Decode(bits));
  if (to == DType::kFloat16) return Float16::Encode(value);
  if (to == DType::kBFloat16) return BFloat16::Encode(value);
  return (FloatBits(value) & kFloatNan) > kFloatInfinity ? kFloatNan : FloatBits(value);
}

}  // namespace kvtier::internal
