#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/flags.h"

namespace kvtier::tools {

enum ExitStatus { kSuccess = 0, kCheckFailed = 1, kBadInput = 2, kFailure = 3 };

struct Subcommand {
  // One word or several, such as "store verify".
  const char* name;
  // One line for the help.
  const char* summary;
  // Declares its flags, parses them and does the work.
  absl::StatusOr<ExitStatus> (*run)(Flags& flags);
};

// Runs it on the `words` that follow `command`. An error or an exception is printed, and is
// kBadInput if it is InvalidArgument, else kFailure.
ExitStatus Run(const Subcommand& subcommand, const std::string& command,
               std::vector<std::string> words);

}  // namespace kvtier::tools
