#pragma once

#include <cstdint>

#include "runtime/move.h"
#include "runtime/packed_format.h"

// Where a packed move finds its bytes. Addresses come from the lists and the geometry, and never
// from what a page holds.
namespace kvtier::internal::packed {

// One segment of one fragment. `head` is null if it is skipped.
struct Segment {
  // Null, and `head` not, for a bad pair in a staged backup. Its DMA cannot skip the pair, so
  // `head` must get the bytes that `host_head` has already.
  uint64_t* values = nullptr;
  uint64_t* head = nullptr;  // in the staging buffer, if there is one
  uint64_t* host_head = nullptr;
  uint64_t* tails = nullptr;
  uint64_t* mark = nullptr;
  uint32_t tiles = 0;
  uint32_t rest_words = 0;

  static constexpr uint32_t kWord = sizeof(uint64_t);

  KVTIER_HOST_DEVICE uint64_t* values_of(uint32_t tile) const {
    return values + size_t{tile} * (kTileBytes / kWord);
  }
  KVTIER_HOST_DEVICE uint64_t* body_of(uint32_t tile) const {
    return head + size_t{tile} * (kBodyBytes / kWord);
  }
  KVTIER_HOST_DEVICE uint64_t* tail_of(uint32_t tile) const {
    return tails + size_t{tile} * (kTailBytes / kWord);
  }
  KVTIER_HOST_DEVICE uint64_t* headers() const { return body_of(tiles); }
  KVTIER_HOST_DEVICE uint64_t* rest_in_values() const { return values_of(tiles); }
  KVTIER_HOST_DEVICE uint64_t* rest_in_head() const {
    return headers() + size_t{tiles} * (kHeaderBytes / kWord);
  }
  KVTIER_HOST_DEVICE uint32_t head_words() const {
    return tiles * ((kBodyBytes + kHeaderBytes) / kWord) + rest_words;
  }
  KVTIER_HOST_DEVICE uint64_t clean_mark() const { return CleanMark(mark - tails, tiles); }
};

// `item` counts from `args.first_item`, and `index` from the fragment's first segment.
KVTIER_HOST_DEVICE Segment FindSegment(const MoveArgs& args, uint32_t strip_index, uint32_t item,
                                       uint32_t index, const Divisor& page_size) {
  constexpr uint64_t kHeadBytes = HeadBytes(kSegmentBytes);
  const auto at = [](uint64_t address) { return reinterpret_cast<uint64_t*>(address); };
  const Strip& strip = args.strips[strip_index];
  Place on_device;
  Place on_host;
  const bool has_device =
      FindPlace(args, kDeviceList, args.first_item + item, page_size, on_device);
  if (!FindPlace(args, kHostList, args.first_item + item, page_size, on_host) ||
      (!has_device && (args.to_device || args.staging == nullptr))) {
    return {};
  }
  const uint64_t in_plane = static_cast<uint64_t>(args.column) / kSegmentBytes + index;
  const uint64_t host = AddressOf(strip.host, on_host);
  const uint32_t left = args.fragment_bytes - index * kSegmentBytes;
  const uint32_t bytes = left < kSegmentBytes ? left : kSegmentBytes;
  Segment segment;
  if (has_device)
    segment.values = at(AddressOf(strip.device, on_device) + in_plane * kSegmentBytes);
  segment.head = segment.host_head = at(host + in_plane * kHeadBytes);
  if (args.staging != nullptr) {
    segment.head = at(reinterpret_cast<uint64_t>(args.staging) +
                      AddressOf(strip.staged, {item, 0}) + index * kHeadBytes);
  }
  segment.tails = at(host + strip.spill.tails + in_plane * TailBytes(kSegmentBytes));
  segment.mark = at(host + strip.spill.marks + in_plane * kMarkBytes);
  segment.tiles = bytes / kTileBytes;
  segment.rest_words = bytes % kTileBytes / Segment::kWord;
  return segment;
}

}  // namespace kvtier::internal::packed
