#pragma once

#include "common/subcommand.h"

namespace kvtier::tools::status {

// See docs/server.md.
extern const Subcommand kCommand;

}  // namespace kvtier::tools::status
