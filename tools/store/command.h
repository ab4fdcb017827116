#pragma once

#include "common/subcommand.h"

namespace kvtier::tools::store {

// See docs/command.md.
extern const Subcommand kInspect;
extern const Subcommand kVerify;

}  // namespace kvtier::tools::store
