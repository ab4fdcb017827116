#pragma once

#include <cstdint>
#include <initializer_list>

#include "runtime/host_device.h"

// The bytes of a packed plane, and the arithmetic that both backends share. Stored pages outlive a
// build, so a change needs a new tag in PageHasher::WithPackedPages, and a new word for "packed" in
// each engine adapter's identity. Numbers are little-endian.
//
// A plane's page is cut into *segments* of 8 *tiles* of 512 bf16 values. The last segment may have
// fewer tiles, and a *rest* that fills no tile. Every transfer moves a segment's *head*:
//
//   768 bytes a tile    each value's sign and mantissa; then in byte j the 4-bit codes of value j
//                       (low) and of value 256 + j (high)
//   16 bytes a tile     its header: the largest exponent, its escapes' exponents in the order of
//                       their codes, and zeros
//   the rest            as it is
//
// A code is the largest exponent less the value's own, or 15 for an *escape*, which lies that far
// down or further. A tile with more than 15 escapes, an infinity or a NaN *spills*: its header is
// 255 and zeros, its codes are the exponents' low halves, and its *tail* of 256 bytes has their
// high halves. The tail of any other tile is zero.
//
// A segment's *mark* says which of its tails are in use, so that a backup clears only those. Any
// other bytes in its place, as another layout leaves them, stand for all. Loads do not read it.
namespace kvtier::internal::packed {

inline constexpr int kTileBytes = 1024;
inline constexpr int kBodyBytes = 768;
inline constexpr int kHeaderBytes = 16;
inline constexpr int kTailBytes = 256;
inline constexpr int kMarkBytes = 8;
inline constexpr int kSegmentTiles = 8;
inline constexpr int kSegmentBytes = kSegmentTiles * kTileBytes;
// What the sizes and addresses of planes on the device must be multiples of.
inline constexpr int kDeviceAlignment = 16;
// The same for a page in host memory, which the kernels take in words.
inline constexpr int kHostAlignment = sizeof(uint64_t);

// For the first `bytes` of a plane's page, which end with it or with a segment.
KVTIER_HOST_DEVICE constexpr int64_t HeadBytes(int64_t bytes) {
  return bytes - bytes / kTileBytes * (kTileBytes - kBodyBytes - kHeaderBytes);
}
KVTIER_HOST_DEVICE constexpr int64_t TailBytes(int64_t bytes) {
  return bytes / kTileBytes * kTailBytes;
}
KVTIER_HOST_DEVICE constexpr int64_t Segments(int64_t bytes) {
  return (bytes + kSegmentBytes - 1) / kSegmentBytes;
}

// The mark of a segment with no tail in use; bit i is set if tile i's is. It names its tails by
// their number and their `distance` before it in words, so it misleads no pool of another geometry.
KVTIER_HOST_DEVICE uint64_t CleanMark(uint64_t distance, uint32_t tiles) {
  return 0x9E3779B97F4A7C00 ^ (distance << 16 | tiles << 8);
}

// A bit for each tail that may not be zero.
KVTIER_HOST_DEVICE uint32_t UsedTails(uint64_t mark, uint64_t clean) {
  return (mark ^ clean) >> kSegmentTiles == 0 ? static_cast<uint32_t>(mark ^ clean) : ~0U;
}

// A tile is worked on in 32 *slices*, one for each thread of a warp. Slice s has values 8s to
// 8s + 7 of each half of the tile, and so word s of each 256 bytes of the body and of the tail.
inline constexpr int kSlices = 32;
inline constexpr uint32_t kMaxEscapes = kHeaderBytes - 1;
inline constexpr uint32_t kSpilled = 255;

struct Words {
  uint64_t first = 0;
  uint64_t second = 0;
};

// A byte for each of a slice's values.
struct Slice {
  Words fractions;  // sign and mantissa
  Words exponents;
};

KVTIER_HOST_DEVICE constexpr uint64_t EachByte(uint64_t byte) { return byte * 0x0101010101010101; }

// Bytes 0, 2, 4 and 6.
KVTIER_HOST_DEVICE uint64_t EvenBytes(uint64_t word) {
#ifdef __CUDA_ARCH__
  return __byte_perm(word, word >> 32, 0x6420);
#else
  word &= 0x00FF00FF00FF00FF;
  word = (word | word >> 8) & 0x0000FFFF0000FFFF;
  return (word | word >> 16) & 0xFFFFFFFF;
#endif
}

KVTIER_HOST_DEVICE uint64_t OddBytes(uint64_t word) {
#ifdef __CUDA_ARCH__
  return __byte_perm(word, word >> 32, 0x7531);
#else
  return EvenBytes(word >> 8);
#endif
}

KVTIER_HOST_DEVICE uint64_t Interleave(uint32_t even, uint32_t odd) {
#ifdef __CUDA_ARCH__
  return __byte_perm(even, odd, 0x5140) | uint64_t{__byte_perm(even, odd, 0x7362)} << 32;
#else
  const auto spread = [](uint64_t word) {
    word = (word | word << 16) & 0x0000FFFF0000FFFF;
    return (word | word << 8) & 0x00FF00FF00FF00FF;
  };
  return spread(even) | spread(odd) << 8;
#endif
}

KVTIER_HOST_DEVICE void SplitValues(Words values, uint64_t& fractions, uint64_t& exponents) {
  const uint64_t low = EvenBytes(values.first) | EvenBytes(values.second) << 32;
  const uint64_t high = OddBytes(values.first) | OddBytes(values.second) << 32;
  fractions = (high & EachByte(0x80)) | (low & EachByte(0x7F));
  exponents = (high << 1 & EachByte(0xFE)) | (low >> 7 & EachByte(0x01));
}

KVTIER_HOST_DEVICE Words JoinValues(uint64_t fractions, uint64_t exponents) {
  const uint64_t low = (fractions & EachByte(0x7F)) | (exponents << 7 & EachByte(0x80));
  const uint64_t high = (fractions & EachByte(0x80)) | (exponents >> 1 & EachByte(0x7F));
  return {Interleave(low, high), Interleave(low >> 32, high >> 32)};
}

// From 8 values of each half of the tile.
KVTIER_HOST_DEVICE Slice SliceOf(Words first, Words second) {
  Slice slice;
  SplitValues(first, slice.fractions.first, slice.exponents.first);
  SplitValues(second, slice.fractions.second, slice.exponents.second);
  return slice;
}

KVTIER_HOST_DEVICE uint32_t LargestByte(Words bytes) {
  uint32_t largest = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    for (const uint64_t word : {bytes.first, bytes.first >> 32, bytes.second, bytes.second >> 32}) {
      const uint32_t on_top = static_cast<uint32_t>(word) << shift;
      largest = on_top > largest ? on_top : largest;
    }
  }
  return largest >> 24;
}

// The low halves of 16 bytes as a word of codes.
KVTIER_HOST_DEVICE uint64_t JoinHalves(Words bytes) {
  return (bytes.first & EachByte(0x0F)) | (bytes.second << 4 & EachByte(0xF0));
}

KVTIER_HOST_DEVICE Words SplitHalves(uint64_t codes) {
  return {codes & EachByte(0x0F), codes >> 4 & EachByte(0x0F)};
}

KVTIER_HOST_DEVICE uint64_t CodesOf(Words exponents, uint32_t largest) {
  const auto code = [&](uint64_t bytes) {
    const uint64_t below = EachByte(largest) - bytes;
    const uint64_t far = ((below >> 4 & EachByte(0x0F)) + EachByte(0x0F)) & EachByte(0x10);
    return below | (far - (far >> 4));
  };
  return JoinHalves({code(exponents.first), code(exponents.second)});
}

// The lowest bit of each code that is an escape.
KVTIER_HOST_DEVICE uint64_t EscapesIn(uint64_t codes) {
  codes &= codes >> 2;
  return codes & codes >> 1 & EachByte(0x11);
}

KVTIER_HOST_DEVICE uint32_t CountBits(uint64_t word) {
#ifdef __CUDA_ARCH__
  return __popcll(word);
#else
  return __builtin_popcountll(word);
#endif
}

// Which of a slice's 16 values the first of `escapes` is.
KVTIER_HOST_DEVICE uint32_t FirstEscape(uint64_t escapes) {
  const uint32_t code = CountBits(~escapes & (escapes - 1)) / 4;
  return code % 2 * 8 + code / 2;
}

// These two take `index` modulo 16, so no page can lead them astray.
KVTIER_HOST_DEVICE uint64_t ByteOf(Words bytes, uint32_t index) {
  return ((index & 8) == 0 ? bytes.first : bytes.second) >> index % 8 * 8 & 255;
}

KVTIER_HOST_DEVICE void FlipByte(Words& bytes, uint32_t index, uint64_t bits) {
  bytes.first ^= (index & 8) == 0 ? bits << index % 8 * 8 : 0;
  bytes.second ^= (index & 8) == 0 ? 0 : bits << index % 8 * 8;
}

// Adds a slice's escapes to `header`, behind the `earlier` ones of the tile.
KVTIER_HOST_DEVICE void AddEscapes(Words exponents, uint64_t escapes, uint32_t earlier,
                                   Words& header) {
  for (; escapes != 0; escapes &= escapes - 1) {
    FlipByte(header, ++earlier, ByteOf(exponents, FirstEscape(escapes)));
  }
}

// For a tile that did not spill.
KVTIER_HOST_DEVICE Words ExponentsOf(uint64_t codes, Words header, uint32_t earlier) {
  const uint64_t largest = EachByte(ByteOf(header, 0));
  const Words below = SplitHalves(codes);
  Words exponents = {largest - below.first, largest - below.second};
  for (uint64_t escapes = EscapesIn(codes); escapes != 0; escapes &= escapes - 1) {
    const uint32_t value = FirstEscape(escapes);
    FlipByte(exponents, value, ByteOf(exponents, value) ^ ByteOf(header, ++earlier));
  }
  return exponents;
}

KVTIER_HOST_DEVICE uint64_t TailOf(Words exponents) {
  return JoinHalves({exponents.first >> 4, exponents.second >> 4});
}

KVTIER_HOST_DEVICE Words SpilledExponents(uint64_t codes, uint64_t tail) {
  const Words low = SplitHalves(codes);
  const Words high = SplitHalves(tail);
  return {low.first | high.first << 4, low.second | high.second << 4};
}

}  // namespace kvtier::internal::packed
