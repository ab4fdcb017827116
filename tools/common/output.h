#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace kvtier::tools {

// Writes results to standard output, and flushes it.
absl::Status Print(const std::string& text);

// Writes a line to standard error, behind the program's name and without the login of any URL.
void Complain(absl::string_view message);

}  // namespace kvtier::tools
