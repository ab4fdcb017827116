#pragma once

#include "common/subcommand.h"

namespace kvtier::tools::serve {

// See docs/server.md.
extern const Subcommand kCommand;

}  // namespace kvtier::tools::serve
