#include "storage/disk/segment.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "absl/memory/memory.h"
#include "core/status.h"
#include "kvtier/page_store.h"

namespace kvtier::internal {
namespace {

constexpr std::string_view kMagic = "KVTIERSG";

// Offsets in the file's header.
constexpr int kVersion = 8;
constexpr int kCells = 12;
constexpr int kPageBytes = 16;
constexpr int kChecksum = 24;
using FileHeader = std::array<std::byte, 32>;

constexpr int64_t kCellsPerRead = 8192;
constexpr EncodedHeader kEmptyCell{};

FileHeader EncodeShape(const SegmentShape& shape) {
  FileHeader out{};
  std::memcpy(out.data(), kMagic.data(), kMagic.size());
  StoreInteger(kFormatVersion, 4, &out[kVersion]);
  StoreInteger(shape.cells, 4, &out[kCells]);
  StoreInteger(shape.page_bytes, 8, &out[kPageBytes]);
  StoreInteger(Checksum({out.data(), kChecksum}), 8, &out[kChecksum]);
  return out;
}

absl::StatusOr<SegmentShape> DecodeShape(Bytes bytes, const std::string& name) {
  if (bytes.first(kMagic.size()) != AsBytes(kMagic) ||
      LoadInteger(&bytes[kChecksum], 8) != Checksum(bytes.first(kChecksum))) {
    return absl::DataLossError(absl::StrCat(name, " has no valid header"));
  }
  if (const uint64_t version = LoadInteger(&bytes[kVersion], 4); version != kFormatVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        name, " is of format ", version, "; this release reads format ", kFormatVersion));
  }
  const SegmentShape shape{.page_bytes = static_cast<int64_t>(LoadInteger(&bytes[kPageBytes], 8)),
                           .cells = static_cast<int64_t>(LoadInteger(&bytes[kCells], 4))};
  if (shape.page_bytes < 1 || shape.page_bytes > PageStore::kMaxPageBytes || shape.cells < 1 ||
      shape.cells > SegmentShape::kMaxCells) {
    return absl::DataLossError(absl::StrCat(name, " has an impossible shape"));
  }
  return shape;
}

absl::Status Allocate(const File& file, int64_t bytes) {
  int result = 0;
  do {
    result = file.calls().allocate(file.fd(), 0, 0, bytes);
  } while (result != 0 && errno == EINTR);
  if (result != 0 && (errno == EOPNOTSUPP || errno == ENOSYS)) result = ftruncate(file.fd(), bytes);
  if (result == 0) return absl::OkStatus();
  return DiskError(errno, "cannot claim space for the disk store");
}

int ModeOf(FileAccess access) { return access.read_only ? O_RDONLY : O_RDWR; }

}  // namespace

SegmentShape SegmentShape::Fitting(int64_t page_bytes, int64_t file_bytes) {
  SegmentShape shape{.page_bytes = page_bytes};
  shape.cells =
      std::clamp<int64_t>(file_bytes / (shape.cell_bytes() + kRecordHeaderBytes), 0, kMaxCells);
  while (shape.cells > 0 && shape.file_bytes() > file_bytes) --shape.cells;
  return shape;
}

DiskSegment::DiskSegment(const File& directory, std::string name, SegmentShape shape, File file,
                         FileAccess access)
    : name_(std::move(name)),
      shape_(shape),
      file_(std::move(file)),
      direct_file_(access.direct_io && shape.page_bytes >= kDirectPageBytes
                       ? directory.OpenChild(name_.c_str(), ModeOf(access) | O_DIRECT)
                       : File(-1, directory.calls())) {}

absl::StatusOr<std::unique_ptr<DiskSegment>> DiskSegment::Create(const File& directory,
                                                                 std::string name,
                                                                 SegmentShape shape,
                                                                 bool direct_io) {
  File file = directory.OpenChild(name.c_str(), O_RDWR | O_CREAT | O_EXCL);
  if (!file.is_open() && errno == EEXIST) return absl::AlreadyExistsError(name);
  if (!file.is_open()) return DiskError(errno, "cannot create a file of the disk store");
  absl::Status status = Allocate(file, shape.file_bytes());
  if (status.ok()) status = file.Write(0, EncodeShape(shape));
  if (!status.ok()) {
    unlinkat(directory.fd(), name.c_str(), 0);
    return status;
  }
  return absl::WrapUnique(new DiskSegment(directory, std::move(name), shape, std::move(file),
                                          {.direct_io = direct_io}));
}

absl::StatusOr<std::unique_ptr<DiskSegment>> DiskSegment::Open(const File& directory,
                                                               std::string name,
                                                               FileAccess access) {
  // Opening a pipe of that name must not wait.
  File file = directory.OpenChild(name.c_str(), ModeOf(access) | O_NONBLOCK);
  if (!file.is_open()) return absl::ErrnoToStatus(errno, absl::StrCat("cannot open ", name));
  // Reading ahead of the index would fetch pages. ReadIndex turns it on again.
  posix_fadvise(file.fd(), 0, 0, POSIX_FADV_RANDOM);
  FileHeader header{};
  KVTIER_RETURN_IF_ERROR(file.Read(0, absl::MakeSpan(header)).status());
  KVTIER_ASSIGN_OR_RETURN(const SegmentShape shape, DecodeShape(header, name));
  return absl::WrapUnique(
      new DiskSegment(directory, std::move(name), shape, std::move(file), access));
}

absl::StatusOr<std::vector<DiskSegment::Entry>> DiskSegment::ReadIndex(
    std::vector<int64_t>* bad_cells) const {
  struct stat info {};
  if (fstat(file_.fd(), &info) != 0) return absl::ErrnoToStatus(errno, name_);

  std::vector<Entry> entries;
  std::vector<std::byte> chunk;
  for (int64_t first = 0; first < shape_.cells; first += kCellsPerRead) {
    if (SegmentShape::header_offset(first) >= info.st_size) break;
    const int64_t count = std::min(kCellsPerRead, shape_.cells - first);
    chunk.assign(count * kRecordHeaderBytes, std::byte{0});
    KVTIER_RETURN_IF_ERROR(
        file_.Read(SegmentShape::header_offset(first), absl::MakeSpan(chunk)).status());
    for (int64_t cell = first; cell < first + count; ++cell) {
      const std::byte* bytes = &chunk[(cell - first) * kRecordHeaderBytes];
      if (std::memcmp(bytes, kEmptyCell.data(), kRecordHeaderBytes) == 0) continue;
      absl::StatusOr<RecordHeader> header = DecodeHeader({bytes, kRecordHeaderBytes});
      if (header.ok() && header->page_bytes == shape_.page_bytes &&
          shape_.page_offset(cell) + shape_.page_bytes <= info.st_size) {
        entries.push_back({cell, *std::move(header)});
      } else if (bad_cells != nullptr) {
        bad_cells->push_back(cell);
      }
    }
  }
  posix_fadvise(file_.fd(), 0, 0, POSIX_FADV_NORMAL);
  return entries;
}

absl::StatusOr<std::vector<DiskSegment::Entry>> DiskSegment::Recover() const {
  std::vector<int64_t> bad_cells;
  KVTIER_ASSIGN_OR_RETURN(std::vector<Entry> entries, ReadIndex(&bad_cells));
  absl::Status status;
  for (size_t i = 0; i < bad_cells.size() && status.ok(); ++i) status = ClearHeader(bad_cells[i]);
  if (status.ok() && lseek(file_.fd(), 0, SEEK_END) != shape_.file_bytes() &&
      ftruncate(file_.fd(), shape_.file_bytes()) != 0) {
    status = DiskError(errno, absl::StrCat("cannot restore the length of ", name_));
  }
  // What is left unmended is left out again next time, or fails its checksum.
  if (!status.ok() && !absl::IsResourceExhausted(status)) return status;
  return entries;
}

absl::StatusOr<EncodedHeader> DiskSegment::ReadHeader(int64_t cell) const {
  EncodedHeader header{};
  KVTIER_RETURN_IF_ERROR(
      file_.Read(SegmentShape::header_offset(cell), absl::MakeSpan(header)).status());
  return header;
}

absl::Status DiskSegment::WriteHeader(int64_t cell, const RecordHeader& header) const {
  return file_.Write(SegmentShape::header_offset(cell), EncodeHeader(header));
}

absl::Status DiskSegment::ClearHeader(int64_t cell) const {
  return file_.Write(SegmentShape::header_offset(cell), kEmptyCell);
}

}  // namespace kvtier::internal
