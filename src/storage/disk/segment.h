#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "storage/disk/file.h"
#include "storage/record.h"

namespace kvtier::internal {

// Pages from this size on start on a block, so that they can be moved by direct I/O.
inline constexpr int64_t kDirectPageBytes = 64 << 10;

// Where things are in a segment file: a block of header, an index of one record header for each
// cell, and the cells, each of which holds one page.
struct SegmentShape {
  static constexpr int64_t kMaxCells = 1 << 20;

  // The shape with the most cells in a file of at most `file_bytes`. It may have none.
  static SegmentShape Fitting(int64_t page_bytes, int64_t file_bytes);

  int64_t cell_bytes() const {
    return page_bytes < kDirectPageBytes ? page_bytes : RoundUpToBlock(page_bytes);
  }
  static int64_t header_offset(int64_t cell) { return kBlockBytes + cell * kRecordHeaderBytes; }
  int64_t page_offset(int64_t cell) const {
    return RoundUpToBlock(header_offset(cells)) + cell * cell_bytes();
  }
  int64_t file_bytes() const { return RoundUpToBlock(page_offset(cells)); }

  int64_t page_bytes = 0;
  int64_t cells = 0;
};

struct FileAccess {
  bool direct_io = false;
  bool read_only = false;
};

// One file of a disk store. Threads may work on different cells at once.
class DiskSegment {
 public:
  struct Entry {
    int64_t cell;
    RecordHeader header;
  };

  // Claims the file's whole space. A failure leaves no new file. AlreadyExists if the name is
  // taken.
  static absl::StatusOr<std::unique_ptr<DiskSegment>> Create(const File& directory,
                                                             std::string name, SegmentShape shape,
                                                             bool direct_io);

  // Changes nothing. DataLoss if the header is damaged or was never written, FailedPrecondition
  // if it is of another version.
  static absl::StatusOr<std::unique_ptr<DiskSegment>> Open(const File& directory, std::string name,
                                                           FileAccess access);

  // Returns the pages that the index lists, by cell. It leaves out entries that are damaged or lie
  // past the end of a file that was cut, and adds their cells to `bad_cells` unless that is null.
  absl::StatusOr<std::vector<Entry>> ReadIndex(std::vector<int64_t>* bad_cells = nullptr) const;
  // The same, but clears those entries and gives the file its proper length, where there is room.
  absl::StatusOr<std::vector<Entry>> Recover() const;

  absl::StatusOr<EncodedHeader> ReadHeader(int64_t cell) const;
  absl::Status WriteHeader(int64_t cell, const RecordHeader& header) const;
  absl::Status ClearHeader(int64_t cell) const;

  const std::string& name() const { return name_; }
  const SegmentShape& shape() const { return shape_; }
  const File& file() const { return file_; }
  // The same file with O_DIRECT; not open where that is unwanted or refused.
  const File& direct_file() const { return direct_file_; }

 private:
  DiskSegment(const File& directory, std::string name, SegmentShape shape, File file,
              FileAccess access);

  std::string name_;
  SegmentShape shape_;
  File file_;
  File direct_file_;
};

}  // namespace kvtier::internal
