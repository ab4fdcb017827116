#include <gmock/gmock.h>

#include "absl/strings/str_split.h"
#include "replay/program.h"

namespace kvtier::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

// As the help lists them.
std::vector<std::string> Subcommands() {
  const std::string help = RunKvtier("--help").out;
  std::vector<std::string> names;
  for (const absl::string_view line :
       absl::StrSplit(help.substr(help.find("Subcommands")), '\n', absl::SkipEmpty())) {
    if (line.front() == ' ') names.emplace_back(line.substr(2, line.find("  ", 2) - 2));
  }
  return names;
}

TEST(Command, EverySubcommandHasHelpVersionAndJson) {
  const std::string version = FlatJson(RunKvtier("--version --json").out).Text("version");
  EXPECT_THAT(version, ::testing::MatchesRegex("[0-9]+\\.[0-9]+\\.[0-9]+"));
  EXPECT_EQ(RunKvtier("--version").out, "kvtier " + version + "\n");

  const std::vector<std::string> names = Subcommands();
  EXPECT_THAT(names,
              ::testing::IsSupersetOf({"store inspect", "store verify", "replay", "doctor"}));
  for (const std::string& name : names) {
    const Outcome help = RunKvtier(name + " --help");
    EXPECT_EQ(help.exit_status, 0) << name;
    EXPECT_THAT(help.out, HasSubstr("Usage: kvtier " + name));
    EXPECT_THAT(help.out, HasSubstr("--json"));
    EXPECT_EQ(RunKvtier(name + " --version").out, "kvtier " + version + "\n");
  }
}

TEST(Command, AMissingOrUnknownSubcommandGetsTheList) {
  EXPECT_TRUE(Refused(RunKvtier(""), {"name a subcommand", "replay"}));
  EXPECT_TRUE(Refused(RunKvtier("--json replay"), {"name a subcommand first"}));
  EXPECT_TRUE(Refused(RunKvtier("reply --help"), {"\"reply\" is not", "replay"}));
  EXPECT_TRUE(Refused(RunKvtier("store"), {"name a subcommand", "store inspect, store verify"}));
  EXPECT_TRUE(Refused(RunKvtier("store check"), {"\"store check\" is not"}));
  EXPECT_THAT(RunKvtier("store --help").out, HasSubstr("store verify"));
}

TEST(Command, ALongPasswordInTheWrongPlaceIsNotQuoted) {
  const std::string url = "redis://:s3cret" + std::string(60, 'x') + "@127.0.0.1:1";
  for (const std::string place : {"", "replay --limit "}) {
    const Outcome outcome = RunKvtier(place + url);
    EXPECT_TRUE(Refused(outcome, {"redis://***@127.0.0.1:1"})) << place;
    EXPECT_THAT(outcome.err, Not(HasSubstr("s3cret"))) << place;
  }
}

TEST(Command, ReplayIsKvtierReplay) {
  const std::string flags = "--limit 50 --sweep 64,1 MiB --json";
  const Outcome outcome = RunKvtier("replay " + flags);
  EXPECT_GT(FlatJson(outcome.out)["sweep/0/hit_ratio"], 0);
  EXPECT_EQ(outcome.out, RunReplay(flags).out);
  EXPECT_TRUE(Refused(RunKvtier("replay --limit 0"), {"kvtier: --limit"}));
}

}  // namespace
}  // namespace kvtier::test
