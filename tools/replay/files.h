#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "text/line_reader.h"

namespace kvtier::tools::replay {

// A file that is replaced as a whole, or left as it was if the run fails. A path that is not a
// plain file, such as a pipe, is written in place.
class OutputFile {
 public:
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::string& path);
  ~OutputFile();

  // Errors show in Commit.
  void Append(absl::string_view text);
  absl::Status Commit();

 private:
  OutputFile() = default;

  internal::FilePtr file_;
  std::string path_;
  std::string temporary_path_;
};

// A path's last part.
std::string BaseName(const std::string& path);

}  // namespace kvtier::tools::replay
