#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

// The checked record that every built-in store keeps for a page. FORMAT.md here gives the format,
// which later releases must go on reading.
namespace kvtier::internal {

using Bytes = absl::Span<const std::byte>;

inline constexpr int kFormatVersion = 1;
inline constexpr int64_t kRecordHeaderBytes = 128;
inline constexpr uint64_t kStampLimit = uint64_t{1} << 63;

struct RecordHeader {
  std::string key;
  int64_t page_bytes = 0;
  uint64_t page_checksum = 0;
  uint64_t stamp = 0;  // Below kStampLimit; a later write or use has a greater one.

  bool operator==(const RecordHeader&) const = default;
};

using EncodedHeader = std::array<std::byte, kRecordHeaderBytes>;

// XXH3, 64 bits, seed 0.
uint64_t Checksum(Bytes bytes);

EncodedHeader EncodeHeader(const RecordHeader& header);

// Reads the header at the start of `bytes`. DataLoss if it is damaged, Unimplemented if it is of
// another version.
absl::StatusOr<RecordHeader> DecodeHeader(Bytes bytes);

// OK if `page` is the one that `header` describes, and belongs to `key`. Fails as DecodeHeader
// does.
absl::Status CheckRecord(Bytes header, Bytes page, std::string_view key);

// Little-endian integers of `width` bytes.
void StoreInteger(uint64_t value, int width, std::byte* out);
uint64_t LoadInteger(const std::byte* in, int width);

inline Bytes AsBytes(std::string_view text) {
  return {reinterpret_cast<const std::byte*>(text.data()), text.size()};
}

// The ways in which a store misses.
inline absl::Status AbsentPage() { return absl::NotFoundError("no page has this key"); }
inline absl::Status DamagedPage() { return absl::NotFoundError("the stored page was damaged"); }
absl::Status PageOfOtherSize(int64_t stored, int64_t wanted);

}  // namespace kvtier::internal
