#pragma once

#include "common/subcommand.h"

namespace kvtier::tools::doctor {

// See docs/command.md.
extern const Subcommand kCommand;

}  // namespace kvtier::tools::doctor
