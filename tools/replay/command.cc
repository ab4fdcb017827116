#include "replay/command.h"

#include <cstdlib>

#include "common/errors.h"
#include "common/output.h"
#include "replay/files.h"
#include "replay/plot.h"
#include "replay/report.h"

namespace kvtier::tools::replay {
namespace {

void Warn(const WorkloadNotes& notes) {
  for (const std::string& warning : notes.warnings) Complain("warning: " + warning);
}

absl::StatusOr<ExitStatus> RunSweep(const Setup& setup) {
  // Opened first, so that a bad path is refused before the work.
  std::unique_ptr<OutputFile> plot;
  if (!setup.options.plot.empty()) {
    ASSIGN_OR_RETURN(plot, OutputFile::Create(setup.options.plot));
  }
  ASSIGN_OR_RETURN(const SweepResult result, Sweep(setup.options, setup.model));
  Warn(result.notes);
  RETURN_IF_ERROR(Print(Report(setup, result)));
  if (plot) {
    plot->Append(PlotSweep(result, setup.model.page_bytes(),
                           absl::StrCat(result.workload, "; ", DescribeModel(setup))));
    RETURN_IF_ERROR(plot->Commit());
  }
  return kSuccess;
}

absl::StatusOr<ExitStatus> RunReplay(const Setup& setup) {
  ASSIGN_OR_RETURN(const ReplayResult result, Replay(setup.options, setup.model));
  Warn(result.notes);
  RETURN_IF_ERROR(Print(Report(setup, result)));
  if (result.mismatched_pages() > 0) {
    Complain(absl::StrCat("wrong bytes in ", result.mismatched_pages(), " of the reused pages"));
    return kCheckFailed;
  }
  const int64_t hit_pages = result.hit_tokens() / setup.model.geometry.page_size();
  for (size_t i = 0; i < result.checks.size(); ++i) {
    const auto verified = static_cast<int64_t>(result.checks[i].verified_pages);
    if (setup.model.geometry.groups()[i].kind == GroupKind::kFull && verified != hit_pages) {
      return absl::InternalError(absl::StrCat("the cache counted ", hit_pages,
                                              " hit pages, but the model checked ", verified));
    }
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
  ASSIGN_OR_RETURN(const Model model,
                   LoadModel(options->model, {.page_size = static_cast<int>(options->page_size),
                                              .ranks = static_cast<int>(options->ranks),
                                              .kv_dtype = options->kv_dtype,
                                              .state_dtype = options->state_dtype}));
  if (options->state_dtype && model.state_bytes() == 0) {
    Complain("warning: --state-dtype has no effect on a model without recurrent state");
  }
  if (options->sequence_tokens && model.geometry.groups().size() == 1) {
    Complain("warning: --sequence-tokens has no effect on a model with one layer group");
  }
  const Setup setup{*options, model};
  return options->sweep.empty() ? RunReplay(setup) : RunSweep(setup);
}

}  // namespace

constexpr Subcommand kCommand = {
    "replay", "Play requests through the cache as an engine would, or size its host memory",
    RunCommand};

}  // namespace kvtier::tools::replay
