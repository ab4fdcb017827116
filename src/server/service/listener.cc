#include "server/service/listener.h"

#include <fcntl.h>
#include <grp.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>
#include <optional>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "core/status.h"
#include "kvtier/types.h"
#include "server/wire/connection.h"

namespace kvtier::internal {
namespace {

absl::StatusOr<gid_t> FindGroup(const std::string& name) {
  group record{};
  group* found = nullptr;
  std::vector<char> members(kMiB);
  getgrnam_r(name.c_str(), &record, members.data(), members.size(), &found);
  if (found != nullptr) return found->gr_gid;
  if (gid_t number = 0; absl::SimpleAtoi(name, &number)) return number;
  return InvalidArgument("the group is \"", name, "\", and this machine has none of that name");
}

// Keeps two servers that start at once from removing each other's socket. Anybody may lock a
// folder, so it is not waited for without end.
Descriptor LockFolderOf(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::path(path).parent_path() / ".";
  Descriptor lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const absl::Time end = absl::Now() + absl::Seconds(2);
  while (flock(lock.fd(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK && absl::Now() < end) {
    absl::SleepFor(absl::Milliseconds(1));
  }
  return lock;
}

absl::Status RemoveIfStale(const std::string& path, const sockaddr_un& address) {
  struct stat file {};
  if (lstat(path.c_str(), &file) != 0) return absl::OkStatus();
  if (!S_ISSOCK(file.st_mode)) {
    return absl::FailedPreconditionError(absl::StrCat(path, " exists, and is not a socket"));
  }
  const Descriptor probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (connect(probe.fd(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
      errno == EAGAIN || errno == EPROTOTYPE) {
    return absl::AlreadyExistsError(absl::StrCat("a server is running on ", path, " already"));
  }
  if (errno == ENOENT) return absl::OkStatus();
  if (errno != ECONNREFUSED)
    return SystemError(errno, absl::StrCat("tell if ", path, " is in use"));
  if (unlink(path.c_str()) != 0) return SystemError(errno, absl::StrCat("remove ", path));
  return absl::OkStatus();
}

ino_t InodeOf(const std::string& path) {
  struct stat file {};
  return lstat(path.c_str(), &file) == 0 ? file.st_ino : 0;
}

}  // namespace

Listener::Listener(std::string path, Descriptor socket)
    : path_(std::move(path)), socket_(std::move(socket)), inode_(InodeOf(path_)) {}

Listener::~Listener() {
  if (InodeOf(path_) == inode_) unlink(path_.c_str());
}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(const std::string& path,
                                                         const std::string& group) {
  KVTIER_ASSIGN_OR_RETURN(const sockaddr_un address, SocketAddress(path));
  std::optional<gid_t> group_id;
  if (!group.empty()) {
    KVTIER_ASSIGN_OR_RETURN(group_id, FindGroup(group));
  }
  const Descriptor lock = LockFolderOf(path);
  KVTIER_RETURN_IF_ERROR(RemoveIfStale(path, address));
  Descriptor own(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!own.is_open() ||
      bind(own.fd(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    return SystemError(errno, absl::StrCat("make the socket ", path));
  }
  std::unique_ptr<Listener> listener(new Listener(path, std::move(own)));
  // Nobody can connect before it listens.
  if (group_id && lchown(path.c_str(), -1, *group_id) != 0) {
    return SystemError(errno, absl::StrCat("give the socket to the group ", group,
                                           ", which the server's user must be in"));
  }
  if (chmod(path.c_str(), group_id ? 0660 : 0600) != 0 || listen(listener->fd(), SOMAXCONN) != 0) {
    return SystemError(errno, absl::StrCat("listen on ", path));
  }
  return listener;
}

}  // namespace kvtier::internal
