#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "kvtier/stores.h"

namespace kvtier::internal {

// A server's password, from the options, a file or the environment. Thread-safe.
class Password {
 public:
  // No error repeats the password, nor the file's or variable's name, which a mistake may have made
  // the password.
  static absl::StatusOr<Password> Load(const ValkeyStoreOptions& options);

  // A regular file is read again, so that a changed password needs no restart. Empty if there is
  // none.
  std::string Get() const;

 private:
  std::string first_;
  std::string path_;
};

}  // namespace kvtier::internal
