// The Valkey store with something between it and its server.

#include <thread>

#include "storage/store_support.h"
#include "storage/tcp_proxy.h"

namespace kvtier::test {
namespace {

class ValkeyNetwork : public ::testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_VALKEY(); }
  const CapturedLog log_;
};

TEST_F(ValkeyNetwork, CallsSendAllTheirCommandsSideBySideBeforeAnyReplyComes) {
  const RedisServer server;
  // How much a read asks for at once follows the server's distance.
  TcpProxy proxy(server.port(), absl::Milliseconds(8));
  const Store store = OpenPatient(proxy.url());
  const Keys stored = MakeKeys(12, "stored");
  ASSERT_EQ(Put(store, stored, 2 * kMiB), All('+', 12));
  server.Cli({"CONFIG", "RESETSTAT"});

  proxy.SetDelay(absl::InfiniteDuration());
  const std::jthread calls[] = {
      std::jthread([&] { EXPECT_EQ(Put(store, MakeKeys(20, "big"), 2 * kMiB), All('+', 20)); }),
      std::jthread([&] { EXPECT_EQ(Put(store, MakeKeys(2000, "small"), 10), All('+', 2000)); }),
      std::jthread([&] { EXPECT_EQ(Get(store, stored, 2 * kMiB), All('+', 12)); }),
      std::jthread([&] { EXPECT_EQ(Contains(store, MakeKeys(5000)), All('-', 5000)); }),
      std::jthread([&] { EXPECT_EQ(Claim(store, MakeKeys(3000)), All('-', 3000)); })};
  WaitUntil("the server has run every command", [&] {
    return server.Info("cmdstat_set:calls=") == 2020 && server.Info("cmdstat_get:calls=") == 12 &&
           server.Info("cmdstat_touch:calls=") == 8000;
  });
  proxy.SetDelay(absl::ZeroDuration());
}

void Demote(const RedisServer& server, const RedisServer& primary) {
  ASSERT_EQ(server.Cli({"REPLICAOF", "127.0.0.1", std::to_string(primary.port())}), "OK");
}

TEST_F(ValkeyNetwork, WritesFollowAFailoverBehindOneAddress) {
  for (const std::string error : {"READONLY", "MASTERDOWN", "NOREPLICAS"}) {
    SCOPED_TRACE(error);
    const RedisServer old_primary({"--replica-serve-stale-data", "no"});
    const RedisServer new_primary;
    TcpProxy address(old_primary.port());
    const Store store = OpenPatient(address.url());
    const Keys keys = MakeKeys(64);
    ASSERT_EQ(Put(store, keys, 64 * kKiB), All('+', 64));

    address.LeadTo(new_primary.port());
    if (error == "NOREPLICAS") {
      old_primary.Cli({"CONFIG", "SET", "min-replicas-to-write", "1"});
    } else {
      new_primary.Cli({"ACL", "SETUSER", "default", "-psync", "-sync"});
      Demote(old_primary, new_primary);
    }
    if (error == "MASTERDOWN") {
      EXPECT_EQ(Get(store, {"a"}, 100), "-");
    }
    EXPECT_EQ(Put(store, keys, 64 * kKiB), All('+', 64));
    EXPECT_GT(old_primary.Info("errorstat_" + error + ":count="), 0);
    EXPECT_EQ(new_primary.Cli({"DBSIZE"}), "64");
    WaitUntil("only the test is connected to the old primary",
              [&] { return old_primary.Info("connected_clients:") == 1; });
  }
}

TEST_F(ValkeyNetwork, ClaimsFollowAFailoverToo) {
  const RedisServer old_primary;
  const RedisServer new_primary;
  TcpProxy address(old_primary.port());
  const Store store = OpenPatient(address.url());
  Demote(old_primary, new_primary);
  address.LeadTo(new_primary.port());
  EXPECT_EQ(Claim(store, {"a"}), "-");
  EXPECT_EQ(Claim(OpenPatient(new_primary.url()), {"a"}), "A");
}

TEST_F(ValkeyNetwork, AReplicaServesReadsUntilItsAddressMovesOn) {
  const RedisServer old_primary;
  const RedisServer new_primary;
  TcpProxy address(old_primary.port());
  const Store store = OpenPatient(address.url());
  ASSERT_EQ(Put(store, {"a"}, 100), "+");
  new_primary.Freeze();
  Demote(old_primary, new_primary);

  const absl::Time start = absl::Now();
  const int64_t before = old_primary.Info("total_connections_received:");
  for (int i = 0; i < 200; ++i) ASSERT_EQ(Put(store, {"b"}, 100) + Get(store, {"a"}, 100), "U+");
  // One asks for the count. The store makes one at once, and then two a second at most.
  const int64_t connections = old_primary.Info("total_connections_received:") - before;
  EXPECT_LE(connections, 2 + (absl::Now() - start) / absl::Milliseconds(500));

  address.LeadTo(new_primary.port());
  new_primary.Thaw();
  WaitUntil("writes reach the new primary", [&] { return Put(store, {"b"}, 100) == "+"; });
  EXPECT_EQ(new_primary.Cli({"DBSIZE"}), "1");
}

TEST_F(ValkeyNetwork, AClusterThatWasDownAtOpeningIsStillRecognised) {
  RedisCluster& cluster = SharedCluster();
  RedisServer gone;
  gone.Kill();
  TcpProxy address(gone.port());
  const Store store = OpenPatient(address.url(), "prefix=late");
  address.LeadTo(cluster.node(0).port());
  WaitUntil("the store works", [&] { return Put(store, MakeKeys(60), 100) == All('+', 60); });
  for (int i = 0; i < 3; ++i) EXPECT_NE(cluster.node(i).Cli({"KEYS", "late*"}), "");
}

class BehindTwemproxy : public ::testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_TWEMPROXY(); }
  const CapturedLog log_;
};

TEST_F(BehindTwemproxy, TheStoreGoesOnWorkingThroughRestarts) {
  Twemproxy proxy;
  const Store store = OpenPatient(proxy.url());
  EXPECT_EQ(log_.text(), "");
  const Keys keys = MakeKeys(100);
  const auto use = [&] {
    EXPECT_EQ(Put(store, keys, 64 * kKiB), All('+', 100));
    for (int i = 0; i < 2; ++i) EXPECT_NE(proxy.server(i).Cli({"DBSIZE"}), "0");
    EXPECT_EQ(Contains(store, keys) + Get(store, keys, 64 * kKiB), All('+', 200));
    EXPECT_EQ(Erase(store, keys), All('+', 100));
    EXPECT_EQ(Contains(store, keys), All('-', 100));
  };
  const auto recover = [&] {
    WaitUntil("the store works", [&] { return Contains(store, keys) == All('-', 100); });
    use();
  };
  use();

  proxy.Kill();
  EXPECT_EQ(Contains(store, keys), All('U', 100));
  proxy.Restart();
  recover();

  proxy.server(0).Kill();
  const std::string found = Contains(store, keys);
  EXPECT_TRUE(found.find('-') != std::string::npos && found.find('U') != std::string::npos)
      << found;
  proxy.server(0).Restart();
  recover();
}

TEST_F(BehindTwemproxy, APasswordIsCheckedAtOpening) {
  const Twemproxy proxy("s3cret");
  EXPECT_EQ(Put(OpenPatient("redis://:s3cret@" + proxy.address()), {"a"}, 100), "+");
  for (const char* login : {"", ":wrong@"}) {
    EXPECT_TRUE(Fails(OpenStore(absl::StrCat("redis://", login, proxy.address(), "?timeout=60s")),
                      absl::StatusCode::kUnauthenticated));
  }
}

TEST_F(BehindTwemproxy, WhatItLacksIsNamed) {
  const Twemproxy proxy;
  for (const auto& [url, word] : {std::pair(proxy.url() + "/1", "no database but 0"),
                                  {"redis://u:s3cret@" + proxy.address(), "no user"}}) {
    EXPECT_TRUE(Fails(OpenPatient(url)->Contains({"a"}, Ample())[0], absl::StatusCode::kUnavailable,
                      {word}));
  }
  EXPECT_TRUE(Fails(OpenStore(proxy.url() + "," + proxy.address() + "?timeout=60s"),
                    absl::StatusCode::kFailedPrecondition, {"one cluster", "proxy"}));
}

}  // namespace
}  // namespace kvtier::test
