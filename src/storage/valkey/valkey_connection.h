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
#include "storage/valkey/channel.h"
#include "storage/valkey/password.h"
#include "storage/valkey/tls.h"

namespace kvtier::internal {

using SteadyClock = std::chrono::steady_clock;

struct ServerAddress {
  // "HOST", "HOST:PORT" or "[IPV6]:PORT". The error does not repeat `text`.
  static absl::StatusOr<ServerAddress> Parse(absl::string_view text);
  std::string ToString() const;

  std::string host;
  int port = 0;
};

// What a new connection does before its first command.
struct Login {
  // Reads the files and the variable that the options name.
  static absl::StatusOr<Login> Load(const ValkeyStoreOptions& options);

  TlsStarter start_tls;  // Null without TLS.
  std::string user;
  Password password;
  int database = 0;
  // Asks that its reads not count as uses, which a server may refuse.
  bool no_touch = false;
};

// A command as it goes on the wire: `head`, a borrowed `page`, then `tail`.
struct Command {
  // Every argument is sent with its length, so none can be read as a command.
  static Command Of(std::initializer_list<absl::string_view> arguments);
  // A SET whose value is `header` followed by `page`.
  static Command Set(absl::string_view name, Bytes header, Bytes page, absl::Duration expiry);

  size_t size() const { return head.size() + page.size() + tail.size(); }

  std::string head;
  Bytes page;
  std::string tail;
  // If the reply is a record with a page of this size, the page is received straight into here.
  absl::Span<std::byte> landing;
};

struct Reply {
  const redisReply& value;
  // The record's page is in the command's `landing`, and `value` holds only its header.
  bool landed = false;
};

inline absl::string_view TextOf(const redisReply& reply) { return {reply.str, reply.len}; }

inline absl::Status Expect(const Reply& reply, int type) {
  if (reply.value.type == type) return absl::OkStatus();
  return absl::UnavailableError("the server's reply does not fit the command");
}

// A non-blocking connection that logs in by itself. hiredis connects and parses. Pages go round it,
// because it would copy each several times, and its writes can raise SIGPIPE. For one thread at a
// time.
class Connection {
 public:
  // Bytes so far.
  struct Traffic {
    int64_t sent = 0;
    int64_t received = 0;
    bool operator==(const Traffic&) const = default;
  };

  static absl::StatusOr<std::unique_ptr<Connection>> Open(const ServerAddress& address,
                                                          const Login& login);

  // Borrows the command's page and landing until `is_idle()` or the connection is destroyed.
  void Queue(Command command);

  // Sends and receives what it can without waiting, and passes on each whole reply. After an error
  // the connection is useless. Aborted means that the server hung up.
  absl::Status Advance(absl::FunctionRef<void(const Reply&)> on_reply);

  int fd() const { return context_->fd; }
  short poll_events() const { return channel_->PollEvents(Sendable() > 0); }
  SteadyClock::time_point opened() const { return opened_; }
  bool is_in_handshake() const { return channel_->is_in_handshake(); }
  bool is_idle() const { return output_.empty() && landings_.empty(); }
  int64_t unsent_bytes() const { return queued_bytes_ - traffic_.sent; }
  Traffic traffic() const { return traffic_; }

 private:
  // What logging in waits for. Other commands are held back meanwhile.
  enum class Step { kAuth, kSelect, kNoTouch };

  explicit Connection(redisContext* context) : context_(context, redisFree) {}

  size_t Sendable() const { return steps_.empty() ? output_.size() : unsent_steps_; }
  absl::Status Send();
  absl::Status Receive(absl::FunctionRef<void(const Reply&)> on_reply);
  absl::Status ReceiveOnce(absl::FunctionRef<void(const Reply&)> on_reply);
  // Each takes bytes from the front of `input`.
  absl::Status Parse(absl::string_view& input, absl::FunctionRef<void(const Reply&)> on_reply);
  void Land(absl::string_view& input, absl::FunctionRef<void(const Reply&)> on_reply);
  absl::Status FinishStep(const redisReply& reply);

  std::unique_ptr<redisContext, void (*)(redisContext*)> context_;
  std::unique_ptr<Channel> channel_;
  const SteadyClock::time_point opened_ = SteadyClock::now();
  const char* hang_up_hint_ = "";  // What may be wrong if it hangs up before it has said a word.
  std::deque<Step> steps_;
  size_t unsent_steps_ = 0;
  std::deque<Command> output_;
  size_t sent_of_first_ = 0;
  int64_t queued_bytes_ = 0;

  std::deque<absl::Span<std::byte>> landings_;  // One for each reply to come.
  std::vector<char> input_;
  size_t input_kept_ = 0;      // The start of a line.
  bool inside_reply_ = false;  // The parser has part of one.
  // What is still to come of a record that is landing: header, page and line end.
  std::array<absl::Span<std::byte>, 3> unfilled_;
  EncodedHeader header_{};
  std::array<std::byte, 2> line_end_{};
  Traffic traffic_;
};

}  // namespace kvtier::internal
