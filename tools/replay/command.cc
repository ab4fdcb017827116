#include "replay/command.h"

#include <cstdlib>

#include "common/errors.h"
#include "common/output.h"
#include "replay/files.h"
#include "replay/plot.h"
#include "replay/report.h"

namespace kvtier::tools::replay {
namespace {

absl::StatusOr<ExitStatus> RunSweep(const Setup& setup) {
  // Opened first, so that a bad path is refused before the work.
  std::unique_ptr<OutputFile> plot;
  if (!setup.options.plot.empty()) {
    ASSIGN_OR_RETURN(plot, OutputFile::Create(setup.options.plot));
  }
  ASSIGN_OR_RETURN(const SweepResult result, Sweep(setup.options, setup.geometry));
  RETURN_IF_ERROR(Print(Report(setup, result)));
  if (plot) {
    plot->Append(PlotSweep(result, setup.geometry.page_bytes(),
                           absl::StrCat(result.workload, "; ", DescribeModel(setup))));
    RETURN_IF_ERROR(plot->Commit());
  }
  return kSuccess;
}

absl::StatusOr<ExitStatus> RunReplay(const Setup& setup) {
  ASSIGN_OR_RETURN(const ReplayResult result, Replay(setup.options, setup.geometry));
  RETURN_IF_ERROR(Print(Report(setup, result)));
  if (result.checks.mismatched_pages > 0) {
    Complain(
        absl::StrCat("wrong bytes in ", result.checks.mismatched_pages, " of the reused pages"));
    return kCheckFailed;
  }
  const int64_t hit_pages = result.hit_tokens() / setup.geometry.page_size();
  if (result.checks.verified_pages != hit_pages) {
    return absl::InternalError(absl::StrCat("the cache counted ", hit_pages,
                                            " hit pages, but the model checked ",
                                            result.checks.verified_pages));
  }
  ExitStatus status = kSuccess;
  for (const StoreLevelStats& level : result.cache.storage.levels) {
    if (level.errors == 0) continue;
    Complain(
        absl::StrCat(level.name, " failed ", level.errors,
                     " of its calls, so the results lack hits; the last time: ", level.last_error));
    status = kFailure;
  }
  return status;
}

absl::StatusOr<ExitStatus> RunCommand(Flags& flags) {
  // With CUDA's default of 8 hardware queues, a load can share one with the model and wait for it.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
  ASSIGN_OR_RETURN(const std::optional<Options> options, ParseOptions(flags));
  if (!options) return kSuccess;
  ASSIGN_OR_RETURN(const ModelShape model, LoadModelShape(options->model));
  for (const std::string& warning : model.warnings) Complain("warning: " + warning);
  ASSIGN_OR_RETURN(const KvGeometry geometry, model.Geometry(options->ranks, options->page_size));
  const Setup setup{*options, model, geometry};
  return options->sweep.empty() ? RunReplay(setup) : RunSweep(setup);
}

}  // namespace

constexpr Subcommand kCommand = {
    "replay", "Play requests through the cache as an engine would, or size its host memory",
    RunCommand};

}  // namespace kvtier::tools::replay
