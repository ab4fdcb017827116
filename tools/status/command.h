#pragma once

#include "common/subcommand.h"

namespace kvtier::tools::status {

// See docs/monitor.md.
extern const Subcommand kCommand;

}  // namespace kvtier::tools::status
