#include "server/client/private_server.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <cerrno>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/status.h"
#include "server/client/key_of_text.h"
#include "server/wire/descriptor.h"

namespace kvtier::internal {
namespace {

// The URLs may hold passwords, which other users could read in a command line.
constexpr char kStoresVariable[] = "KVTIER_STORES=";

std::vector<char*> PointersTo(std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  pointers.reserve(texts.size() + 1);
  for (std::string& text : texts) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Its standard output is `output`.
absl::StatusOr<pid_t> Spawn(const PrivateServer& server, const std::string& socket, int output) {
  std::vector<std::string> words = {server.program,
                                    "serve",
                                    "--private",
                                    "--socket",
                                    socket,
                                    "--size",
                                    absl::StrCat(server.bytes, "B"),
                                    "--eviction",
                                    server.eviction == EvictionPolicy::kLru ? "lru" : "learned"};
  std::vector<std::string> variables = {kStoresVariable + absl::StrJoin(server.stores, "\n")};
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!absl::StartsWith(*variable, kStoresVariable)) variables.emplace_back(*variable);
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  pid_t child = 0;
  const int error = posix_spawnp(&child, server.program.c_str(), &actions, nullptr,
                                 PointersTo(words).data(), PointersTo(variables).data());
  posix_spawn_file_actions_destroy(&actions);
  if (error == 0) return child;
  return absl::FailedPreconditionError(
      SystemError(error, absl::StrCat("run ", server.program, " for a private server")).message());
}

std::string ReadLine(const Descriptor& input) {
  std::string line;
  for (char next = 0; TEMP_FAILURE_RETRY(read(input.fd(), &next, 1)) == 1 && next != '\n';) {
    line += next;
  }
  return line;
}

}  // namespace

// Not under $TMPDIR, which the processes of one engine need not agree on.
absl::StatusOr<std::string> PrivateSocket(const std::string& attachment) {
  const std::string folder = absl::StrCat("/tmp/kvtier-", geteuid());
  struct stat found {};
  if ((mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) || lstat(folder.c_str(), &found) != 0) {
    return SystemError(errno, absl::StrCat("make ", folder, " for a private server"));
  }
  if (!S_ISDIR(found.st_mode) || found.st_uid != geteuid() || (found.st_mode & 077) != 0) {
    return absl::PermissionDeniedError(
        absl::StrCat(folder, " must be a folder that is this user's alone, for a private server"));
  }
  return absl::StrCat(folder, "/", KeyOfText(attachment).ToHex().substr(0, 32));
}

absl::Status StartPrivateServer(const PrivateServer& server, const std::string& socket) {
  for (const std::string& url : server.stores) {
    if (url.empty() || url.find_first_of(std::string("\n\0", 2)) != std::string::npos) {
      return InvalidArgument("a store's URL is empty, or has a line break or a NUL");
    }
  }
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return SystemError(errno, "make a pipe");
  const Descriptor input(ends[0]);
  KVTIER_ASSIGN_OR_RETURN(const pid_t child, Spawn(server, socket, Descriptor(ends[1]).fd()));
  // It leaves the work to a child of its own, which reports a status code and a message.
  TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  const std::pair<std::string, std::string> report =
      absl::StrSplit(ReadLine(input), absl::MaxSplits(' ', 1));
  int code = 0;
  if (!absl::SimpleAtoi(report.first, &code)) {
    return absl::FailedPreconditionError(absl::StrCat(
        server.program, " ended without starting a private server; see its standard error"));
  }
  return {static_cast<absl::StatusCode>(code), report.second};
}

}  // namespace kvtier::internal
