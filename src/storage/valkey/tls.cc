// On OpenSSL itself. hiredis's layer over it checks no host name, and its writes can raise SIGPIPE.
#include "storage/valkey/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/status.h"

namespace kvtier::internal {
namespace {

using Session = std::unique_ptr<SSL, decltype(&SSL_free)>;

// The first cause in this thread's queue of errors, which is left empty.
std::string TakeError() {
  const auto error = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(error)) return std::generic_category().message(ERR_GET_REASON(error));
  const char* reason = ERR_reason_error_string(error);
  return reason == nullptr ? "unknown error" : reason;
}

// OpenSSL's way to write to a socket, but without SIGPIPE. Its data is the SSL.
const BIO_METHOD* QuietWriter() {
  static const BIO_METHOD* const method = [] {
    BIO_METHOD* writer = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "kvtier socket");
    if (writer == nullptr) return writer;
    BIO_meth_set_write(writer, [](BIO* bio, const char* data, int size) {
      const int fd = SSL_get_rfd(static_cast<SSL*>(BIO_get_data(bio)));
      const ssize_t count = send(fd, data, size, MSG_NOSIGNAL | MSG_DONTWAIT);
      BIO_clear_retry_flags(bio);
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) BIO_set_retry_write(bio);
      return static_cast<int>(count);
    });
    BIO_meth_set_ctrl(writer, [](BIO*, int command, long, void*) -> long {
      return command == BIO_CTRL_FLUSH ? 1 : 0;
    });
    return writer;
  }();
  return method;
}

class TlsChannel final : public Channel {
 public:
  explicit TlsChannel(Session session) : session_(std::move(session)) {
    record_.reserve(SSL3_RT_MAX_PLAIN_LENGTH);
  }

  // Small parts are gathered, since each write costs a record and a system call.
  absl::StatusOr<size_t> Send(absl::Span<const iovec> parts) override {
    size_t sent = 0;
    size_t skip = record_.size();  // A write that could not finish is repeated as it was.
    for (const iovec& part : parts) {
      std::string_view rest(static_cast<const char*>(part.iov_base), part.iov_len);
      const size_t skipped = std::min(skip, rest.size());
      skip -= skipped;
      rest.remove_prefix(skipped);
      while (!rest.empty()) {
        if (is_stalled_ || record_.size() == SSL3_RT_MAX_PLAIN_LENGTH) {
          KVTIER_RETURN_IF_ERROR(WriteRecord(sent));
          if (is_stalled_) return sent;
        }
        const std::string_view piece = rest.substr(0, SSL3_RT_MAX_PLAIN_LENGTH - record_.size());
        record_ += piece;
        rest.remove_prefix(piece.size());
      }
    }
    KVTIER_RETURN_IF_ERROR(WriteRecord(sent));
    return sent;
  }

  absl::StatusOr<size_t> Receive(absl::Span<const iovec> parts) override {
    KVTIER_RETURN_IF_ERROR(read_failure_);
    size_t received = 0;
    for (const iovec& part : parts) {
      for (size_t done = 0; done < part.iov_len;) {
        size_t count = 0;
        read_failure_ = Attempt([&] {
          return SSL_read_ex(session_.get(), static_cast<char*>(part.iov_base) + done,
                             part.iov_len - done, &count);
        });
        if (count == 0) return received;  // What came before a failure may say why.
        is_accepted_ = true;
        done += count;
        received += count;
      }
    }
    return received;
  }

  short PollEvents(bool has_output) const override {
    return wants_write_ || (has_output && !is_in_handshake()) ? POLLIN | POLLOUT : POLLIN;
  }
  bool has_input() const override { return !read_failure_.ok() || SSL_pending(session_.get()) > 0; }
  bool is_in_handshake() const override { return SSL_is_init_finished(session_.get()) == 0; }

 private:
  absl::Status WriteRecord(size_t& sent) {
    size_t count = 0;
    KVTIER_RETURN_IF_ERROR(Attempt(
        [&] { return SSL_write_ex(session_.get(), record_.data(), record_.size(), &count); }));
    is_stalled_ = count == 0;
    if (!is_stalled_) record_.clear();
    sent += count;
    return absl::OkStatus();
  }

  // Runs a read or a write, either of which first advances the handshake. OK also if it must wait.
  template <typename Call>
  absl::Status Attempt(Call call) {
    ERR_clear_error();
    errno = 0;
    const int result = call();
    const int system_error = errno;
    const int error = SSL_get_error(session_.get(), result);
    wants_write_ = error == SSL_ERROR_WANT_WRITE;
    if (error == SSL_ERROR_NONE || error == SSL_ERROR_WANT_READ || wants_write_) {
      return absl::OkStatus();
    }
    std::string cause = TakeError();
    if (error == SSL_ERROR_SYSCALL && system_error != 0) return SocketError(system_error);
    if (error != SSL_ERROR_SSL) return HungUp();
    if (is_accepted_) return absl::UnavailableError(absl::StrCat("TLS failed: ", cause));
    if (const long verdict = SSL_get_verify_result(session_.get()); verdict != X509_V_OK) {
      absl::StrAppend(&cause, ": ", X509_verify_cert_error_string(verdict));
    }
    return absl::FailedPreconditionError(absl::StrCat("the TLS handshake failed: ", cause));
  }

  Session session_;
  std::string record_;  // The start of what is to be sent.
  bool is_stalled_ = false;
  bool wants_write_ = true;
  // The server has sent data. In TLS 1.3 it refuses a client only after the handshake.
  bool is_accepted_ = false;
  absl::Status read_failure_;
};

absl::StatusOr<std::unique_ptr<Channel>> Start(SSL_CTX* context, int fd, const std::string& name) {
  const auto failure = [] {
    return absl::UnavailableError(absl::StrCat("cannot start TLS: ", TakeError()));
  };
  Session session(SSL_new(context), SSL_free);
  if (session == nullptr || SSL_set_rfd(session.get(), fd) != 1) return failure();
  BIO* writer = QuietWriter() == nullptr ? nullptr : BIO_new(QuietWriter());
  if (writer == nullptr) return failure();
  BIO_set_data(writer, session.get());
  BIO_set_init(writer, 1);
  SSL_set0_wbio(session.get(), writer);

  // An address is checked as one, and is not announced as a server's name.
  X509_VERIFY_PARAM* checks = SSL_get0_param(session.get());
  X509_VERIFY_PARAM_set_hostflags(checks, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
  if (X509_VERIFY_PARAM_set1_ip_asc(checks, name.c_str()) != 1 &&
      (name.empty() || X509_VERIFY_PARAM_set1_host(checks, name.data(), name.size()) != 1 ||
       SSL_set_tlsext_host_name(session.get(), name.c_str()) != 1)) {
    return failure();
  }
  SSL_set_connect_state(session.get());
  return std::make_unique<TlsChannel>(std::move(session));
}

absl::Status Loaded(int result, absl::string_view option, const std::string& path) {
  if (result == 1) return absl::OkStatus();
  return InvalidArgument("cannot use the ", option, " ", path, ": ", TakeError());
}

absl::Status LoadIdentity(SSL_CTX* context, const ValkeyStoreOptions& options) {
  KVTIER_RETURN_IF_ERROR(
      Loaded(SSL_CTX_use_certificate_chain_file(context, options.cert_file.c_str()), "cert_file",
             options.cert_file));
  // By default OpenSSL would ask for a pass phrase on the terminal.
  bool is_encrypted = false;
  SSL_CTX_set_default_passwd_cb_userdata(context, &is_encrypted);
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void* flag) {
    if (flag != nullptr) *static_cast<bool*>(flag) = true;
    return -1;
  });
  const std::string& path = options.key_file.empty() ? options.cert_file : options.key_file;
  int result = SSL_CTX_use_PrivateKey_file(context, path.c_str(), SSL_FILETYPE_PEM);
  if (result == 1) result = SSL_CTX_check_private_key(context);
  SSL_CTX_set_default_passwd_cb_userdata(context, nullptr);
  absl::Status status =
      Loaded(result, options.key_file.empty() ? "key in the cert_file" : "key_file", path);
  if (is_encrypted) return InvalidArgument("the key in ", path, " must not be encrypted");
  if (!status.ok() && options.key_file.empty()) {
    return {status.code(), absl::StrCat(status.message(), "; if it is elsewhere, give key_file")};
  }
  return status;
}

}  // namespace

absl::StatusOr<TlsStarter> LoadTls(const ValkeyStoreOptions& options) {
  ERR_clear_error();
  const std::shared_ptr<SSL_CTX> owner(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  SSL_CTX* context = owner.get();
  if (context == nullptr) return absl::InternalError(absl::StrCat("no TLS: ", TakeError()));
  // The system's configuration may ask for more.
  if (SSL_CTX_get_min_proto_version(context) < TLS1_2_VERSION) {
    SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  }
  // Every reply gives its length, so one that is cut is noticed without a closing alert.
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  KVTIER_RETURN_IF_ERROR(
      options.ca_file.empty()
          ? Loaded(SSL_CTX_set_default_verify_paths(context), "system's", "certificates")
          : Loaded(SSL_CTX_load_verify_file(context, options.ca_file.c_str()), "ca_file",
                   options.ca_file));
  if (!options.cert_file.empty()) KVTIER_RETURN_IF_ERROR(LoadIdentity(context, options));
  return [owner, name = options.server_name](int fd, const std::string& host) {
    return Start(owner.get(), fd, name.empty() ? host : name);
  };
}

}  // namespace kvtier::internal
