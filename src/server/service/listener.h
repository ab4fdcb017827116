#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/wire/descriptor.h"

namespace kvtier::internal {

// A listening Unix socket and its file, which it removes when dropped.
class Listener {
 public:
  // Replaces a socket that nobody listens on, and nothing else. Only this user may connect, and
  // `group` unless that is empty.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(const std::string& path,
                                                        const std::string& group);
  ~Listener();

  // It does not block.
  int fd() const { return socket_.fd(); }

 private:
  Listener(std::string path, Descriptor socket);

  const std::string path_;
  const Descriptor socket_;
  // Another server's file may have taken the place of its own.
  ino_t inode_ = 0;
};

}  // namespace kvtier::internal
