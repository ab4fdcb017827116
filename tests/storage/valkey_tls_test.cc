// The Valkey store over TLS, in a build that has it.

#include <thread>

#include "storage/store_support.h"
#include "storage/tcp_proxy.h"

namespace kvtier::test {
namespace {

using Code = absl::StatusCode;

// Two authorities, and what the first has signed. Each is NAME.crt with NAME.key.
class Certificates {
 public:
  Certificates() {
    for (const char* name : {"ca", "stranger"}) Make(name, {});
    for (const auto& [name, hosts] : {std::pair("server", "IP:127.0.0.1,DNS:localhost"),
                                      {"elsewhere", "DNS:cache.invalid"},
                                      {"client", "DNS:client.invalid"}}) {
      Make(name, {"-CA", directory_ / "ca.crt", "-CAkey", directory_ / "ca.key", "-addext",
                  std::string("subjectAltName=") + hosts});
    }
  }
  std::string operator/(const std::string& name) const { return directory_ / name; }

 private:
  void Make(const std::string& name, std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(),
                     {FindProgram({"openssl"}), "req", "-x509", "-newkey", "ec", "-pkeyopt",
                      "ec_paramgen_curve:P-256", "-noenc", "-subj", "/CN=" + name, "-keyout",
                      directory_ / (name + ".key"), "-out", directory_ / (name + ".crt")});
    const std::string output = RunProgram(arguments);
    if (ReadFile(directory_ / (name + ".crt")).empty()) throw std::runtime_error(output);
  }

  TempDirectory directory_;
};

std::string PathOf(const std::string& name) {
  static const Certificates certificates;
  return certificates / name;
}

// It keeps its plain port, for the test's own commands.
class TlsServer : public RedisServer {
 public:
  explicit TlsServer(const std::string& name = "server", std::vector<std::string> more = {})
      : RedisServer(std::move(more)) {
    WaitUntil("the server has a port for TLS", [&] {
      tls_port_ = RandomPort();
      return Cli({"CONFIG", "SET", "tls-cert-file", PathOf(name + ".crt"), "tls-key-file",
                  PathOf(name + ".key"), "tls-ca-cert-file", PathOf("ca.crt"), "tls-auth-clients",
                  "no", "tls-port", std::to_string(tls_port_)}) == "OK";
    });
  }
  int tls_port() const { return tls_port_; }
  std::string tls_url(const std::string& host = "127.0.0.1") const {
    return absl::StrCat("rediss://", host, ":", tls_port_);
  }

 private:
  int tls_port_ = 0;
};

std::string Trust() { return "ca_file=" + PathOf("ca.crt"); }
std::string TrustAs(const std::string& name) {
  return Trust() + "&cert_file=" + PathOf(name + ".crt") + "&key_file=" + PathOf(name + ".key");
}

absl::Status TryOpen(const std::string& url, const std::string& options) {
  return OpenStore(url + "?timeout=60s&" + options).status();
}

class ValkeyTls : public ::testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_VALKEY();
    if (FindProgram({"openssl"}).empty()) GTEST_SKIP() << "openssl is not installed";
    static const bool has_tls = !RedisServer().Cli({"CONFIG", "GET", "tls-port"}).empty();
    if (!has_tls) GTEST_SKIP() << "the server was built without TLS";
  }
  const CapturedLog log_;
};

TEST_F(ValkeyTls, CarriesPagesOfAnySizeForSeveralThreads) {
  const TlsServer server;
  server.Cli({"CONFIG", "SET", "requirepass", "s3cret"});
  const Store store = OpenPatient(server.tls_url(":s3cret@127.0.0.1") + "/2", Trust());
  EXPECT_EQ(BuiltIn(store).name(), server.tls_url() + "/2");
  std::vector<std::jthread> threads;
  // Round the size of a TLS record, and beyond what a socket takes at once.
  for (const int bytes : {1, 1000, 16384 - 128, 16384, 16385, 70000, 8 << 20}) {
    threads.emplace_back([&, bytes] {
      const size_t count = bytes > kMiB ? 5 : 300;
      const Keys keys = MakeKeys(count, absl::StrCat(bytes, "/"));
      EXPECT_EQ(Claim(store, keys), All('-', count));
      EXPECT_EQ(Put(store, keys, bytes), All('+', count));
      EXPECT_EQ(Get(store, keys, bytes), All('+', count));
      EXPECT_EQ(Get(store, keys, bytes + 1), All('-', count));
    });
  }
  threads.clear();
  const Store plain = OpenPatient("redis://:s3cret@" + server.address() + "/2");
  EXPECT_EQ(Get(plain, MakeKeys(3, "70000/"), 70000), "+++");
}

TEST_F(ValkeyTls, TheServerMustBeVouchedForUnderTheNameAskedFor) {
  const TlsServer server;
  const TlsServer other("elsewhere");
  const auto is_refused = [](const absl::Status& status, const char* cause) {
    return Fails(status, Code::kFailedPrecondition, {"TLS", cause});
  };
  EXPECT_TRUE(is_refused(TryOpen(server.tls_url(), ""), "certificate verify failed"));
  EXPECT_TRUE(is_refused(TryOpen(server.tls_url(), "ca_file=" + PathOf("stranger.crt")),
                         "certificate verify failed"));
  EXPECT_TRUE(is_refused(TryOpen(other.tls_url(), Trust()), "IP address mismatch"));
  EXPECT_TRUE(is_refused(TryOpen(other.tls_url("localhost"), Trust()), "hostname mismatch"));
  const std::string named = Trust() + "&server_name=cache.invalid";
  EXPECT_TRUE(is_refused(TryOpen(server.tls_url(), named), "hostname mismatch"));
  EXPECT_EQ(Put(OpenPatient(other.tls_url(), named), {"a"}, 100), "+");
  EXPECT_EQ(Put(OpenPatient(server.tls_url("localhost"), Trust()), {"a"}, 100), "+");
}

TEST_F(ValkeyTls, ShowsItsCertificateToAServerThatAsks) {
  const TlsServer server;
  const TempDirectory directory;
  WriteFile(directory / "both", ReadFile(PathOf("client.crt")) + ReadFile(PathOf("client.key")));
  for (const char* version : {"TLSv1.2", "TLSv1.3"}) {
    SCOPED_TRACE(version);
    ASSERT_EQ(server.Cli({"CONFIG", "SET", "tls-auth-clients", "yes", "tls-protocols", version}),
              "OK");
    for (const std::string& options : {Trust(), TrustAs("stranger")}) {
      EXPECT_TRUE(Fails(TryOpen(server.tls_url(), options), Code::kFailedPrecondition, {"TLS"}));
    }
    for (const auto& options : {TrustAs("client"), Trust() + "&cert_file=" + directory / "both"}) {
      EXPECT_EQ(Put(OpenPatient(server.tls_url(), options), {"a"}, 100), "+");
    }
  }
}

TEST_F(ValkeyTls, FollowsAClustersMapToItsTlsPort) {
  const TlsServer node("server", {"--cluster-enabled", "yes"});
  ASSERT_EQ(node.Cli({"CONFIG", "SET", "tls-cluster", "yes", "cluster-announce-tls-port",
                      std::to_string(node.tls_port())}),
            "OK");
  ASSERT_EQ(node.Cli({"CLUSTER", "ADDSLOTSRANGE", "0", "16383"}), "OK");
  const TcpProxy seed(node.tls_port());
  const Store store = OpenPatient("rediss://" + seed.address(), Trust());
  WaitUntil("the cluster is up", [&] { return Put(store, {"a"}, kMiB) == "+"; });
  EXPECT_EQ(Get(store, {"a"}, kMiB), "+");
  EXPECT_LT(seed.request_bytes(), kMiB);
}

TEST_F(ValkeyTls, ConnectionsClosedWhileIdleCostNoMiss) {
  const TlsServer server;
  const Store store = OpenPatient(server.tls_url(), Trust());
  ASSERT_EQ(Put(store, MakeKeys(8), kMiB), All('+', 8));
  ASSERT_EQ(server.Cli({"CLIENT", "KILL", "TYPE", "normal"}), "4");
  EXPECT_EQ(Get(store, MakeKeys(8), kMiB), All('+', 8));
}

TEST_F(ValkeyTls, AServerThatHangsUpDuringAWriteRaisesNoSignal) {
  const TlsServer server("server", {"--proto-max-bulk-len", "1mb"});
  for (int i = 0; i < 5; ++i) {
    EXPECT_EQ(Put(OpenPatient(server.tls_url(), Trust()), {"a", "b"}, 8 * kMiB), "UU");
  }
}

TEST_F(ValkeyTls, AServerThatIsSilentOrGoneCostsOnlyMisses) {
  TlsServer server;
  server.Freeze();
  const Store store = Must(OpenStore(server.tls_url() + "?timeout=200ms&" + Trust()));
  EXPECT_TRUE(Fails(store->Contains({"a"}, Ample())[0], Code::kUnavailable, {"TLS handshake"}));
  server.Thaw();
  WaitUntil("the store works", [&] { return Put(store, {"a"}, 100) == "+"; });
  server.Kill();
  EXPECT_EQ(Get(store, {"a"}, 100) + Get(OpenPatient(server.tls_url(), Trust()), {"a"}, 100), "UU");
}

TEST_F(ValkeyTls, TheWrongSchemeForAPortIsNamed) {
  const TlsServer server;
  for (const std::string& url :
       {absl::StrCat("redis://127.0.0.1:", server.tls_port(), "?timeout=60s"),
        "rediss://" + server.address() + "?timeout=200ms"}) {
    const absl::StatusOr<Store> store = OpenStore(url);
    const absl::Status status = store.ok() ? (*store)->Contains({"a"}, Ample())[0] : store.status();
    EXPECT_THAT(status.ToString(), ::testing::HasSubstr("TLS")) << url;
  }
}

TEST_F(ValkeyTls, MistakesInTheOptionsAreNamed) {
  const TlsServer server;
  const TempDirectory directory;
  RunProgram({FindProgram({"openssl"}), "pkey", "-in", PathOf("client.key"), "-aes128", "-passout",
              "pass:s3cret", "-out", directory / "locked"});
  const std::string certificate = "cert_file=" + PathOf("client.crt");
  for (const auto& [options, word] : std::map<std::string, std::string>{
           {"ca_file=", "empty"},
           {"ca_file=" + directory / "absent", "No such file"},
           {"ca_file=" + PathOf("ca.key"), "ca_file"},
           {"cert_file=" + PathOf("client.key"), "cert_file"},
           {certificate, "key in the cert_file"},
           {certificate + "&key_file=" + PathOf("server.key"), "mismatch"},
           {certificate + "&key_file=" + directory / "locked", "encrypted"},
           {"key_file=" + PathOf("client.key"), "needs a cert_file"}}) {
    EXPECT_TRUE(IsInvalid(TryOpen(server.tls_url(), options), {word})) << options;
  }
  for (const char* option : {"ca_file", "cert_file", "key_file", "server_name"}) {
    EXPECT_TRUE(
        IsInvalid(TryOpen(server.url(), absl::StrCat(option, "=x")), {option, "rediss://"}));
  }
}

}  // namespace
}  // namespace kvtier::test
