// The Valkey store against real servers.

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "kvtier/log.h"
#include "storage/record.h"
#include "storage/store_support.h"

namespace kvtier::test {
namespace {

using Code = absl::StatusCode;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr absl::Duration kSlack = absl::Seconds(20);

// The name of the key "a" on a server.
constexpr char kNameOfA[] = "kvtier:61";

class Valkey : public ::testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_VALKEY(); }
  const CapturedLog log_;
};

TEST_F(Valkey, StoresShareThePagesOfOnePrefixAndDatabase) {
  const RedisServer server;
  ASSERT_EQ(Put(OpenPatient(server.url() + "/3", "prefix=m%201:"), {"a"}, kPage), "+");
  EXPECT_EQ(server.Cli({"-n", "3", "KEYS", "*"}), "m 1:61");
  EXPECT_EQ(Get(OpenPatient("valkey://" + server.address() + "/3", "prefix=m%201:"), {"a"}, kPage),
            "+");
  EXPECT_EQ(Get(OpenPatient(server.url() + "/3"), {"a"}, kPage), "-");
  EXPECT_EQ(Get(OpenPatient(server.url(), "prefix=m%201:"), {"a"}, kPage), "-");
  EXPECT_TRUE(
      Fails(OpenStore(server.url() + "/99?timeout=60s"), Code::kFailedPrecondition, {"database"}));
}

TEST_F(Valkey, PagesExpireOnlyIfAskedTo) {
  const RedisServer server;
  ASSERT_EQ(Put(OpenPatient(server.url(), "expiry=1h"), {"a"}, kPage), "+");
  EXPECT_NEAR(std::stoi(server.Cli({"TTL", kNameOfA})), 3550, 50);
  ASSERT_EQ(Put(OpenPatient(server.url(), "expiry=7d"), {"a"}, kPage), "+");
  EXPECT_NEAR(std::stoi(server.Cli({"TTL", kNameOfA})), 604'750, 50);
  ASSERT_EQ(Put(OpenPatient(server.url()), {"a"}, kPage), "+");
  EXPECT_EQ(server.Cli({"TTL", kNameOfA}), "-1");
}

TEST_F(Valkey, UsesSeveralConnectionsAndKeepsThem) {
  const RedisServer server;
  const int64_t before = server.Info("total_connections_received:");
  const Store store = OpenPatient(server.url(), "connections=3");
  for (int i = 0; i < 3; ++i) ASSERT_EQ(Put(store, MakeKeys(20), kPage), All('+', 20));
  EXPECT_EQ(server.Info("total_connections_received:") - before, 3 + 1);  // One asks for the count.
}

TEST_F(Valkey, LogsInAndNeverRepeatsAPassword) {
  const RedisServer server;
  server.Cli({"ACL", "SETUSER", "engine", "on", ">s3cret/@:", "~kvtier:*", "+get", "+set", "+touch",
              "+del", "+eval", "+getrange", "+cluster|slots", "+asking", "+select"});
  server.Cli({"CONFIG", "SET", "requirepass", "s3cret"});
  const auto url = [&](const std::string& login) { return "redis://" + login + server.address(); };

  EXPECT_EQ(Put(OpenPatient(url("engine:s3cret%2F@:@")), {"a"}, kPage), "+");
  EXPECT_EQ(Get(OpenPatient(url(":s3cret@")), {"a"}, kPage), "+");
  EXPECT_EQ(Put(OpenPatient(url("engine:s3cret%2F@:@") + "/1"), {"a"}, kPage), "+");
  EXPECT_TRUE(
      Fails(OpenPatient(url("engine:s3cret%2F@:@"), "prefix=x")->Contains({"a"}, Ample())[0],
            Code::kPermissionDenied));
  // This one quotes the unknown command back, with its arguments.
  const RedisServer without_auth({"--rename-command", "AUTH", ""});
  for (const std::string& wrong : {url(""), url(":s3cret2@"), url("nobody:s3cret@"),
                                   "redis://:s3cret@" + without_auth.address()}) {
    const absl::Status status = OpenStore(wrong + "?timeout=60s").status();
    EXPECT_TRUE(Fails(status, Code::kUnauthenticated, {"127.0.0.1"}));
    EXPECT_THAT(status.ToString(), Not(HasSubstr("s3cret")));
  }
  EXPECT_THAT(log_.text(), HasSubstr("refused"));
  EXPECT_THAT(log_.text(), Not(HasSubstr("s3cret")));
}

TEST_F(Valkey, MistakesInAUrlAreNamedWithoutItsPassword) {
  const RedisServer server;
  const std::string host = server.address();
  const std::string good = "redis://u:s3cret@" + host;
  for (const auto& [url, word] : std::map<std::string, std::string>{
           {"rediz://u:s3cret@" + host, "must start with"},
           {"redis://localhost:s3cret", "HOST:PORT"},
           {"redis://u:s3cret@", "HOST:PORT"},
           {"redis://u:s3cret@127.0.0.1:65536", "65535"},
           {"redis://u:s3cret@[::1", "IPV6"},
           {"redis://s3cret@" + host, "user:password@"},
           {"redis://u:/s3cret@" + host, "%2F"},
           {"redis://u:s3cret%@" + host, "%25"},
           {"redis://u:s3cret%4z@" + host, "%25"},
           {"redis://u:s3cret%-1@" + host, "%25"},
           {good + "/s3cret", "database"},
           {good + "/-1", "database"},
           {good + "?password=s3cret", "takes prefix, expiry, connections, timeout"},
           {good + "?password=s3cret", "unknown option, password;"},
           {good + "?s3cret=1", "unknown option;"},
           {good + "?connections=0", "from 1 to 64"},
           {good + "?expiry=5", "duration"},
           {good + "?expiry=0s", "1ms"},
           {good + "?timeout=inf", "1h"}}) {
    const absl::Status status = OpenStore(url).status();
    EXPECT_TRUE(IsInvalid(status, {word})) << url;
    EXPECT_THAT(status.ToString(), Not(HasSubstr("s3cret")));
  }
  EXPECT_TRUE(Fails(OpenStore(server.url() + "," + host + "?timeout=60s"),
                    Code::kFailedPrecondition, {"one cluster"}));
}

TEST_F(Valkey, ADamagedOrMisplacedValueIsAMissAndIsRemoved) {
  const RedisServer server;
  const Store store = OpenPatient(server.url());
  ASSERT_EQ(Put(store, {"a", "b"}, kPage), "++");
  const std::string good = server.Cli({"GET", kNameOfA});
  const auto flipped = [&](size_t at) {
    std::string value = good;
    value[at] ^= 1;
    return value;
  };
  for (const std::string& value :
       {good.substr(0, good.size() - 1), good + "x", flipped(4), flipped(20), flipped(5000),
        server.Cli({"GET", "kvtier:62"}), std::string("x")}) {
    server.Cli({"SET", kNameOfA}, value);
    EXPECT_EQ(Get(store, {"a", "b"}, kPage), "-+");
    EXPECT_EQ(Contains(store, {"a"}), "-");
  }
  server.Cli({"SET", kNameOfA}, good);
  EXPECT_EQ(Get(store, {"a"}, kPage), "+");
}

TEST_F(Valkey, CleaningUpABadValueSparesItsReplacement) {
  const RedisServer server;
  const Store store = OpenPatient(server.url());
  ASSERT_EQ(Put(store, {"a"}, kPage), "+");
  server.Cli({"APPEND", kNameOfA, "x"});
  // The warning comes between finding the damage and removing it.
  SetLogSink([&](LogLevel, std::string_view) { server.Cli({"RENAME", "replacement", kNameOfA}); });
  ASSERT_EQ(Put(OpenPatient(server.url(), "prefix=new"), {"a"}, kPage), "+");
  server.Cli({"RENAME", "new61", "replacement"});
  EXPECT_EQ(Get(store, {"a"}, kPage), "-");
  SetLogSink({});
  EXPECT_EQ(Get(store, {"a"}, kPage), "+");
}

TEST_F(Valkey, ReadsTheFirstFormatAndLeavesALaterOneAlone) {
  const RedisServer server;
  const Store store = OpenPatient(server.url());
  std::string record = ReadFile("tests/storage/format-1/record");
  server.Cli({"SET", kNameOfA}, record);
  Pages pages(1, 100);
  ASSERT_EQ(Letters(store->Get({{"a", pages[0]}}, Ample())), "+");
  for (int i = 0; i < 100; ++i) ASSERT_EQ(pages.text(0)[i], static_cast<char>('a' + i));

  record[4] = 2;
  internal::StoreInteger(internal::Checksum(internal::AsBytes(record).first(120)), 8,
                         reinterpret_cast<std::byte*>(&record[120]));
  server.Cli({"SET", kNameOfA}, record);
  EXPECT_EQ(Get(store, {"a"}, 100), "-");
  EXPECT_EQ(server.Cli({"GET", kNameOfA}), record);
}

TEST_F(Valkey, RepliesAreReadRightWhereverTheStreamIsCut) {
  const RedisServer server;
  const Store store = OpenPatient(server.url(), "connections=1");
  // Hits, misses and pages of another size in turn, with lengths that shift each read's end.
  for (int bytes = 400; bytes < 460; ++bytes) {
    const Keys all = MakeKeys(600, absl::StrCat(bytes, "/"));
    Keys groups[3];
    std::string expected;
    for (int i = 0; i < 600; ++i) {
      groups[i % 3].push_back(all[i]);
      expected += i % 3 == 0 ? '+' : '-';
    }
    Put(store, groups[0], bytes);
    Put(store, groups[1], bytes + 1);
    ASSERT_EQ(Get(store, all, bytes), expected) << bytes;
  }
}

TEST_F(Valkey, AFullServerRefusesWritesAndStillServesReads) {
  const RedisServer server;
  const Store store = OpenPatient(server.url());
  ASSERT_EQ(Put(store, {"a"}, kPage), "+");
  server.Cli({"CONFIG", "SET", "maxmemory", "1"});
  EXPECT_EQ(Put(store, {"b", "c"}, kPage), "FF");
  EXPECT_EQ(Get(store, {"a", "b"}, kPage), "+-");
}

TEST_F(Valkey, OpensWhileTheServerIsDownAndWorksOnceItIsUp) {
  RedisServer server;
  server.Kill();
  const Store store = OpenPatient(server.url());
  EXPECT_TRUE(Fails(store->Contains({"a"}, Ample())[0], Code::kUnavailable, {server.address()}));
  server.Restart();
  WaitUntil("the store works", [&] { return Put(store, {"a"}, kPage) == "+"; });
  EXPECT_EQ(Get(store, {"a"}, kPage), "+");
}

TEST_F(Valkey, ConnectionsClosedWhileIdleCostNoMiss) {
  RedisServer server;
  const Store store = OpenPatient(server.url());
  ASSERT_EQ(Put(store, MakeKeys(8), kPage), All('+', 8));
  server.Restart();
  EXPECT_EQ(Put(store, MakeKeys(8), kPage), All('+', 8));
}

TEST_F(Valkey, AServerThatHangsUpDuringAWriteRaisesNoSignal) {
  const RedisServer server({"--proto-max-bulk-len", "1mb"});
  for (int i = 0; i < 5; ++i) {
    EXPECT_EQ(Put(OpenPatient(server.url()), {"a", "b"}, 8 * kMiB), "UU");
  }
}

TEST_F(Valkey, ALateReplyIsNotTakenForTheNextPage) {
  const RedisServer server;
  const Store store = OpenPatient(server.url(), "connections=1");
  ASSERT_EQ(Put(store, {"a", "b"}, kPage), "++");
  server.Freeze();
  Pages late(1, kPage);
  const absl::Time deadline = absl::Now() + absl::Milliseconds(100);
  EXPECT_EQ(Letters(store->Get({{"a", late[0]}}, deadline)), "D");
  EXPECT_LT(absl::Now(), deadline + kSlack);
  server.Thaw();
  server.Cli({"PING"});
  EXPECT_EQ(Get(store, {"b"}, kPage), "+");
  EXPECT_TRUE(late.text(0) == std::string(kPage, '\xEE'));
}

TEST_F(Valkey, ASilentServerSoonCostsNoWaiting) {
  const RedisServer server;
  const Store patient = Must(OpenStore(server.url() + "?timeout=200ms"));
  const Store hasty = Must(OpenStore(server.url() + "?timeout=200ms"));
  server.Freeze();
  EXPECT_EQ(Get(patient, {"a"}, kPage, {.timeout = absl::InfiniteDuration()}), "U");
  // No one of these waits for the time-out, so only the back-off can make it Unavailable.
  WaitUntil("calls fail at once",
            [&] { return Get(hasty, {"a"}, kPage, {.timeout = absl::Milliseconds(20)}) == "U"; });
  server.Thaw();
  for (const Store& store : {patient, hasty}) {
    WaitUntil("the store works", [&] { return Put(store, {"a"}, kPage) == "+"; });
  }
}

// A call whose deadline comes before the answer, as it may on a healthy server.
void CutACallShort(const RedisServer& server, const Store& store) {
  server.Freeze();
  EXPECT_EQ(Get(store, {"a"}, kPage, {.timeout = absl::Milliseconds(20)}), "D");
  server.Thaw();
}

TEST_F(Valkey, ThePauseBetweenShortCallsIsNotTheServersSilence) {
  const RedisServer server;
  const Store store = Must(OpenStore(server.url() + "?timeout=2s"));
  CutACallShort(server, store);
  absl::SleepFor(absl::Seconds(2));
  CutACallShort(server, store);
  EXPECT_EQ(Put(store, {"a"}, kPage), "+");
}

TEST_F(Valkey, AShortCallDoesNotUseUpTheTrialOfAServerThatIsBack) {
  RedisServer server;
  server.Kill();
  const Store store = OpenPatient(server.url());
  server.Restart();
  absl::SleepFor(absl::Milliseconds(50));  // The first back-off.
  CutACallShort(server, store);
  EXPECT_EQ(Put(store, {"a"}, kPage), "+");
}

TEST_F(Valkey, AValueOfAnotherTypeIsAMissThatAPutReplaces) {
  const RedisServer server;
  const Store store = OpenPatient(server.url());
  server.Cli({"RPUSH", kNameOfA, "x"});
  EXPECT_EQ(Get(store, {"a"}, kPage), "-");
  EXPECT_EQ(Put(store, {"a"}, kPage), "+");
  EXPECT_EQ(Get(store, {"a"}, kPage), "+");
}

TEST_F(Valkey, ConnectionsSendAtOnceAndAreNotInherited) {
  const RedisServer server;
  const Store store = OpenPatient(server.url());
  int connections = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    sockaddr_in peer{};
    socklen_t size = sizeof(peer);
    if (getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &size) != 0 ||
        peer.sin_family != AF_INET || ntohs(peer.sin_port) != server.port()) {
      continue;
    }
    ++connections;
    int no_delay = 0;
    size = sizeof(no_delay);
    getsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &no_delay, &size);
    EXPECT_NE(no_delay, 0);
    EXPECT_EQ(fcntl(fd, F_GETFD), FD_CLOEXEC);
  }
  EXPECT_EQ(connections, 1);
}

// Moves the hash slot of the tag {TAG} in steps, as a resharding tool does.
class SlotMove {
 public:
  SlotMove(RedisCluster& cluster, const std::string& tag)
      : cluster_(cluster), slot_(cluster.node(0).Cli({"CLUSTER", "KEYSLOT", "{" + tag + "}"})) {
    int owner = 0;
    while (cluster.node(owner).Cli({"EXISTS", "{" + tag + "}"}) != "0") owner = (owner + 1) % 3;
    from = &cluster.node(owner);
    to = &cluster.node((owner + 1) % 3);
    to->Cli({"CLUSTER", "SETSLOT", slot_, "IMPORTING", from->Cli({"CLUSTER", "MYID"})});
    from->Cli({"CLUSTER", "SETSLOT", slot_, "MIGRATING", to->Cli({"CLUSTER", "MYID"})});
  }

  void MoveKeys(int count) const {
    std::vector<std::string> command = {"MIGRATE", "127.0.0.1", std::to_string(to->port()), "", "0",
                                        "60000",   "KEYS"};
    std::istringstream names(from->Cli({"CLUSTER", "GETKEYSINSLOT", slot_, std::to_string(count)}));
    for (std::string name; std::getline(names, name);) command.push_back(name);
    EXPECT_EQ(from->Cli(command), "OK");
  }

  void Finish() const {
    MoveKeys(1000);
    const std::string id = to->Cli({"CLUSTER", "MYID"});
    EXPECT_EQ(to->Cli({"CLUSTER", "SETSLOT", slot_, "NODE", id}), "OK");
    for (int i = 0; i < 3; ++i) cluster_.node(i).Cli({"CLUSTER", "SETSLOT", slot_, "NODE", id});
  }

  RedisServer* from;
  RedisServer* to;

 private:
  RedisCluster& cluster_;
  std::string slot_;
};

int64_t CountRedirects(RedisCluster& cluster) {
  int64_t count = 0;
  for (int i = 0; i < 3; ++i) count += cluster.node(i).Info("errorstat_MOVED:count=");
  return count;
}

TEST_F(Valkey, KeysGoStraightToTheirNodes) {
  RedisCluster& cluster = SharedCluster();
  const int64_t redirects = CountRedirects(cluster);
  for (const char* prefix : {"plain:", "{tag}", "{}{tag}", "}{open", "{{tag}}"}) {
    const Store store = OpenPatient(cluster.url(), absl::StrCat("prefix=", prefix));
    EXPECT_EQ(Put(store, MakeKeys(60), 100), All('+', 60));
  }
  EXPECT_EQ(CountRedirects(cluster), redirects);
  for (int i = 0; i < 3; ++i) EXPECT_NE(cluster.node(i).Cli({"KEYS", "plain:*"}), "");
}

TEST_F(Valkey, FollowsAskDuringAMoveAndMovedAfterIt) {
  RedisCluster& cluster = SharedCluster();
  const Store store = OpenPatient(cluster.url(), "prefix={moving}");
  const Keys keys = MakeKeys(12);
  ASSERT_EQ(Put(store, MakeKeys(10), kPage), All('+', 10));

  const SlotMove move(cluster, "moving");
  move.MoveKeys(5);
  EXPECT_EQ(Get(store, keys, kPage), All('+', 10) + "--");
  EXPECT_EQ(Put(store, keys, kPage), All('+', 12));
  EXPECT_GE(move.from->Info("errorstat_ASK:count="), 14);

  move.Finish();
  EXPECT_EQ(Get(store, keys, kPage), All('+', 12));
  const int64_t redirects = CountRedirects(cluster);
  EXPECT_EQ(Get(store, keys, kPage), All('+', 12));
  EXPECT_EQ(CountRedirects(cluster), redirects);
}

// Nodes behind a load balancer give a port and no host, in the map and in redirects.
TEST_F(Valkey, ANodeWithoutAHostIsOnTheHostThatNamedIt) {
  RedisCluster& cluster = SharedCluster();
  const auto announce = [&](const char* type) {
    for (int i = 0; i < 3; ++i) {
      EXPECT_EQ(cluster.node(i).Cli({"CONFIG", "SET", "cluster-preferred-endpoint-type", type}),
                "OK");
    }
  };
  announce("unknown-endpoint");
  const int64_t redirects = CountRedirects(cluster);
  const Keys keys = MakeKeys(30);
  EXPECT_EQ(Put(OpenPatient(cluster.url(), "prefix=hostless"), keys, 100), All('+', 30));
  EXPECT_EQ(CountRedirects(cluster), redirects);

  const Store store = OpenPatient(cluster.url(), "prefix={hostless}");
  EXPECT_EQ(Put(store, keys, 100), All('+', 30));
  const SlotMove move(cluster, "hostless");
  move.MoveKeys(15);
  EXPECT_EQ(Get(store, keys, 100), All('+', 30));
  move.Finish();
  EXPECT_EQ(Get(store, keys, 100), All('+', 30));
  announce("ip");
}

TEST_F(Valkey, OneStoreOutlivesAnOutageAMovedSlotAndAFailover) {
  RedisCluster cluster;
  const Store store = OpenPatient(cluster.url(), "prefix=spread");
  const Store tagged = OpenPatient(cluster.url(), "prefix={tag}");
  const Keys keys = MakeKeys(100);
  ASSERT_EQ(Put(store, keys, 1000) + Put(tagged, keys, 1000), All('+', 200));
  const auto wait_until_whole = [&](const Store& each) {
    WaitUntil("all pages are back", [&] { return Get(each, keys, 1000) == All('+', 100); });
  };

  // For a second the nodes hang, and for another they are gone.
  for (int i = 0; i < 3; ++i) cluster.node(i).Cli({"SAVE"});
  for (const bool gone : {false, true}) {
    for (int i = 0; i < 3; ++i) gone ? cluster.node(i).Kill() : cluster.node(i).Freeze();
    for (const absl::Time end = absl::Now() + absl::Seconds(1); absl::Now() < end;) {
      const absl::Time start = absl::Now();
      const std::string found = Get(store, keys, 1000, {.timeout = absl::Milliseconds(200)});
      EXPECT_EQ(found.find_first_not_of("DU"), std::string::npos) << found;
      EXPECT_LT(absl::Now() - start, absl::Milliseconds(200) + kSlack);
      absl::SleepFor(absl::Milliseconds(20));
    }
  }
  for (int i = 0; i < 3; ++i) cluster.node(i).Restart();
  RedisServer& replica = cluster.AddNode();
  RedisServer& primary = cluster.node(0);
  ASSERT_EQ(replica.Cli({"CLUSTER", "REPLICATE", primary.Cli({"CLUSTER", "MYID"})}), "OK");
  cluster.WaitUntilUp();
  wait_until_whole(store);

  WaitUntil("the replica has the pages",
            [&] { return replica.Cli({"DBSIZE"}) == primary.Cli({"DBSIZE"}); });
  const SlotMove move(cluster, "tag");
  ASSERT_TRUE(move.from != &primary && move.to != &primary);
  move.Finish();
  EXPECT_EQ(Get(tagged, keys, 1000), All('+', 100));

  // The node that goes is the only one that the URL names.
  primary.Kill();
  const std::string found = Get(store, keys, 1000);
  EXPECT_TRUE(found.find('+') != std::string::npos && found.find('U') != std::string::npos)
      << found;
  // A node that gives an error for its map, as one that is loading does, must not be forgotten.
  const RedisServer* const others[] = {&cluster.node(1), &cluster.node(2), &replica};
  for (const RedisServer* node : others) node->Cli({"ACL", "SETUSER", "default", "-cluster|slots"});
  WaitUntil("a node has refused its map", [&] {
    Get(store, keys, 1000);
    return std::ranges::any_of(
        others, [](const RedisServer* node) { return node->Info("errorstat_NOPERM:count=") > 0; });
  });
  for (const RedisServer* node : others) node->Cli({"ACL", "SETUSER", "default", "+cluster|slots"});
  ASSERT_EQ(replica.Cli({"CLUSTER", "FAILOVER", "TAKEOVER"}), "OK");
  wait_until_whole(store);
  wait_until_whole(OpenPatient(cluster.url() + "," + replica.address(), "prefix=spread"));
}

}  // namespace
}  // namespace kvtier::test
