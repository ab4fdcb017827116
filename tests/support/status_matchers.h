#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

#define ASSERT_OK(...) ASSERT_TRUE(::kvtier::test::IsOk(__VA_ARGS__))
#define EXPECT_OK(...) EXPECT_TRUE(::kvtier::test::IsOk(__VA_ARGS__))

namespace kvtier::test {

::testing::AssertionResult IsOk(const absl::Status& status);

// For EXPECT_TRUE: the status has `code`, and its message holds each of `words`.
::testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                                 std::initializer_list<std::string> words = {});

template <typename T>
::testing::AssertionResult IsOk(const absl::StatusOr<T>& result) {
  return IsOk(result.status());
}

template <typename T>
::testing::AssertionResult Fails(const absl::StatusOr<T>& result, absl::StatusCode code,
                                 std::initializer_list<std::string> words = {}) {
  return Fails(result.status(), code, words);
}

template <typename Result>
::testing::AssertionResult IsInvalid(const Result& result,
                                     std::initializer_list<std::string> words) {
  return Fails(result, absl::StatusCode::kInvalidArgument, words);
}

// Unwraps a result. An error throws, which fails the test with the message.
inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

}  // namespace kvtier::test
