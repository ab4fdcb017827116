#include "core/log.h"

#include <string>
#include <utility>
#include <vector>

#include "support/status_matchers.h"

namespace kvtier::test {
namespace {

TEST(Log, TheEnginesSinkGetsMessagesAtItsLevelAsText) {
  std::vector<std::pair<LogLevel, std::string>> seen;
  SetLogSink([&](LogLevel level, std::string_view text) { seen.emplace_back(level, text); },
             LogLevel::kInfo);
  internal::Log(LogLevel::kDebug, "hidden");
  internal::Log(LogLevel::kError, "{} %s");
  SetLogSink(nullptr);
  EXPECT_THAT(seen, ::testing::ElementsAre(::testing::Pair(LogLevel::kError, "{} %s")));
}

}  // namespace
}  // namespace kvtier::test
