#include "text/line_reader.h"

#include <cstdio>

#include "absl/strings/str_cat.h"

namespace kvtier::internal {

int LineReader::NextByte() {
  constexpr size_t kBufferBytes = 4096;
  if (taken_ == buffer_.size()) {
    buffer_.resize(kBufferBytes);
    const absl::StatusOr<size_t> count = source_(buffer_.data(), buffer_.size());
    source_status_.Update(count.status());
    buffer_.resize(count.value_or(0));
    taken_ = 0;
  }
  return buffer_.empty() ? EOF : static_cast<unsigned char>(buffer_[taken_++]);
}

int LineReader::NextCharacter() {
  const int first = NextByte();
  if (first == EOF || encoding_ == Encoding::kBytes) return first;
  const int second = NextByte();
  if (second == EOF) return '?';
  return encoding_ == Encoding::kUtf16Little ? first | second << 8 : first << 8 | second;
}

int LineReader::FirstCharacter() {
  // No JSON text starts with either of these bytes, so the first one tells.
  const int first = NextByte();
  if (first == 0xFF && NextByte() == 0xFE) encoding_ = Encoding::kUtf16Little;
  if (first == 0xFE && NextByte() == 0xFF) encoding_ = Encoding::kUtf16Big;
  return encoding_ == Encoding::kBytes ? first : NextCharacter();
}

absl::Status LineReader::Error(absl::string_view cause) const {
  return absl::InvalidArgumentError(absl::StrCat(name_, ":", line_number_, ": ", cause));
}

absl::StatusOr<bool> LineReader::Next(std::string& line) {
  line.clear();
  int character = line_number_ == 0 ? FirstCharacter() : NextCharacter();
  if (after_return_ && character == '\n') character = NextCharacter();
  const bool found = character != EOF;
  line_number_ += found;
  for (; character != EOF && character != '\n' && character != '\r'; character = NextCharacter()) {
    if (line.size() >= kMaxLineBytes) {
      return Error(
          absl::StrCat("the line is longer than the limit of ", kMaxLineBytes >> 20, " MiB"));
    }
    if (character == 0) {
      return Error(
          "a zero byte; the file must be text in UTF-8, or in UTF-16 with a byte-order mark");
    }
    if (character == 0xFEFF) continue;
    if (character < 0x80) {
      line.push_back(static_cast<char>(character));
    } else {
      absl::StrAppend(&line, "%", absl::Hex(character));
    }
  }
  after_return_ = character == '\r';
  if (!source_status_.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot read ", name_, ": ", source_status_.message()));
  }

  // Joining files leaves their marks at the start of any line.
  if (line.starts_with("%ef%bb%bf")) line.erase(0, 9);
  return found;
}

}  // namespace kvtier::internal
