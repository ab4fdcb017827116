#include "serve/command.h"

#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <thread>

#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "common/errors.h"
#include "common/json_line.h"
#include "common/output.h"
#include "kvtier/host_cache_server.h"
#include "kvtier/log.h"
#include "serve/options.h"

namespace kvtier::tools::serve {
namespace {

// The process that starts a private server connects at once, unless it has died.
constexpr absl::Duration kFirstEngineTime = absl::Seconds(30);
constexpr absl::Duration kBetweenLooks = absl::Milliseconds(50);

enum class Phase { kStarting, kServing, kStopping };
std::atomic<Phase> phase = Phase::kStarting;

// SIGTERM or SIGINT stops a server in good order. Before that there is nothing to lose, and a
// second one asks for haste. Call this before any thread starts.
void WatchSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int each : {SIGTERM, SIGINT}) {
    // One that the parent ignored would be lost.
    signal(each, SIG_DFL);
    sigaddset(&signals, each);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  signal(SIGPIPE, SIG_IGN);
  std::thread([signals] {
    for (int caught = 0; sigwait(&signals, &caught) == 0; phase.notify_all()) {
      const Phase before = phase.exchange(Phase::kStopping);
      if (before != Phase::kServing) _exit(before == Phase::kStarting ? kSuccess : kFailure);
    }
  }).detach();
}

// Each client takes three.
void RaiseFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// Out of reach of the signals that end its engine, and with none of the engine's descriptors.
absl::Status GoToBackground() {
  const pid_t child = fork();
  if (child < 0) return absl::ResourceExhaustedError(absl::StrCat("fork: ", std::strerror(errno)));
  if (child > 0) _exit(kSuccess);
  setsid();
  closefrom(STDERR_FILENO + 1);
  return absl::OkStatus();
}

void AwaitEngineEnd(const HostCacheServer& server, const std::string& socket) {
  absl::Time check = absl::Now() + kFirstEngineTime;
  while (phase == Phase::kServing && !server.AwaitUnused(kBetweenLooks)) {
    if (absl::Now() < check) continue;
    const absl::StatusOr<ServerStatus> status = GetServerStatus(socket);
    if (status.ok() && status->engines.empty()) return;
    check = absl::InfiniteFuture();
  }
}

// For the HostCache that started it: a status code and its message, on one line.
void ReportToEngine(const absl::Status& status) {
  Print(
      absl::StrCat(status.code(), " ", absl::StrReplaceAll(status.message(), {{"\n", " "}}), "\n"))
      .IgnoreError();
}

absl::Status ReportReady(const Options& options, const std::optional<MetricsServer>& metrics,
                         bool as_json) {
  const HostCacheServerOptions& server = options.server;
  if (as_json) {
    using Json = nlohmann::ordered_json;
    return Print(JsonLine({{"ready", true},
                           {"socket", server.socket},
                           {"bytes", server.bytes},
                           {"stores", server.stores.size()},
                           {"metrics_port", metrics ? Json(metrics->port) : Json()}}) +
                 "\n");
  }
  Complain(absl::StrCat("ready on ", server.socket, " with ", FormatBytes(server.bytes), " and ",
                        server.stores.size(), server.stores.size() == 1 ? " store" : " stores",
                        metrics ? absl::StrCat("; metrics on port ", metrics->port) : ""));
  return absl::OkStatus();
}

absl::StatusOr<ExitStatus> Serve(Flags& flags) {
  ASSIGN_OR_RETURN(const std::optional<Options> options, ParseOptions(flags));
  if (!options) return kSuccess;
  if (options->is_private) RETURN_IF_ERROR(GoToBackground());
  WatchSignals();
  RaiseFileLimit();
  SetLogSink(nullptr, options->is_private ? LogLevel::kWarning : LogLevel::kInfo);

  std::optional<MetricsServer> metrics;
  if (options->metrics) {
    ASSIGN_OR_RETURN(metrics, ServeMetrics(*options->metrics, options->server.socket));
  }
  const absl::StatusOr<HostCacheServer> server = HostCacheServer::Start(options->server);
  if (server.ok()) phase = Phase::kServing;
  if (options->is_private) {
    ReportToEngine(server.status());
    if (!server.ok()) return kFailure;
    AwaitEngineEnd(*server, options->server.socket);
  } else {
    RETURN_IF_ERROR(server.status());
    RETURN_IF_ERROR(ReportReady(*options, metrics, flags.json()));
    phase.wait(Phase::kServing);
  }
  const absl::Status stopped = server->Stop(options->stop_timeout);
  if (stopped.ok()) return kSuccess;
  // The stores would be given yet more time on the way out.
  Complain(stopped.message());
  _exit(kFailure);
}

}  // namespace

constexpr Subcommand kCommand = {"serve", "Keep one host cache for all engines on this machine",
                                 Serve};

}  // namespace kvtier::tools::serve
