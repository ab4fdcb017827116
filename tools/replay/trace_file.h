#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "text/line_reader.h"

struct gzFile_s;

namespace kvtier::tools::replay {

// The lines of a file, which may be compressed with gzip.
class TraceFile {
 public:
  // "-" is standard input.
  static absl::StatusOr<TraceFile> Open(const std::string& path);

  internal::LineReader& lines() { return lines_; }
  const internal::LineReader& lines() const { return lines_; }
  // From 0 to 1, or negative if the file's size is unknown.
  double fraction_read() const;

 private:
  TraceFile(std::shared_ptr<gzFile_s> file, const std::string& name, int64_t size);

  std::shared_ptr<gzFile_s> file_;
  int64_t size_;
  internal::LineReader lines_;
};

}  // namespace kvtier::tools::replay
