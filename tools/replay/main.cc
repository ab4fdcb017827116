// kvtier-replay; see docs/replay.md.

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>

#include "absl/strings/str_format.h"
#include "replay/errors.h"
#include "replay/files.h"
#include "replay/plot.h"
#include "replay/report.h"

namespace kvtier::replay {
namespace {

enum ExitStatus { kSuccess = 0, kWrongBytes = 1, kBadInput = 2, kFailure = 3 };

// A message may quote a store's URL that was typed in the wrong place, so its login is left out.
void Complain(absl::string_view message) {
  std::string text(message);
  const size_t scheme = text.find("://");
  const size_t login_end = text.rfind('@');
  if (scheme != std::string::npos && login_end != std::string::npos && scheme < login_end) {
    text.replace(scheme, login_end - scheme, "://***");
  }
  absl::FPrintF(stderr, "kvtier-replay: %s\n", text);
}

absl::Status Print(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) != EOF && std::fflush(stdout) == 0) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("cannot write the results: ", std::strerror(errno)));
}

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
    return kWrongBytes;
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

absl::StatusOr<ExitStatus> Run(int argc, const char* const* argv) {
  ASSIGN_OR_RETURN(const std::optional<Options> options, ParseOptions(argc, argv));
  if (!options) return kSuccess;
  ASSIGN_OR_RETURN(const ModelShape model, LoadModelShape(options->model));
  for (const std::string& warning : model.warnings) Complain("warning: " + warning);
  ASSIGN_OR_RETURN(const KvGeometry geometry, model.Geometry(options->ranks, options->page_size));
  const Setup setup{*options, model, geometry};
  return options->sweep.empty() ? RunReplay(setup) : RunSweep(setup);
}

}  // namespace
}  // namespace kvtier::replay

int main(int argc, char** argv) {
  namespace replay = kvtier::replay;
  // With CUDA's default of 8 hardware queues, a load can share one with the model and wait for it.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
  try {
    const absl::StatusOr<replay::ExitStatus> outcome = replay::Run(argc, argv);
    if (outcome.ok()) return *outcome;
    replay::Complain(outcome.status().message());
    return absl::IsInvalidArgument(outcome.status()) ? replay::kBadInput : replay::kFailure;
  } catch (const std::exception& error) {
    replay::Complain(error.what());
    return replay::kFailure;
  }
}
