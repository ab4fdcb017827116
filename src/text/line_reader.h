#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace kvtier::internal {

struct FileCloser {
  void operator()(std::FILE* file) const;
};
using FilePtr = std::unique_ptr<std::FILE, FileCloser>;

// Reads text as editors and shells save it: UTF-8 or a legacy code page, UTF-16 with a byte-order
// mark, and any kind of line end. No value that we read needs more than ASCII, so every other
// character arrives as its number, such as %e9, which keeps different names apart.
class LineReader {
 public:
  static constexpr int64_t kMaxLineBytes = 16 << 20;

  // "-" is standard input.
  static absl::StatusOr<LineReader> Open(const std::string& path);

  // False at the end of the file.
  absl::StatusOr<bool> Next(std::string& line);

  const std::string& name() const { return name_; }
  // Of the line read last, counting from 1.
  int64_t line_number() const { return line_number_; }
  // From 0 to 1, or negative if the file's size is unknown.
  double fraction_read() const;

 private:
  enum class Encoding { kBytes, kUtf16Little, kUtf16Big };

  LineReader() = default;
  int NextCharacter();

  FilePtr file_;
  std::string name_;
  int64_t size_ = 0;
  int64_t line_number_ = 0;
  Encoding encoding_ = Encoding::kBytes;
  bool after_return_ = false;
};

}  // namespace kvtier::internal
