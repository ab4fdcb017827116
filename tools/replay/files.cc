#include "replay/files.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "common/errors.h"

namespace kvtier::tools::replay {

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::string& path) {
  std::unique_ptr<OutputFile> output(new OutputFile);
  output->path_ = path;
  struct stat info;
  const bool in_place = lstat(path.c_str(), &info) == 0 && !S_ISREG(info.st_mode);
  const std::string target = in_place ? path : absl::StrCat(path, ".", getpid(), ".part");
  output->file_.reset(std::fopen(target.c_str(), in_place ? "w" : "wx"));
  if (!output->file_) return BadInput("cannot write ", path, ": ", std::strerror(errno));
  if (!in_place) output->temporary_path_ = target;
  return output;
}

OutputFile::~OutputFile() {
  if (!temporary_path_.empty()) std::remove(temporary_path_.c_str());
}

void OutputFile::Append(absl::string_view text) {
  std::fwrite(text.data(), 1, text.size(), file_.get());
}

absl::Status OutputFile::Commit() {
  if (std::fflush(file_.get()) != 0 || std::ferror(file_.get()) ||
      (!temporary_path_.empty() && std::rename(temporary_path_.c_str(), path_.c_str()) != 0)) {
    return absl::DataLossError(absl::StrCat("cannot write ", path_, ": ", std::strerror(errno)));
  }
  temporary_path_.clear();
  return absl::OkStatus();
}

std::string BaseName(const std::string& path) { return path.substr(path.rfind('/') + 1); }

}  // namespace kvtier::tools::replay
