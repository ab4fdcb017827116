#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace kvtier::tools::doctor {

// The files of /proc and /sys under `root`. One that cannot be read is empty.
class SystemFiles {
 public:
  explicit SystemFiles(std::string root) : root_(std::move(root)) {}

  // Without the white space at its ends.
  std::string Text(const std::string& path) const;
  // The number that follows the first word `label`, or with no label the file's first word.
  std::optional<int64_t> Number(const std::string& path, const std::string& label = "") const;
  // "b" of "a [b] c".
  std::string Choice(const std::string& path) const;
  // The names in a folder, sorted.
  std::vector<std::string> List(const std::string& path) const;

 private:
  std::string root_;
};

}  // namespace kvtier::tools::doctor
