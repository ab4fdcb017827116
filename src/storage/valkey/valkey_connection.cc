#include "storage/valkey/valkey_connection.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <cstring>

#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

constexpr int kDefaultPort = 6379;
constexpr size_t kInputBytes = 32 << 10;
constexpr size_t kLongestLengthLine = 32;
constexpr size_t kCommandsPerSend = 256;

void AppendArguments(std::string& out, std::initializer_list<absl::string_view> arguments) {
  for (const absl::string_view argument : arguments) {
    absl::StrAppend(&out, "$", argument.size(), "\r\n", argument, "\r\n");
  }
}

const char* HangUpHint(const Login& login) {
  if (login.database != 0) return "; a proxy may have no database but 0";
  if (!login.user.empty()) return "; a proxy may take a password but no user";
  return login.start_tls ? "" : "; if it wants TLS, use rediss://";
}

}  // namespace

absl::StatusOr<ServerAddress> ServerAddress::Parse(absl::string_view text) {
  ServerAddress address{.port = kDefaultPort};
  const bool bracketed = absl::ConsumePrefix(&text, "[");
  address.host = std::string{text.substr(0, text.find(bracketed ? ']' : ':'))};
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

absl::StatusOr<Login> Login::Load(const ValkeyStoreOptions& options) {
  Login login{.user = options.user, .database = options.database};
  KVTIER_ASSIGN_OR_RETURN(login.password, Password::Load(options));
  if (options.tls) {
    KVTIER_ASSIGN_OR_RETURN(login.start_tls, LoadTls(options));
  }
  return login;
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
                                                             const Login& login) {
  redisContext* context = redisConnectNonBlock(address.host.c_str(), address.port);
  if (context == nullptr) return absl::ResourceExhaustedError("no memory for a connection");
  auto connection = absl::WrapUnique(new Connection(context));
  if (context->err != 0) return absl::UnavailableError(context->errstr);
  fcntl(context->fd, F_SETFD, FD_CLOEXEC);
  // Newer releases of hiredis set this only on blocking connections.
  const int on = 1;
  setsockopt(context->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  connection->input_.resize(kInputBytes);
  connection->hang_up_hint_ = HangUpHint(login);
  if (login.start_tls) {
    KVTIER_ASSIGN_OR_RETURN(connection->channel_, login.start_tls(context->fd, address.host));
  } else {
    connection->channel_ = std::make_unique<PlainChannel>(context->fd);
  }

  const auto add_step = [&](Step step, Command command) {
    connection->steps_.push_back(step);
    ++connection->unsent_steps_;
    connection->Queue(std::move(command));
  };
  if (const std::string password = login.password.Get(); !login.user.empty()) {
    add_step(Step::kAuth, Command::Of({"AUTH", login.user, password}));
  } else if (!password.empty()) {
    add_step(Step::kAuth, Command::Of({"AUTH", password}));
  }
  if (login.database != 0) {
    add_step(Step::kSelect, Command::Of({"SELECT", absl::StrCat(login.database)}));
  }
  if (login.no_touch) add_step(Step::kNoTouch, Command::Of({"CLIENT", "NO-TOUCH", "ON"}));
  return connection;
}

void Connection::Queue(Command command) {
  queued_bytes_ += command.size();
  landings_.push_back(command.landing);
  output_.push_back(std::move(command));
}

absl::Status Connection::Advance(absl::FunctionRef<void(const Reply&)> on_reply) {
  absl::Status status = Receive(on_reply);
  if (status.ok()) {
    status = Send();
    // A server that hangs up may first have said why.
    const absl::Status reason = absl::IsAborted(status) ? Receive(on_reply) : absl::OkStatus();
    if (!reason.ok()) status = reason;
  }
  if (!absl::IsAborted(status) || traffic_.received > 0) return status;
  return absl::AbortedError(absl::StrCat(status.message(), hang_up_hint_));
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
  KVTIER_ASSIGN_OR_RETURN(const size_t count, channel_->Send(parts));

  traffic_.sent += count;
  sent_of_first_ += count;
  while (!output_.empty()) {
    const size_t size = output_.front().size();
    if (sent_of_first_ < size) break;
    sent_of_first_ -= size;
    output_.pop_front();
    if (unsent_steps_ > 0) --unsent_steps_;
  }
  return absl::OkStatus();
}

absl::Status Connection::Receive(absl::FunctionRef<void(const Reply&)> on_reply) {
  do {
    KVTIER_RETURN_IF_ERROR(ReceiveOnce(on_reply));
  } while (channel_->has_input());
  return absl::OkStatus();
}

absl::Status Connection::ReceiveOnce(absl::FunctionRef<void(const Reply&)> on_reply) {
  auto& [header, page, line_end] = unfilled_;
  const size_t page_room = header.empty() ? page.size() : 0;
  std::array<iovec, 2> parts = {
      {{page.data(), page_room}, {input_.data() + input_kept_, input_.size() - input_kept_}}};
  KVTIER_ASSIGN_OR_RETURN(const size_t count, channel_->Receive(parts));
  traffic_.received += count;
  const size_t landed = std::min<size_t>(count, page_room);
  page.remove_prefix(landed);

  absl::string_view input(input_.data(), input_kept_ + count - landed);
  while (!input.empty()) {
    if (!line_end.empty()) {
      Land(input, on_reply);
    } else if (input.size() < kLongestLengthLine && !absl::StrContains(input, '\n')) {
      break;
    } else {
      KVTIER_RETURN_IF_ERROR(Parse(input, on_reply));
    }
  }
  std::memmove(input_.data(), input.data(), input.size());
  input_kept_ = input.size();
  return absl::OkStatus();
}

// The parser gets a line at a time, and so never holds the start of the next reply.
absl::Status Connection::Parse(absl::string_view& input,
                               absl::FunctionRef<void(const Reply&)> on_reply) {
  if (landings_.empty()) return absl::UnavailableError("it sent a reply to no command");
  const absl::string_view line = input.substr(0, std::min(input.find('\n'), input.size()) + 1);
  input.remove_prefix(line.size());
  if (const absl::Span<std::byte> page = landings_.front();
      !inside_reply_ && !page.empty() &&
      line == absl::StrCat("$", kRecordHeaderBytes + page.size(), "\r\n")) {
    unfilled_ = {absl::MakeSpan(header_), page, absl::MakeSpan(line_end_)};
    return absl::OkStatus();
  }

  redisReader* reader = context_->reader;
  void* parsed = nullptr;
  if (redisReaderFeed(reader, line.data(), line.size()) != REDIS_OK ||
      redisReaderGetReply(reader, &parsed) != REDIS_OK) {
    return absl::UnavailableError(absl::StrCat("cannot read the reply: ", reader->errstr));
  }
  inside_reply_ = parsed == nullptr;
  if (inside_reply_) return absl::OkStatus();
  const std::unique_ptr<redisReply, void (*)(void*)> reply(static_cast<redisReply*>(parsed),
                                                           freeReplyObject);
  landings_.pop_front();
  if (!steps_.empty()) return FinishStep(*reply);
  on_reply({*reply});
  return absl::OkStatus();
}

void Connection::Land(absl::string_view& input, absl::FunctionRef<void(const Reply&)> on_reply) {
  for (absl::Span<std::byte>& part : unfilled_) {
    const size_t size = std::min(part.size(), input.size());
    std::memcpy(part.data(), input.data(), size);
    part.remove_prefix(size);
    input.remove_prefix(size);
  }
  if (!unfilled_.back().empty()) return;
  unfilled_ = {};
  landings_.pop_front();
  redisReply reply{};
  reply.type = REDIS_REPLY_STRING;
  reply.str = reinterpret_cast<char*>(header_.data());
  reply.len = header_.size();
  on_reply({reply, /*landed=*/true});
}

// An error reply can quote its command, and so the password: its text goes nowhere.
absl::Status Connection::FinishStep(const redisReply& reply) {
  const Step step = steps_.front();
  steps_.pop_front();
  if (reply.type != REDIS_REPLY_ERROR || step == Step::kNoTouch) return absl::OkStatus();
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
