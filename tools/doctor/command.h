#pragma once

#include "common/subcommand.h"

namespace kvtier::tools::doctor {

// See docs/monitor.md.
extern const Subcommand kCommand;

}  // namespace kvtier::tools::doctor
