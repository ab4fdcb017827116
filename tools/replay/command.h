#pragma once

#include "common/subcommand.h"

namespace kvtier::tools::replay {

// See docs/replay.md.
extern const Subcommand kCommand;

}  // namespace kvtier::tools::replay
