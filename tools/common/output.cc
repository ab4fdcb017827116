#include "common/output.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/quantity.h"

namespace kvtier::tools {

absl::Status Print(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) != EOF && std::fflush(stdout) == 0) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("cannot write the results: ", std::strerror(errno)));
}

void Complain(absl::string_view message) {
  absl::FPrintF(stderr, "%s: %s\n", program_invocation_short_name, WithoutLogin(message));
}

}  // namespace kvtier::tools
