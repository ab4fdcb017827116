// How writers settle who stores a page.

#include <atomic>
#include <optional>
#include <thread>

#include "storage/store_support.h"
#include "storage/tcp_proxy.h"

namespace kvtier::test {
namespace {

class Claims : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const std::string& kind = GetParam();
    if (kind == "disk") {
      disk_ = Must(OpenDiskStore({directory_.path(), 16 * kMiB}));
      return;
    }
    SKIP_WITHOUT_VALKEY();
    if (kind == "twemproxy") {
      SKIP_WITHOUT_TWEMPROXY();
      url_ = twemproxy_.emplace().url();
      servers_ = {&twemproxy_->server(0), &twemproxy_->server(1)};
    } else if (kind == "distant_server") {
      url_ = proxy_.emplace(server_.emplace().port(), absl::Milliseconds(8)).url();
      servers_ = {&*server_};
    } else {
      RedisCluster& cluster = SharedCluster();
      url_ = cluster.url();
      servers_ = {&cluster.node(0), &cluster.node(1), &cluster.node(2)};
      if (kind == "cluster_with_hash_tag") prefix_ += "{tag}";
    }
  }

  // The store as another cache has it.
  Store Open() const { return disk_ ? disk_ : OpenPatient(url_, "prefix=" + prefix_); }

  void ExpectKeysOnServers(int count) const {
    if (disk_) return;
    for (const RedisServer* server : servers_) {
      std::istringstream names(server->Cli({"KEYS", prefix_ + "*"}));
      for (std::string name; names >> name;) --count;
    }
    EXPECT_EQ(count, 0);
  }

  TempDirectory directory_;
  std::string prefix_ = directory_.path();
  Store disk_;
  std::optional<RedisServer> server_;
  std::optional<TcpProxy> proxy_;
  std::optional<Twemproxy> twemproxy_;
  std::vector<const RedisServer*> servers_;
  std::string url_;
};

TEST_P(Claims, AnAbsentPageGoesToOneWriterUntilItLetsGo) {
  const Store first = Open();
  const Store second = Open();
  ASSERT_EQ(Put(first, {"a"}, 100), "+");
  EXPECT_EQ(Claim(first, {"a", "b", "c"}), "+--");
  EXPECT_EQ(Claim(second, {"a", "b", "c", "d"}), "+AA-");
  EXPECT_EQ(Contains(second, {"b"}) + Get(second, {"b"}, 100), "--");

  ASSERT_EQ(Put(first, {"b"}, 100), "+");
  EXPECT_EQ(Claim(second, {"b"}), "+");
  Unclaim(first, {"b", "c"});
  EXPECT_EQ(Claim(second, {"b", "c"}), "+-");
  Unclaim(second, {"c", "d"});
  ExpectKeysOnServers(2);
}

TEST_P(Claims, AClaimEndsWithItsLease) {
  ASSERT_EQ(Claim(Open(), {"a"}, absl::Milliseconds(20)), "-");
  const Store other = Open();
  WaitUntil("the lease is over", [&] { return Claim(other, {"a"}) == "-"; });
  Unclaim(other, {"a"});
  ExpectKeysOnServers(0);
}

TEST_P(Claims, EightWritersInStepWriteEachPageOnce) {
  const Keys all = MakeKeys(256);
  std::atomic<size_t> written = 0;
  std::vector<Store> stores(8);
  for (Store& store : stores) store = Open();
  std::vector<std::jthread> writers;
  writers.reserve(stores.size());
  for (const Store& store : stores) {
    writers.emplace_back([&] {
      WaitUntil("all pages are stored", [&] {
        const std::string answers = Claim(store, all);
        Keys mine;
        for (size_t i = 0; i < all.size(); ++i) {
          if (answers[i] == '-') mine.push_back(all[i]);
        }
        EXPECT_EQ(Put(store, mine, 1000), All('+', mine.size()));
        Unclaim(store, mine);
        written += mine.size();
        return answers == All('+', all.size());
      });
    });
  }
  writers.clear();
  EXPECT_EQ(written, 256);
  ExpectKeysOnServers(256);
}

INSTANTIATE_TEST_SUITE_P(Stores, Claims,
                         ::testing::Values("disk", "distant_server", "cluster",
                                           "cluster_with_hash_tag", "twemproxy"),
                         [](const auto& info) { return info.param; });

TEST(DiskClaims, CountAsAUse) {
  const TempDirectory directory;
  const Store store = Must(OpenDiskStore({directory.path(), kMiB}));
  EXPECT_EQ(BuiltIn(store).name(), "file://" + directory.path());
  ASSERT_EQ(Put(store, {"a", "b", "c"}, 300 * kKiB), "+++");
  ASSERT_EQ(Claim(store, {"c", "a"}), "++");
  ASSERT_EQ(Put(store, {"d", "e"}, 300 * kKiB), "++");
  EXPECT_EQ(Contains(store, {"a", "b", "c"}), "--+");
}

class ValkeyClaims : public ::testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_VALKEY(); }
  const CapturedLog log_;
};

TEST_F(ValkeyClaims, LeaveTheServersCountsOfPagesAndErrorsAloneEvenWhenItIsFull) {
  const RedisServer server({"--maxmemory", "1"});
  const Store store = OpenPatient(server.url());
  EXPECT_EQ(Claim(store, {"a", "b"}), "--");
  EXPECT_EQ(Claim(store, {"a"}), "A");
  Unclaim(store, {"a", "b"});
  EXPECT_EQ(server.Info("cmdstat_touch:calls="), 3);
  EXPECT_EQ(server.Info("cmdstat_set:calls=") + server.Info("cmdstat_get:calls="), 0);
  EXPECT_EQ(server.Info("errorstat_OOM:count="), 0);
  EXPECT_EQ(server.Cli({"DBSIZE"}), "0");
}

TEST_F(ValkeyClaims, NeedOnlyTheDocumentedRules) {
  const RedisServer server;
  server.Cli({"ACL", "SETUSER", "engine", "on", ">s3cret", "~kvtier:*", "+touch", "+del", "+eval",
              "+exists", "+psetex", "+select"});
  const Store store = OpenPatient("redis://engine:s3cret@" + server.address() + "/2");
  EXPECT_EQ(BuiltIn(store).name(), server.url() + "/2");
  EXPECT_EQ(Claim(store, {"a", "a"}), "-A");
  Unclaim(store, {"a"});
  EXPECT_EQ(server.Cli({"-n", "2", "DBSIZE"}), "0");
}

TEST_F(ValkeyClaims, AreALookUpWhereTheServerRefusesThem) {
  const RedisServer primary;
  const auto check = [](const RedisServer& server, const std::vector<std::string>& command) {
    const Store store = OpenPatient(server.url());
    ASSERT_EQ(Put(store, {"a"}, 100), "+");
    server.Cli(command);
    for (int i = 0; i < 3; ++i) EXPECT_EQ(Claim(store, {"a", "b"}), "+-") << command.back();
    Unclaim(store, {"b"});
    EXPECT_EQ(server.Cli({"DBSIZE"}), "1");
  };
  for (const char* rule : {"-eval", "-psetex", "-exists", "-del"}) {
    check(RedisServer(), {"ACL", "SETUSER", "default", rule});
  }
  check(RedisServer({"--rename-command", "EVAL", ""}), {"PING"});
  primary.Freeze();
  check(RedisServer(), {"REPLICAOF", "127.0.0.1", std::to_string(primary.port())});

  // No other name shares a hash slot with these.
  EXPECT_EQ(Claim(OpenPatient(SharedCluster().url(), "prefix={}"), {"a", "b"}), "--");
}

TEST_F(ValkeyClaims, CannotTellWhileTheServerIsGone) {
  RedisServer server;
  const TcpProxy proxy(server.port());
  const Store direct = OpenPatient(server.url());
  const Store hung_up_on = OpenPatient(proxy.url());
  server.Kill();
  EXPECT_EQ(Claim(direct, {"a"}) + Claim(hung_up_on, {"a"}), "UU");
}

}  // namespace
}  // namespace kvtier::test
