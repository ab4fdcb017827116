#pragma once

#include <hiredis.h>

#include <chrono>
#include <deque>
#include <initializer_list>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kvtier/stores.h"
#include "storage/record.h"

namespace kvtier::internal {

using SteadyClock = std::chrono::steady_clock;

struct ServerAddress {
  // "HOST", "HOST:PORT" or "[IPV6]:PORT". The error does not repeat `text`.
  static absl::StatusOr<ServerAddress> Parse(absl::string_view text);
  std::string ToString() const;

  std::string host;
  int port = 0;
};

// A command as it goes on the wire: `head`, a borrowed `page`, then `tail`.
struct Command {
  // Every argument is sent with its length, so none can be read as a command.
  static Command Of(std::initializer_list<absl::string_view> arguments);
  // A SET whose value is `header` followed by `page`.
  static Command Set(absl::string_view name, Bytes header, Bytes page, absl::Duration expiry);

  std::string head;
  Bytes page;
  std::string tail;
};

inline absl::string_view TextOf(const redisReply& reply) { return {reply.str, reply.len}; }

// A non-blocking connection that logs in by itself. hiredis connects and parses; the sending is
// ours, because hiredis would copy each page and can raise SIGPIPE. For one thread at a time.
class Connection {
 public:
  static absl::StatusOr<std::unique_ptr<Connection>> Open(const ServerAddress& address,
                                                          const ValkeyStoreOptions& options);

  // The command's page is borrowed until `has_output()` is false or the connection is destroyed.
  void Queue(Command command);

  // Sends and receives what it can without waiting, and passes on each whole reply. After an error
  // the connection is useless.
  absl::Status Advance(absl::FunctionRef<void(const redisReply&)> on_reply);

  int fd() const { return context_->fd; }
  short poll_events() const;
  bool has_output() const { return !output_.empty(); }
  // Grows whenever anything is sent or received.
  int64_t traffic() const { return traffic_; }

 private:
  // What logging in waits for. Other commands are held back meanwhile.
  enum class Step { kAuth, kSelect };

  explicit Connection(redisContext* context) : context_(context, redisFree) {}

  size_t Sendable() const { return steps_.empty() ? output_.size() : unsent_steps_; }
  absl::Status Send();
  absl::Status Receive(absl::FunctionRef<void(const redisReply&)> on_reply);
  absl::Status FinishStep(const redisReply& reply);

  std::unique_ptr<redisContext, void (*)(redisContext*)> context_;
  std::deque<Step> steps_;
  size_t unsent_steps_ = 0;
  std::deque<Command> output_;
  size_t sent_of_first_ = 0;
  std::vector<char> input_;
  int64_t traffic_ = 0;
};

}  // namespace kvtier::internal
