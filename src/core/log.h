#pragma once

#include "absl/strings/string_view.h"
#include "kvtier/log.h"

namespace kvtier::internal {

void Log(LogLevel level, absl::string_view message);

}  // namespace kvtier::internal
