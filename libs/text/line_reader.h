#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvtier::internal {

// Reads text as editors and shells save it: UTF-8 or a legacy code page, UTF-16 with a byte-order
// mark, and any kind of line end. No value that we read needs more than ASCII, so every other
// character arrives as its number, such as %e9, which keeps different names apart.
class LineReader {
 public:
  static constexpr int64_t kMaxLineBytes = 16 << 20;

  // Fills the start of a buffer, and returns the count of bytes: 0 at the end.
  using Source = std::function<absl::StatusOr<size_t>(char* buffer, size_t size)>;

  LineReader(std::string name, Source source)
      : name_(std::move(name)), source_(std::move(source)) {}

  // False at the end of the file.
  absl::StatusOr<bool> Next(std::string& line);

  const std::string& name() const { return name_; }
  // Of the line read last, counting from 1.
  int64_t line_number() const { return line_number_; }

 private:
  enum class Encoding { kBytes, kUtf16Little, kUtf16Big };

  int NextByte();
  int NextCharacter();
  // Takes a mark of UTF-16, if there is one, and then the first character.
  int FirstCharacter();
  absl::Status Error(absl::string_view cause) const;

  std::string name_;
  Source source_;
  absl::Status source_status_;
  std::string buffer_;
  size_t taken_ = 0;
  int64_t line_number_ = 0;
  Encoding encoding_ = Encoding::kBytes;
  bool after_return_ = false;
};

}  // namespace kvtier::internal
