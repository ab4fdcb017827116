#include "kvtier/units.h"

#include <string>
#include <utility>

#include "support/status_matchers.h"

namespace kvtier::test {
namespace {

TEST(Units, SizesAreReadAsPeopleTypeThem) {
  const std::pair<const char*, int64_t> cases[] = {
      {"0", 0},
      {"4096", 4096},
      {" 12 bytes\n", 12},
      {"5B", 5},
      {"1e9", 1'000'000'000},
      {"+1.5E3 kB", 1'500'000},
      {"0x100000", 1 << 20},
      {"0x1b", 27},
      {"0x1B", 1},
      {"1G", 1 << 30},
      {"1g", 1 << 30},
      {"512M", 512 << 20},
      {".5 Mi", 512 << 10},
      {"2.KIB", 2048},
      {"0.0001GiB", 107'374},
      {"8 GB", 8'000'000'000},
      {"8\u00a0gb", 8'000'000'000},
      {"1.5TB", 1'500'000'000'000},
      {"4095PiB", int64_t{4095} << 50},
  };
  for (const auto& [text, bytes] : cases) EXPECT_EQ(Must(ParseBytes(text)), bytes) << text;
}

TEST(Units, DurationsAreReadAsPeopleTypeThem) {
  const std::pair<const char*, absl::Duration> cases[] = {
      {"0", absl::ZeroDuration()},
      {"inf", absl::InfiniteDuration()},
      {" INF ", absl::InfiniteDuration()},
      {"3ns", absl::Nanoseconds(3)},
      {"250 \u00b5s", absl::Microseconds(250)},
      {"500MS", absl::Milliseconds(500)},
      {"0.1 sec", absl::Milliseconds(100)},
      {"90 s", absl::Seconds(90)},
      {"10min", absl::Seconds(600)},
      {"1.5h", absl::Seconds(5400)},
      {"1h30m", absl::Seconds(5400)},
      {"1H30M", absl::Seconds(5400)},
      {"1 hour 30 minutes", absl::Seconds(5400)},
      {"7d", absl::Seconds(604'800)},
      {"+1d12h", absl::Hours(36)},
      {"2w", absl::Hours(336)},
  };
  for (const auto& [text, time] : cases) EXPECT_EQ(Must(ParseDuration(text)), time) << text;
}

TEST(Units, AnythingElseIsRefused) {
  for (const char* text :
       {"", " ", "B", "GiB", "-1", "8x", "8 G B", "1 000", "1.2.3M", "1G1M", "nan", "inf", "5s"}) {
    EXPECT_TRUE(IsInvalid(ParseBytes(text), {"not a size such as"})) << text;
  }
  EXPECT_TRUE(IsInvalid(ParseBytes(std::string("8G\0", 3)), {"not a size"}));
  for (const char* text : {"4096PiB", "1e999"}) {
    EXPECT_TRUE(IsInvalid(ParseBytes(text), {"such as"})) << text;
  }
  for (const char* text : {"", "s", "-5s", "-1d", "-inf", "1h-5m", "1mo", "1y", "1:30", "1 500ms",
                           "nan s", "inf s", "1MB"}) {
    EXPECT_TRUE(IsInvalid(ParseDuration(text), {"not a duration such as"})) << text;
  }
}

TEST(Units, WhatCouldMeanTwoThingsIsCalledAmbiguous) {
  EXPECT_TRUE(IsInvalid(ParseBytes("1,500MB"), {"ambiguous", "comma"}));
  EXPECT_TRUE(IsInvalid(ParseDuration("1,5h"), {"ambiguous", "comma"}));
  EXPECT_TRUE(IsInvalid(ParseDuration("30"), {"ambiguous", "no unit"}));
  EXPECT_TRUE(IsInvalid(ParseDuration("1h30"), {"ambiguous", "no unit"}));
}

TEST(Units, AnErrorDoesNotRepeatTheText) {
  for (const char* text : {"secret", "4711secret", "4711,secret", "4711", "4711e30"}) {
    const std::string errors =
        ParseBytes(text).status().ToString() + ParseDuration(text).status().ToString();
    EXPECT_THAT(errors, ::testing::Not(::testing::ContainsRegex("secret|4711")));
  }
}

}  // namespace
}  // namespace kvtier::test
