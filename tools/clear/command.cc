#include "clear/command.h"

#include "absl/strings/str_format.h"
#include "common/errors.h"
#include "common/output.h"
#include "kvtier/host_cache_server.h"

namespace kvtier::tools::clear {
namespace {

absl::StatusOr<ExitStatus> Clear(Flags& flags) {
  std::string socket;
  flags.AddText("--socket", "PATH", socket, "The server's socket").Required();
  flags.SetFooter(
      "It ends all leases. Pages that are in use stay, and so do those in the stores.\n"
      "Exit status: 0 success, 2 bad input, 3 no server answers.");
  ASSIGN_OR_RETURN(const bool proceed, flags.Parse());
  if (!proceed) return kSuccess;
  ASSIGN_OR_RETURN(const ClearedPages pages, ClearServer(socket));
  RETURN_IF_ERROR(Print(
      flags.json()
          ? absl::StrFormat("{\"removed_pages\": %d, \"kept_pages\": %d}\n", pages.removed,
                            pages.kept)
          : absl::StrFormat("Removed %s pages from memory, and kept %s that are in use. Any stores "
                            "keep theirs.\n",
                            FormatCount(pages.removed), FormatCount(pages.kept))));
  return kSuccess;
}

}  // namespace

constexpr Subcommand kCommand = {"clear", "Remove the pages from a server's memory", Clear};

}  // namespace kvtier::tools::clear
