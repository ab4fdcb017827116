#include "runtime/cpu/cpu_packed_move.h"

#include <algorithm>
#include <array>

#include "runtime/packed_move.h"

namespace kvtier::internal {
namespace packed {
namespace {

// Whether it spilled.
bool PackTile(const Segment& segment, uint32_t tile, bool tail_in_use) {
  const uint64_t* const values = segment.values_of(tile);
  uint64_t* const body = segment.body_of(tile);
  uint64_t* const codes = body + 2 * kSlices;
  std::array<Words, kSlices> exponents;
  uint32_t largest = 0;
  for (int i = 0; i < kSlices; ++i) {
    const uint64_t* const own = values + 2 * i;
    const Slice slice = SliceOf({own[0], own[1]}, {own[2 * kSlices], own[2 * kSlices + 1]});
    body[i] = slice.fractions.first;
    body[kSlices + i] = slice.fractions.second;
    exponents[i] = slice.exponents;
    largest = std::max(largest, LargestByte(slice.exponents));
  }
  Words header = {largest};
  uint32_t escape_count = 0;
  for (int i = 0; i < kSlices && escape_count <= kMaxEscapes; ++i) {
    codes[i] = CodesOf(exponents[i], largest);
    if (const uint64_t escapes = EscapesIn(codes[i]); escapes != 0) {
      AddEscapes(exponents[i], escapes, escape_count, header);
      escape_count += CountBits(escapes);
    }
  }
  const bool spills = largest == kSpilled || escape_count > kMaxEscapes;
  if (spills) {
    header = {kSpilled};
    std::ranges::transform(exponents, codes, JoinHalves);
    std::ranges::transform(exponents, segment.tail_of(tile), TailOf);
  } else if (tail_in_use) {
    std::fill_n(segment.tail_of(tile), kSlices, 0);
  }
  segment.headers()[2 * tile] = header.first;
  segment.headers()[2 * tile + 1] = header.second;
  return spills;
}

void UnpackTile(const Segment& segment, uint32_t tile) {
  const uint64_t* const body = segment.body_of(tile);
  const Words header = {segment.headers()[2 * tile], segment.headers()[2 * tile + 1]};
  uint32_t escape_count = 0;
  for (int i = 0; i < kSlices; ++i) {
    const uint64_t codes = body[2 * kSlices + i];
    const Words exponents = ByteOf(header, 0) == kSpilled
                                ? SpilledExponents(codes, segment.tail_of(tile)[i])
                                : ExponentsOf(codes, header, escape_count);
    if (const uint64_t escapes = EscapesIn(codes); escapes != 0) escape_count += CountBits(escapes);
    const Words first = JoinValues(body[i], exponents.first);
    const Words second = JoinValues(body[kSlices + i], exponents.second);
    uint64_t* const own = segment.values_of(tile) + 2 * i;
    own[0] = first.first;
    own[1] = first.second;
    own[2 * kSlices] = second.first;
    own[2 * kSlices + 1] = second.second;
  }
}

void Pack(const Segment& segment) {
  if (segment.values == nullptr) {
    std::copy_n(segment.host_head, segment.head_words(), segment.head);
    return;
  }
  uint64_t mark = segment.clean_mark();
  const uint32_t used = UsedTails(*segment.mark, mark);
  for (uint32_t tile = 0; tile < segment.tiles; ++tile) {
    if (PackTile(segment, tile, (used >> tile & 1) != 0)) mark |= 1U << tile;
  }
  std::copy_n(segment.rest_in_values(), segment.rest_words, segment.rest_in_head());
  *segment.mark = mark;
}

void Unpack(const Segment& segment) {
  for (uint32_t tile = 0; tile < segment.tiles; ++tile) UnpackTile(segment, tile);
  std::copy_n(segment.rest_in_head(), segment.rest_words, segment.rest_in_values());
}

}  // namespace
}  // namespace packed

void RunPackedMove(const MoveArgs& args) {
  const Divisor page_size(args.page_size);
  for (int item = 0; item < args.item_count; ++item) {
    for (int strip = 0; strip < args.strip_count; ++strip) {
      for (int index = 0; index < packed::Segments(args.fragment_bytes); ++index) {
        const packed::Segment segment = packed::FindSegment(args, strip, item, index, page_size);
        if (segment.head == nullptr) continue;
        args.to_device ? packed::Unpack(segment) : packed::Pack(segment);
      }
    }
  }
}

}  // namespace kvtier::internal
