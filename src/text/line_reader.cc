#include "text/line_reader.h"

#include <sys/stat.h>

#include <cerrno>
#include <cstring>

#include "core/status.h"

namespace kvtier::internal {

void FileCloser::operator()(std::FILE* file) const {
  if (file != stdin) std::fclose(file);
}

absl::StatusOr<LineReader> LineReader::Open(const std::string& path) {
  LineReader reader;
  reader.name_ = path == "-" ? "standard input" : path;
  reader.file_.reset(path == "-" ? stdin : std::fopen(path.c_str(), "rb"));
  std::FILE* file = reader.file_.get();
  if (file == nullptr) return InvalidArgument("cannot read ", path, ": ", std::strerror(errno));
  if (struct stat info; fstat(fileno(file), &info) == 0 && S_ISREG(info.st_mode)) {
    reader.size_ = info.st_size;
  }

  // No JSON text starts with any of these bytes, so the first one tells.
  const int first = std::getc(file);
  if (first == 0xFF && std::getc(file) == 0xFE) {
    reader.encoding_ = Encoding::kUtf16Little;
  } else if (first == 0xFE && std::getc(file) == 0xFF) {
    reader.encoding_ = Encoding::kUtf16Big;
  } else if (first == 0x1F && std::getc(file) == 0x8B) {
    return InvalidArgument(reader.name_, " is compressed; unpack it, or pipe it through zcat");
  } else {
    std::ungetc(first, file);
  }
  return reader;
}

int LineReader::NextCharacter() {
  const int first = getc_unlocked(file_.get());
  if (first == EOF || encoding_ == Encoding::kBytes) return first;
  const int second = getc_unlocked(file_.get());
  if (second == EOF) return '?';
  return encoding_ == Encoding::kUtf16Little ? first | second << 8 : first << 8 | second;
}

absl::StatusOr<bool> LineReader::Next(std::string& line) {
  line.clear();
  int character = NextCharacter();
  if (after_return_ && character == '\n') character = NextCharacter();
  const bool found = character != EOF;
  line_number_ += found;
  for (; character != EOF && character != '\n' && character != '\r'; character = NextCharacter()) {
    if (line.size() >= kMaxLineBytes) {
      return InvalidArgument(name_, ":", line_number_, ": the line is longer than the limit of ",
                             kMaxLineBytes >> 20, " MiB");
    }
    if (character == 0) {
      return InvalidArgument(name_, ":", line_number_,
                             ": a zero byte; the file must be text in UTF-8, ",
                             "or in UTF-16 with a byte-order mark");
    }
    if (character == 0xFEFF) continue;
    if (character < 0x80) {
      line.push_back(static_cast<char>(character));
    } else {
      absl::StrAppend(&line, "%", absl::Hex(character));
    }
  }
  after_return_ = character == '\r';
  if (std::ferror(file_.get()))
    return InvalidArgument("cannot read ", name_, ": ", std::strerror(errno));

  // Joining files leaves their marks at the start of any line.
  if (line.starts_with("%ef%bb%bf")) line.erase(0, 9);
  return found;
}

double LineReader::fraction_read() const {
  return size_ > 0 ? static_cast<double>(std::ftell(file_.get())) / size_ : -1;
}

}  // namespace kvtier::internal
