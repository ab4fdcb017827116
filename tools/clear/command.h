#pragma once

#include "common/subcommand.h"

namespace kvtier::tools::clear {

// See docs/server.md.
extern const Subcommand kCommand;

}  // namespace kvtier::tools::clear
