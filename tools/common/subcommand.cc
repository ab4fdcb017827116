#include "common/subcommand.h"

#include <exception>

#include "common/output.h"

namespace kvtier::tools {

ExitStatus Run(const Subcommand& subcommand, const std::string& command,
               std::vector<std::string> words) {
  try {
    Flags flags(command, subcommand.summary, std::move(words));
    const absl::StatusOr<ExitStatus> outcome = subcommand.run(flags);
    if (outcome.ok()) return *outcome;
    Complain(outcome.status().message());
    return absl::IsInvalidArgument(outcome.status()) ? kBadInput : kFailure;
  } catch (const std::exception& error) {
    Complain(error.what());
    return kFailure;
  }
}

}  // namespace kvtier::tools
