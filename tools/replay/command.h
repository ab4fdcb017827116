#pragma once

#include "common/subcommand.h"

namespace kvtier::tools::replay {

// See docs/sizing.md, and FORMAT.md here.
extern const Subcommand kCommand;

}  // namespace kvtier::tools::replay
