#include "replay/files.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "common/errors.h"
#include "common/quantity.h"

namespace kvtier::tools::replay {

void FileCloser::operator()(std::FILE* file) const {
  if (file != stdin) std::fclose(file);
}

absl::StatusOr<LineReader> LineReader::Open(const std::string& path) {
  LineReader reader;
  reader.name_ = path == "-" ? "standard input" : path;
  reader.file_.reset(path == "-" ? stdin : std::fopen(path.c_str(), "rb"));
  std::FILE* file = reader.file_.get();
  if (file == nullptr) return BadInput("cannot read ", path, ": ", std::strerror(errno));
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
    return BadInput(reader.name_, " is compressed; unpack it, or pipe it through zcat");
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
    if (line.size() == kMaxLineBytes) {
      return BadInput(name_, ":", line_number_, ": the line is longer than the limit of ",
                      FormatBytes(kMaxLineBytes));
    }
    if (character == 0) {
      return BadInput(name_, ":", line_number_, ": a zero byte; the file must be text in UTF-8, ",
                      "or in UTF-16 with a byte-order mark");
    }
    if (character == 0xFEFF) continue;
    line.push_back(static_cast<char>(character > 0xFF ? '?' : character));
  }
  after_return_ = character == '\r';
  if (std::ferror(file_.get())) return BadInput("cannot read ", name_, ": ", std::strerror(errno));

  // Joining files leaves their marks at the start of any line.
  if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
  for (char& byte : line) {
    if (static_cast<unsigned char>(byte) > 0x7F) byte = '?';
  }
  return found;
}

double LineReader::fraction_read() const {
  return size_ > 0 ? static_cast<double>(std::ftell(file_.get())) / size_ : -1;
}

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
