#include "storage/valkey_connection.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

constexpr int kDefaultPort = 6379;
constexpr size_t kInputBytes = 256 << 10;
constexpr size_t kCommandsPerSend = 64;

void AppendArguments(std::string& out, std::initializer_list<absl::string_view> arguments) {
  for (const absl::string_view argument : arguments) {
    absl::StrAppend(&out, "$", argument.size(), "\r\n", argument, "\r\n");
  }
}

absl::Status SocketError() {
  if (errno == EAGAIN || errno == EINTR) return absl::OkStatus();
  return absl::UnavailableError(std::generic_category().message(errno));
}

}  // namespace

absl::StatusOr<ServerAddress> ServerAddress::Parse(absl::string_view text) {
  ServerAddress address{.port = kDefaultPort};
  const bool bracketed = absl::ConsumePrefix(&text, "[");
  address.host = std::string(text.substr(0, text.find(bracketed ? ']' : ':')));
  text.remove_prefix(address.host.size());
  const auto in_host = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(".-_:%", c);
  };
  if (address.host.empty() || !std::all_of(address.host.begin(), address.host.end(), in_host) ||
      (bracketed && !absl::ConsumePrefix(&text, "]")) ||
      !(text.empty() ||
        (absl::ConsumePrefix(&text, ":") && absl::SimpleAtoi(text, &address.port))) ||
      address.port < 1 || address.port > 65535) {
    return InvalidArgument(
        "a server must be HOST, HOST:PORT or [IPV6]:PORT, with a port from 1 to 65535");
  }
  return address;
}

std::string ServerAddress::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

Command Command::Of(std::initializer_list<absl::string_view> arguments) {
  Command command{.head = absl::StrCat("*", arguments.size(), "\r\n")};
  AppendArguments(command.head, arguments);
  return command;
}

Command Command::Set(absl::string_view name, Bytes header, Bytes page, absl::Duration expiry) {
  const bool expires = expiry != absl::InfiniteDuration();
  Command command{.head = expires ? "*5\r\n" : "*3\r\n", .page = page, .tail = "\r\n"};
  AppendArguments(command.head, {"SET", name});
  absl::StrAppend(&command.head, "$", header.size() + page.size(), "\r\n");
  command.head.append(reinterpret_cast<const char*>(header.data()), header.size());
  if (expires) {
    AppendArguments(command.tail, {"PX", absl::StrCat(absl::ToInt64Milliseconds(expiry))});
  }
  return command;
}

absl::StatusOr<std::unique_ptr<Connection>> Connection::Open(const ServerAddress& address,
                                                             const ValkeyStoreOptions& options) {
  redisContext* context = redisConnectNonBlock(address.host.c_str(), address.port);
  if (context == nullptr) return absl::ResourceExhaustedError("no memory for a connection");
  auto connection = absl::WrapUnique(new Connection(context));
  if (context->err != 0) return absl::UnavailableError(context->errstr);
  fcntl(context->fd, F_SETFD, FD_CLOEXEC);
  context->reader->maxbuf = 0;  // Keep the parser's buffer from one page to the next.
  connection->input_.resize(kInputBytes);

  const auto add_step = [&](Step step, Command command) {
    connection->steps_.push_back(step);
    ++connection->unsent_steps_;
    connection->Queue(std::move(command));
  };
  if (!options.user.empty()) {
    add_step(Step::kAuth, Command::Of({"AUTH", options.user, options.password}));
  } else if (!options.password.empty()) {
    add_step(Step::kAuth, Command::Of({"AUTH", options.password}));
  }
  if (options.database != 0) {
    add_step(Step::kSelect, Command::Of({"SELECT", absl::StrCat(options.database)}));
  }
  return connection;
}

void Connection::Queue(Command command) { output_.push_back(std::move(command)); }

short Connection::poll_events() const { return Sendable() > 0 ? POLLIN | POLLOUT : POLLIN; }

absl::Status Connection::Advance(absl::FunctionRef<void(const redisReply&)> on_reply) {
  // A server that hangs up may first have said why.
  KVTIER_RETURN_IF_ERROR(Receive(on_reply));
  return Send();
}

absl::Status Connection::Send() {
  std::vector<iovec> parts;
  size_t skip = sent_of_first_;
  for (size_t i = 0; i < std::min(Sendable(), kCommandsPerSend); ++i) {
    for (Bytes part : {AsBytes(output_[i].head), output_[i].page, AsBytes(output_[i].tail)}) {
      const size_t skipped = std::min(skip, part.size());
      skip -= skipped;
      part.remove_prefix(skipped);
      if (!part.empty()) parts.push_back({const_cast<std::byte*>(part.data()), part.size()});
    }
  }
  if (parts.empty()) return absl::OkStatus();
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  const ssize_t count = sendmsg(fd(), &message, MSG_NOSIGNAL | MSG_DONTWAIT);
  if (count < 0) return SocketError();

  traffic_ += count;
  sent_of_first_ += count;
  while (!output_.empty()) {
    const Command& first = output_.front();
    const size_t size = first.head.size() + first.page.size() + first.tail.size();
    if (sent_of_first_ < size) break;
    sent_of_first_ -= size;
    output_.pop_front();
    if (unsent_steps_ > 0) --unsent_steps_;
  }
  return absl::OkStatus();
}

absl::Status Connection::Receive(absl::FunctionRef<void(const redisReply&)> on_reply) {
  const ssize_t count = recv(fd(), input_.data(), input_.size(), MSG_DONTWAIT);
  if (count < 0) return SocketError();
  if (count == 0) return absl::UnavailableError("the server closed the connection");
  traffic_ += count;

  redisReader* reader = context_->reader;
  redisReaderFeed(reader, input_.data(), count);  // A failure shows below.
  while (true) {
    void* parsed = nullptr;
    if (redisReaderGetReply(reader, &parsed) != REDIS_OK) {
      return absl::UnavailableError(absl::StrCat("cannot read the reply: ", reader->errstr));
    }
    if (parsed == nullptr) return absl::OkStatus();
    const std::unique_ptr<redisReply, void (*)(void*)> reply(static_cast<redisReply*>(parsed),
                                                             freeReplyObject);
    if (steps_.empty()) {
      on_reply(*reply);
    } else {
      KVTIER_RETURN_IF_ERROR(FinishStep(*reply));
    }
  }
}

// An error reply can quote its command, and so the password: its text goes nowhere.
absl::Status Connection::FinishStep(const redisReply& reply) {
  const Step step = steps_.front();
  steps_.pop_front();
  if (reply.type != REDIS_REPLY_ERROR) return absl::OkStatus();
  const absl::string_view text = TextOf(reply);
  if (absl::StartsWith(text, "ERR max number of clients") || absl::StartsWith(text, "BUSY")) {
    return absl::UnavailableError("the server is busy or has too many clients");
  }
  if (step == Step::kAuth || absl::StartsWith(text, "NOAUTH")) {
    return absl::UnauthenticatedError("the server refused the user or the password");
  }
  return absl::FailedPreconditionError("the server refused the database's number");
}

}  // namespace kvtier::internal
