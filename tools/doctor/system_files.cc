#include "doctor/system_files.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/ascii.h"

namespace kvtier::tools::doctor {

std::string SystemFiles::Text(const std::string& path) const {
  std::ostringstream text;
  text << std::ifstream(root_ + path).rdbuf();
  return std::string(absl::StripAsciiWhitespace(text.str()));
}

std::optional<int64_t> SystemFiles::Number(const std::string& path,
                                           const std::string& label) const {
  std::istringstream words(Text(path));
  for (std::string word; word != label && words >> word;) {
  }
  if (int64_t number = 0; words >> number) return number;
  return std::nullopt;
}

std::string SystemFiles::Choice(const std::string& path) const {
  const std::string text = Text(path);
  const size_t open = text.find('[');
  if (open == std::string::npos) return "";
  return text.substr(open + 1, text.find(']', open) - open - 1);
}

std::vector<std::string> SystemFiles::List(const std::string& path) const {
  std::vector<std::string> names;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(root_ + path, absent)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace kvtier::tools::doctor
