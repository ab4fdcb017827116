// Feeds the record reader and the disk store's index reader. It needs clang and libclang-rt-dev:
//
//   cmake -S . -B build-fuzz -DCMAKE_CXX_COMPILER=clang++ -DKVTIER_CUDA=OFF
//       -DKVTIER_SANITIZE=fuzzer-no-link,address,undefined
//   cmake --build build-fuzz --target kvtier-storage-fuzzer
//   mkdir -p build-fuzz/corpus
//   TMPDIR=/dev/shm build-fuzz/bin/kvtier-storage-fuzzer -max_total_time=300 -max_len=12000
//       build-fuzz/corpus tests/storage/format-1

#include <cstdlib>
#include <cstring>

#include "kvtier/log.h"
#include "kvtier/stores.h"
#include "storage/record.h"
#include "storage/temp_directory.h"

namespace kvtier::internal {
namespace {

#define REQUIRE(condition) ((condition) ? void() : std::abort())

constexpr int64_t kCap = kMiB;
constexpr size_t kBlock = 4096;
constexpr size_t kMaxCells = 32;

std::byte* At(std::string& text, size_t offset) {
  return reinterpret_cast<std::byte*>(text.data()) + offset;
}

// A fuzzer cannot guess checksums. This puts that of `bytes` bytes right behind them.
void Seal(std::string& text, size_t start, size_t bytes) {
  if (start + bytes + 8 > text.size()) return;
  StoreInteger(Checksum({At(text, start), bytes}), 8, At(text, start + bytes));
}

void FuzzRecord(std::string record, bool seal) {
  if (seal && record.size() > kRecordHeaderBytes) {
    StoreInteger(Checksum(AsBytes(record).subspan(kRecordHeaderBytes)), 8, At(record, 16));
    Seal(record, 0, 120);
  }
  const absl::StatusOr<RecordHeader> header = DecodeHeader(AsBytes(record));
  const Bytes page = AsBytes(record).subspan(std::min<size_t>(record.size(), kRecordHeaderBytes));
  const bool whole = CheckRecord(AsBytes(record), page, header.ok() ? header->key : "a").ok();
  if (!header.ok()) return REQUIRE(!whole);
  const absl::StatusOr<RecordHeader> again = DecodeHeader(EncodeHeader(*header));
  REQUIRE(again.ok() && EncodeHeader(*again) == EncodeHeader(*header));
  REQUIRE(!CheckRecord(AsBytes(record), page, header->key + "x").ok());
  REQUIRE(whole == (page.size() == header->page_bytes && Checksum(page) == header->page_checksum));
}

// Whatever a segment holds, the store keeps its cap, returns only pages that match a header in the
// file, and still takes new ones.
void FuzzSegment(std::string segment, bool seal, bool twice) {
  if (seal) Seal(segment, 0, 24);
  std::vector<RecordHeader> headers;
  for (size_t at = kBlock; at + kRecordHeaderBytes <= segment.size(); at += kRecordHeaderBytes) {
    if (seal && at < kBlock + kMaxCells * kRecordHeaderBytes && segment[at] == 'K')
      Seal(segment, at, 120);
    absl::StatusOr<RecordHeader> header = DecodeHeader(AsBytes(segment).subspan(at));
    if (header.ok() && header->page_bytes <= kCap) headers.push_back(*std::move(header));
  }
  const test::TempDirectory directory;
  test::WriteFile(directory / "kvtier-store", "kvtier disk store, format 1\n");
  test::WriteFile(directory / "segment-0", segment);
  if (twice) test::WriteFile(directory / "segment-1", segment);

  const auto store =
      OpenDiskStore({.directory = directory.path(), .bytes = kCap, .io_uring = false});
  if (!store.ok()) {
    return REQUIRE(absl::IsFailedPrecondition(store.status()) &&
                   test::ReadFile(directory / "segment-0") == segment);
  }
  const absl::Time never = absl::InfiniteFuture();
  for (const RecordHeader& header : headers) {
    std::vector<std::byte> page(header.page_bytes);
    const absl::Status status = (*store)->Get({{header.key, absl::MakeSpan(page)}}, never)[0];
    REQUIRE(absl::IsNotFound(status) ||
            (status.ok() && std::ranges::any_of(headers, [&](const RecordHeader& each) {
               return each.key == header.key && each.page_checksum == Checksum(page);
             })));
  }
  const std::vector<std::byte> written(100, std::byte{7});
  std::vector<std::byte> read(100);
  REQUIRE((*store)->Put({{"a", written}}, never)[0].ok());
  REQUIRE((*store)->Get({{"a", absl::MakeSpan(read)}}, never)[0].ok() && read == written);
  REQUIRE(directory.Bytes() <= kCap);
}

}  // namespace
}  // namespace kvtier::internal

// The input is a record or a segment file. Its length picks the options, so that the files in
// format-1/ are seeds as they are.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kvtier::SetLogSink([](kvtier::LogLevel, std::string_view) {});
  const std::string input(data, data + size);
  const bool seal = size % 8 != 7;
  kvtier::internal::FuzzRecord(input, seal);
  if (!input.starts_with("KVTR")) kvtier::internal::FuzzSegment(input, seal, size % 3 == 1);
  return 0;
}
