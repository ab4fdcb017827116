#pragma once

#include "common/subcommand.h"

namespace kvtier::tools::store {

// See docs/storage.md.
extern const Subcommand kInspect;
extern const Subcommand kVerify;

}  // namespace kvtier::tools::store
