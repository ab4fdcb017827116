#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <vector>

namespace kvtier::test {

// A JSON text's values by their paths, such as "load/bytes" or "sweep/0/hit_ratio".
class FlatJson {
 public:
  // Each throws if the text is not JSON, or the value is absent or of another type.
  explicit FlatJson(const std::string& text);
  double operator[](const std::string& path) const { return numbers_.at(path); }
  const std::string& Text(const std::string& path) const { return strings_.at(path); }

  bool Has(const std::string& path) const {
    return numbers_.count(path) + strings_.count(path) > 0;
  }

 private:
  std::map<std::string, double> numbers_;
  std::map<std::string, std::string> strings_;
};

struct Outcome {
  int exit_status = 0;
  std::string out;
  std::string err;
};

// Runs a program from this executable's folder. `flags` is split at spaces; `words` follow as they
// are.
Outcome RunProgram(const std::string& name, const std::string& flags, const std::string& input = "",
                   const std::vector<std::string>& words = {});

inline Outcome RunReplay(const std::string& flags, const std::string& input = "",
                         const std::vector<std::string>& words = {}) {
  return RunProgram("kvtier-replay", flags, input, words);
}

inline Outcome RunKvtier(const std::string& flags, const std::vector<std::string>& words = {}) {
  return RunProgram("kvtier", flags, "", words);
}

// RunReplay with --json. Throws unless the program succeeds.
FlatJson ReplayJson(const std::string& flags, const std::string& input = "",
                    const std::vector<std::string>& words = {});

// For EXPECT_TRUE: exit status 2, no results, and a message that holds each of `words`.
::testing::AssertionResult Refused(const Outcome& outcome,
                                   std::initializer_list<std::string> words);

// One line of a trace.
std::string TraceLine(int64_t input_length, int64_t output_length, const std::vector<int>& ids);

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

}  // namespace kvtier::test
