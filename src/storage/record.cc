#include "storage/record.h"

#include <xxhash.h>
#if KVTIER_HAS_XXH3_DISPATCH
#include <xxh_x86dispatch.h>  // Makes XXH3_64bits pick the CPU's widest vectors.
#endif

#include <cstring>

#include "core/status.h"
#include "kvtier/page_store.h"

namespace kvtier::internal {
namespace {

constexpr std::string_view kMagic = "KVTR";

// Offsets in the header.
constexpr int kVersion = 4;
constexpr int kKeyBytes = 6;
constexpr int kPageBytes = 8;
constexpr int kPageChecksum = 16;
constexpr int kStamp = 24;
constexpr int kKey = 32;
constexpr int kHeaderChecksum = 120;

}  // namespace

uint64_t Checksum(Bytes bytes) {
  // The dispatcher's first call sets its globals without a lock.
  [[maybe_unused]] static const uint64_t first_call = [] {
    const std::array<std::byte, 1024> long_input{};
    return XXH3_64bits(long_input.data(), long_input.size());
  }();
  return XXH3_64bits(bytes.data(), bytes.size());
}

void StoreInteger(uint64_t value, int width, std::byte* out) {
  for (int i = 0; i < width; ++i) out[i] = static_cast<std::byte>(value >> (8 * i));
}

uint64_t LoadInteger(const std::byte* in, int width) {
  uint64_t value = 0;
  for (int i = 0; i < width; ++i) value |= static_cast<uint64_t>(in[i]) << (8 * i);
  return value;
}

EncodedHeader EncodeHeader(const RecordHeader& header) {
  EncodedHeader out{};
  std::memcpy(out.data(), kMagic.data(), kMagic.size());
  StoreInteger(kFormatVersion, 2, &out[kVersion]);
  StoreInteger(header.key.size(), 2, &out[kKeyBytes]);
  StoreInteger(header.page_bytes, 8, &out[kPageBytes]);
  StoreInteger(header.page_checksum, 8, &out[kPageChecksum]);
  StoreInteger(header.stamp, 8, &out[kStamp]);
  std::memcpy(&out[kKey], header.key.data(), header.key.size());
  StoreInteger(Checksum({out.data(), kHeaderChecksum}), 8, &out[kHeaderChecksum]);
  return out;
}

absl::StatusOr<RecordHeader> DecodeHeader(Bytes bytes) {
  if (bytes.size() < kRecordHeaderBytes || bytes.first(kMagic.size()) != AsBytes(kMagic) ||
      LoadInteger(&bytes[kHeaderChecksum], 8) != Checksum(bytes.first(kHeaderChecksum))) {
    return absl::DataLossError("the record's header is damaged");
  }
  if (const uint64_t version = LoadInteger(&bytes[kVersion], 2); version != kFormatVersion) {
    return absl::UnimplementedError(absl::StrCat("the record is of format ", version));
  }
  const uint64_t key_bytes = LoadInteger(&bytes[kKeyBytes], 2);
  const uint64_t page_bytes = LoadInteger(&bytes[kPageBytes], 8);
  const uint64_t stamp = LoadInteger(&bytes[kStamp], 8);
  if (key_bytes == 0 || key_bytes > PageStore::kMaxKeyBytes || page_bytes == 0 ||
      page_bytes > PageStore::kMaxPageBytes || stamp >= kStampLimit) {
    return absl::DataLossError("a field of the record's header is out of range");
  }
  return RecordHeader{.key = std::string(reinterpret_cast<const char*>(&bytes[kKey]), key_bytes),
                      .page_bytes = static_cast<int64_t>(page_bytes),
                      .page_checksum = LoadInteger(&bytes[kPageChecksum], 8),
                      .stamp = stamp};
}

absl::Status CheckRecord(Bytes header, Bytes page, std::string_view key) {
  KVTIER_ASSIGN_OR_RETURN(const RecordHeader decoded, DecodeHeader(header));
  if (decoded.key != key) return absl::DataLossError("the record is another key's");
  if (page.size() != decoded.page_bytes || Checksum(page) != decoded.page_checksum) {
    return absl::DataLossError("the record's page is damaged");
  }
  return absl::OkStatus();
}

absl::Status PageOfOtherSize(int64_t stored, int64_t wanted) {
  return absl::NotFoundError(absl::StrCat("the stored page has ", stored, " bytes, not ", wanted));
}

}  // namespace kvtier::internal
