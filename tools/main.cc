// The kvtier command. Each subcommand's --help is its reference.

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "clear/command.h"
#include "common/errors.h"
#include "common/output.h"
#include "common/quantity.h"
#include "doctor/command.h"
#include "replay/command.h"
#include "serve/command.h"
#include "status/command.h"
#include "store/command.h"

namespace kvtier::tools {
namespace {

using Words = std::vector<std::string>;

// In the order of the help.
constexpr const Subcommand* kSubcommands[] = {
    &serve::kCommand, &status::kCommand, &clear::kCommand,  &store::kInspect,
    &store::kVerify,  &replay::kCommand, &doctor::kCommand,
};

Words NameOf(const Subcommand* subcommand) { return absl::StrSplit(subcommand->name, ' '); }

std::string Choices() {
  return absl::StrJoin(kSubcommands, ", ",
                       [](std::string* out, const Subcommand* each) { *out += each->name; });
}

// The command with flags alone.
absl::StatusOr<ExitStatus> RunBare(Flags& flags) {
  std::string list = "Subcommands, each with a --help of its own:";
  for (const Subcommand* each : kSubcommands) {
    absl::StrAppendFormat(&list, "\n  %-16s%s", each->name, each->summary);
  }
  flags.SetFooter(list);
  if (const absl::StatusOr<bool> parsed = flags.Parse(); parsed.ok() && !*parsed) return kSuccess;
  return BadInput("name a subcommand first, and then its flags: ", Choices());
}

ExitStatus Dispatch(const Words& words) {
  for (const Subcommand* each : kSubcommands) {
    const Words name = NameOf(each);
    const auto [unmatched, rest] = std::ranges::mismatch(name, words);
    if (unmatched != name.end()) continue;
    return Run(*each, absl::StrCat("kvtier ", each->name), {rest, words.end()});
  }
  // The first word of a longer name, as in `kvtier store --help`, counts as none.
  const bool in_group = !words.empty() && std::ranges::any_of(kSubcommands, [&](const auto* each) {
    return NameOf(each).front() == words.front();
  });
  const auto rest = words.begin() + in_group;
  if (rest != words.end() && !rest->starts_with('-')) {
    Complain(absl::StrCat(Excerpt(absl::StrJoin(words.begin(), rest + 1, " ")),
                          " is not one of the subcommands: ", Choices()));
    return kBadInput;
  }
  return Run(
      {"", "A KV cache for LLM serving, across GPU memory, host memory and storage", RunBare},
      "kvtier SUBCOMMAND", {rest, words.end()});
}

}  // namespace
}  // namespace kvtier::tools

int main(int argc, char** argv) {
  return kvtier::tools::Dispatch({argv + (argc > 0), argv + argc});
}
