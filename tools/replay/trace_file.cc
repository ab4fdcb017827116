#include "replay/trace_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "common/errors.h"

namespace kvtier::tools::replay {
namespace {

absl::StatusOr<size_t> Unpack(gzFile file, char* buffer, size_t size) {
  const int count = gzread(file, buffer, size);
  if (count > 0) return count;
  // A stream that is cut short reads as an end, with an error.
  int code = Z_OK;
  const absl::string_view cause = gzerror(file, &code);
  if (code == Z_OK) return 0;
  return BadInput(code == Z_ERRNO ? "" : "damaged gzip data: ", cause.substr(cause.find(' ') + 1));
}

}  // namespace

absl::StatusOr<TraceFile> TraceFile::Open(const std::string& path) {
  const int descriptor = path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY);
  gzFile file = gzdopen(descriptor, "rb");
  if (file == nullptr) return BadInput("cannot read ", path, ": ", std::strerror(errno));
  struct stat info;
  const bool has_size = fstat(descriptor, &info) == 0 && S_ISREG(info.st_mode);
  return TraceFile({file, gzclose}, path == "-" ? "standard input" : path,
                   has_size ? info.st_size : 0);
}

TraceFile::TraceFile(std::shared_ptr<gzFile_s> file, const std::string& name, int64_t size)
    : file_(std::move(file)),
      size_(size),
      lines_(name, [file = file_.get()](char* buffer, size_t bytes) {
        return Unpack(file, buffer, bytes);
      }) {}

double TraceFile::fraction_read() const {
  return size_ > 0 ? static_cast<double>(gzoffset(file_.get())) / size_ : -1;
}

}  // namespace kvtier::tools::replay
