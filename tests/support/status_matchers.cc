#include "support/status_matchers.h"

namespace kvtier::test {

::testing::AssertionResult IsOk(const absl::Status& status) {
  return Fails(status, absl::StatusCode::kOk);
}

::testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                                 std::initializer_list<std::string> words) {
  if (status.code() != code) {
    return ::testing::AssertionFailure()
           << "expected " << absl::StatusCodeToString(code) << ", got " << status;
  }
  for (const std::string& word : words) {
    if (std::string(status.message()).find(word) == std::string::npos) {
      return ::testing::AssertionFailure() << "no \"" << word << "\" in " << status;
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace kvtier::test
