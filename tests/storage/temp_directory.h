#pragma once

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>

namespace kvtier::test {

inline std::string ReadFile(const std::string& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

// A new directory under $TMPDIR, deleted with all that it holds.
class TempDirectory {
 public:
  TempDirectory() : path_(std::filesystem::temp_directory_path() / "kvtier-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot create " + path_);
  }
  TempDirectory(const TempDirectory&) = delete;
  ~TempDirectory() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

  // The sum of its files' lengths.
  int64_t Bytes() const {
    int64_t bytes = 0;
    for (const auto& file : std::filesystem::directory_iterator(path_)) bytes += file.file_size();
    return bytes;
  }

  // The content of each file, by name.
  std::map<std::string, std::string> Files() const {
    std::map<std::string, std::string> files;
    for (const auto& file : std::filesystem::directory_iterator(path_)) {
      files[file.path().filename()] = ReadFile(file.path());
    }
    return files;
  }

 private:
  std::string path_;
};

inline void WriteFile(const std::string& path, const std::string& content) {
  std::ofstream(path, std::ios::binary) << content;
}

}  // namespace kvtier::test
