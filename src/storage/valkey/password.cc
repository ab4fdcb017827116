#include "storage/valkey/password.h"

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <system_error>

#include "core/status.h"

namespace kvtier::internal {
namespace {

constexpr size_t kLongestFile = 16 * kKiB;

absl::StatusOr<std::string> ReadPassword(const std::string& path) {
  const auto close = [](FILE* file) { std::fclose(file); };
  const std::unique_ptr<FILE, decltype(close)> file(std::fopen(path.c_str(), "re"), close);
  std::string text(kLongestFile + 1, 0);
  if (file != nullptr) text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (file == nullptr || std::ferror(file.get()) != 0) {
    return InvalidArgument("cannot read the password_file: ",
                           std::generic_category().message(errno));
  }
  if (text.size() > kLongestFile) return InvalidArgument("the password_file is over 16 KiB long");
  while (text.ends_with('\n') || text.ends_with('\r')) text.pop_back();
  if (text.empty()) return InvalidArgument("the password_file is empty");
  return text;
}

}  // namespace

absl::StatusOr<Password> Password::Load(const ValkeyStoreOptions& options) {
  const int sources = static_cast<int>(!options.password.empty()) +
                      static_cast<int>(!options.password_file.empty()) +
                      static_cast<int>(!options.password_env.empty());
  if (sources > 1) {
    return InvalidArgument("give only one of a password, password_file and password_env");
  }
  Password password;
  password.first_ = options.password;
  if (!options.password_env.empty()) {
    const char* value = std::getenv(options.password_env.c_str());
    if (value == nullptr || *value == '\0') {
      return InvalidArgument("the variable that password_env names is not set, or is empty");
    }
    password.first_ = value;
  }
  if (!options.password_file.empty()) {
    KVTIER_ASSIGN_OR_RETURN(password.first_, ReadPassword(options.password_file));
    std::error_code ignored;
    if (std::filesystem::is_regular_file(options.password_file, ignored)) {
      password.path_ = std::filesystem::absolute(options.password_file, ignored);
    }
  }
  return password;
}

std::string Password::Get() const {
  return path_.empty() ? first_ : ReadPassword(path_).value_or(first_);
}

}  // namespace kvtier::internal
