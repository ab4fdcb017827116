// How a server divides its memory, and what it refuses at its start.

#include <sys/socket.h>
#include <sys/un.h>

#include "server/server_support.h"

namespace kvtier::test {
namespace {

using Code = absl::StatusCode;
using Pools = WithServer;

TEST_F(Pools, AnEngineGetsItsPoolsInProportionAndTheyDoNotOverlap) {
  Start(400);
  const std::vector<HostCache> caches = Must(HostCache::ConnectAll(
      socket_, {{kPageBytes, 16, 2}, {2 * kPageBytes, 16, 1}, {kPageBytes, 16, 1}},
      {.timeout = kPatient}));
  EXPECT_EQ(caches[0].stats().pages, 300);
  EXPECT_EQ(caches[1].stats().pages, 50);
  EXPECT_EQ(caches[0].attachment(), caches[1].attachment());
  Write(caches[0], Topic(1, 300));
  Write(caches[1], Topic(2, 50));
  EXPECT_EQ(Read(caches[2], Topic(1, 300)), 300);
  EXPECT_EQ(Read(caches[1], Topic(2, 50)), 50);
  const HostPageId foreign = Must(caches[1].Hold(Topic(2, 1)))[0];
  EXPECT_TRUE(Fails(caches[0].Page(foreign), Code::kUnavailable, {"another pool"}));
}

TEST_F(Pools, NoRoomIsAnErrorAtTheStartThatChangesNothing) {
  Start(100, {.engine_share = 0.6});
  const HostCache first = Connect();
  EXPECT_EQ(first.stats().pages, 60);
  EXPECT_TRUE(Fails(HostCache::ConnectAll(socket_, {{512}, {50 * kPageBytes}}),
                    Code::kResourceExhausted, {"204800", "409600", "4096-byte pages", "1 engine"}));
  EXPECT_TRUE(Fails(HostCache::ConnectAll(socket_, {{kPageBytes}, {512}}), Code::kResourceExhausted,
                    {"share leaves 0"}));
  EXPECT_EQ(Status().spare_bytes, 40 * kPageBytes);
  EXPECT_EQ(Must(HostCache::Connect(socket_, {2 * kPageBytes})).stats().pages, 20);
}

TEST_F(Pools, APoolOutlivesItsEnginesUntilItHasBeenIdleAndItsRoomIsNeeded) {
  const auto unused = [&] { return Status().engines.empty(); };
  Start(100);
  Write(Connect(), Topic(1, 10));
  ASSERT_TRUE(Eventually(unused));
  EXPECT_TRUE(Fails(HostCache::Connect(socket_, {512}), Code::kResourceExhausted,
                    {"Restart kvtier serve", "idle for 30m"}));
  EXPECT_EQ(Read(Connect(), Topic(1, 10)), 10);

  Start(100, {.engine_share = 0.5, .idle_time = absl::ZeroDuration()});
  Write(Connect(), Topic(1, 10));
  ASSERT_TRUE(Eventually(unused));
  const HostCache beside = Must(HostCache::Connect(socket_, {512}));
  std::optional<HostCache> again = Connect();
  EXPECT_EQ(Read(*again, Topic(1, 10)), 10);
  EXPECT_TRUE(Fails(HostCache::Connect(socket_, {1024}), Code::kResourceExhausted));
  again.reset();
  ASSERT_TRUE(Eventually([&] { return Status().engines.size() == 1; }));
  EXPECT_EQ(Must(HostCache::Connect(socket_, {1024})).stats().pages, 200);
  EXPECT_EQ(Status().pools.size(), 2);
}

TEST_F(Pools, BadOptionsAreRefusedAndLeaveNoSocket) {
  const auto start = [&](HostCacheServerOptions options) {
    options.socket = socket_;
    if (options.bytes == 0) options.bytes = kMiB;
    return HostCacheServer::Start(options);
  };
  EXPECT_TRUE(IsInvalid(start({.bytes = -1}), {"size", "-1"}));
  EXPECT_TRUE(IsInvalid(start({.engine_share = 1.5}), {"engine share is 1.5"}));
  EXPECT_TRUE(IsInvalid(start({.hold_share = 0}), {"hold share is 0"}));
  EXPECT_TRUE(IsInvalid(start({.group = "no such group"}), {"no such group"}));
  EXPECT_TRUE(IsInvalid(start({.numa_node = 1000}), {"NUMA node is 1000"}));
  EXPECT_TRUE(IsInvalid(start({.stores = {"kvtier://" + socket_}}), {"another server"}));
  EXPECT_TRUE(Fails(start({.bytes = int64_t{1} << 50}), Code::kResourceExhausted,
                    {"1048576.00 GiB", "available of"}));
  EXPECT_FALSE(std::filesystem::exists(socket_));

  sockaddr_un address = {.sun_family = AF_UNIX};
  socket_.copy(address.sun_path, socket_.size());
  const int another_programs = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  ASSERT_EQ(bind(another_programs, reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
  EXPECT_TRUE(Fails(start({}), Code::kAlreadyExists, {socket_}));
  close(another_programs);
  ASSERT_TRUE(std::filesystem::remove(socket_));
  WriteFile(socket_, "precious");
  EXPECT_TRUE(Fails(start({}), Code::kFailedPrecondition, {"not a socket"}));
  EXPECT_EQ(ReadFile(socket_), "precious");
}

}  // namespace
}  // namespace kvtier::test
