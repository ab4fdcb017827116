#pragma once

#include <cstdio>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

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
  struct Closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  OutputFile() = default;

  std::unique_ptr<std::FILE, Closer> file_;
  std::string path_;
  std::string temporary_path_;
};

// A path's last part.
std::string BaseName(const std::string& path);

}  // namespace kvtier::tools::replay
