#include "support/status_matchers.h"

#include "absl/strings/match.h"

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
    if (!absl::StrContains(status.message(), word)) {
      return ::testing::AssertionFailure() << "no \"" << word << "\" in " << status;
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace kvtier::test
