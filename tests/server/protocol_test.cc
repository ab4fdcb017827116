// Clients that speak the protocol themselves, and badly.

#include <fcntl.h>
#include <sys/socket.h>

#include <thread>

#include "server/client/ask.h"
#include "server/server_support.h"
#include "server/service/listener.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace kvtier::test {
namespace {

using internal::Connection;
using internal::Descriptor;
using internal::RequestFor;
using internal::Verb;
using internal::WireReply;
using internal::WireRequest;
using Code = absl::StatusCode;

absl::Time Ample() { return absl::Now() + kPatient; }

class Protocol : public WithServer {
 protected:
  struct Raw {
    Connection connection;
    Descriptor token;

    WireReply Call(const WireRequest& request) {
      Must(internal::Send(connection, request, Ample()));
      return Must(internal::ParseReply(Must(connection.Receive(Ample()))));
    }
  };

  void SetUp() override { Start(16); }

  // With no pidfd, as on a kernel that has none.
  absl::StatusOr<Raw> Join(const std::string& attachment, bool again = false) const {
    WireRequest request = RequestFor(Verb::kJoin);
    request.join = std::make_unique<internal::wire::JoinT>();
    request.join->attachment = attachment;
    request.join->pools.emplace_back(kPageBytes, 16, 1);
    request.join->again = again;
    internal::Opening opening = Must(internal::OpenWith(socket_, request, Ample()));
    if (opening.reply.code != 0) return internal::StatusOf(opening.reply);
    Descriptor token = opening.connection.TakeDescriptor();
    return Raw{std::move(opening.connection), std::move(token)};
  }
};

TEST_F(Protocol, NoClientCanEndWhatAnotherHasOrResizeTheMemory) {
  const HostCache cache = Connect();
  Write(cache, Topic(1, 4));
  ASSERT_EQ(Must(cache.Hold(Topic(1, 4))).size(), 4);
  const HostReservation fresh = Must(cache.Reserve(Topic(2, 4)));
  Raw raw = Must(Join("other"));
  for (const Verb verb : {Verb::kRelease, Verb::kPublish, Verb::kAbandon}) {
    for (const int32_t entry : {-1, 0, 3, 4, 7, 8, 16, INT32_MAX, INT32_MIN}) {
      WireRequest request = RequestFor(verb);
      request.entries = {entry};
      EXPECT_TRUE(IsInvalid(internal::StatusOf(raw.Call(request)), {"by this attachment"}));
    }
  }
  EXPECT_TRUE(Fails(internal::StatusOf(raw.Call(RequestFor(static_cast<Verb>(200)))),
                    Code::kUnimplemented, {"verb 200"}));

  ASSERT_OK(internal::StatusOf(raw.Call(RequestFor(Verb::kMap))));
  const Descriptor memory = raw.connection.TakeDescriptor();
  ASSERT_EQ(lseek(memory.fd(), 0, SEEK_END), 16 * kPageBytes);
  EXPECT_NE(ftruncate(memory.fd(), 0), 0);
  EXPECT_NE(ftruncate(memory.fd(), kGiB), 0);
  EXPECT_NE(fcntl(memory.fd(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE), 0);

  EXPECT_EQ(HeldPages(cache), 8);
  EXPECT_EQ(Read(cache, Topic(1, 4)), 4);
  EXPECT_EQ(Read(cache, fresh.keys), 0);
}

TEST_F(Protocol, CutOversizedAndRandomMessagesHarmOnlyTheirSender) {
  const HostCache cache = Connect();
  Write(cache, Topic(1, 16));
  Raw cut = Must(Join("cut"));
  const uint64_t lengths[] = {1000, uint64_t{1} << 40};
  ASSERT_EQ(send(cut.connection.fd(), lengths, 12, 0), 12);

  Raw oversized = Must(Join("oversized"));
  ASSERT_EQ(send(oversized.connection.fd(), &lengths[1], 8, 0), 8);
  EXPECT_TRUE(Fails(oversized.connection.Receive(Ample()), Code::kUnavailable));

  Raw random = Must(Join("random"));
  for (int size = 0; size < 200; ++size) {
    ASSERT_OK(random.connection.Send({RandomBytes(size, size)}, Ample()));
    EXPECT_TRUE(IsInvalid(
        internal::StatusOf(Must(internal::ParseReply(Must(random.connection.Receive(Ample()))))),
        {"malformed"}));
  }
  Connection stranger = Must(Connection::Dial(socket_, kMiB));
  ASSERT_OK(stranger.Send({RandomBytes(8, 1)}, Ample()));
  EXPECT_TRUE(Fails(stranger.Receive(Ample()), Code::kUnavailable));
  EXPECT_EQ(Read(cache, Topic(1, 16)), 16);
}

TEST_F(Protocol, AnotherVersionIsToldThisOneAndNamesBoth) {
  for (const uint8_t version : {0, 2}) {
    const Bytes greeting = {'k', 'v', 't', 'i', 'e', 'r', version, 0};
    Connection client = Must(Connection::Dial(socket_, kMiB));
    ASSERT_OK(client.Send({greeting}, Ample()));
    EXPECT_EQ(Must(internal::ReceiveGreeting(client, Ample())), 1);
    EXPECT_TRUE(Fails(client.Receive(Ample()), Code::kUnavailable));

    const auto listener = Must(internal::Listener::Open(directory_ / "other", ""));
    const std::jthread other_server([&] {
      pollfd wait = {listener->fd(), POLLIN, 0};
      internal::Poll({&wait, 1}, Ample());
      Connection server(Descriptor(accept(listener->fd(), nullptr, nullptr)), kMiB);
      Must(server.Receive(Ample()));
      Must(server.Send({greeting}, Ample()));
    });
    EXPECT_TRUE(Fails(HostCache::Connect(directory_ / "other", {1}), Code::kFailedPrecondition,
                      {absl::StrCat("speaks version ", version), "this client version 1"}));
  }
}

TEST_F(Protocol, WithoutAPidfdPagesAreLetGoAWhileAfterTheTokenCloses) {
  const HostCache cache = Connect();
  std::optional<Raw> raw = Must(Join("engine"));
  ASSERT_EQ(raw->Call(RequestFor(Verb::kReserve, Topic(1, 16))).entries.size(), 16);
  const absl::Time before = absl::Now();
  raw.reset();
  ASSERT_TRUE(Eventually([&] { return HeldPages(cache) == 0; }));
  EXPECT_GE(absl::Now() - before, absl::Seconds(3));
}

TEST_F(Protocol, AWorkerThatComesBackToAnEngineThatEndedWithPagesIsRefused) {
  ASSERT_EQ(Must(Connect({"engine", kPatient}).Reserve(Topic(1, 4))).unplaced, 0);
  ASSERT_TRUE(Eventually([&] { return Status().engines.empty(); }));
  // It may have been given those ids. A new engine has none.
  EXPECT_TRUE(Fails(Join("engine", /*again=*/true), Code::kFailedPrecondition, {"have ended"}));
  EXPECT_OK(Join("engine"));
}

TEST(ServerFuzzer, SeededInputBreaksNothing) {
  for (int seed = 0; seed < 150; ++seed) {
    const Bytes input = RandomBytes(8 * kKiB, seed);
    ASSERT_EQ(LLVMFuzzerTestOneInput(input.data(), input.size()), 0);
  }
}

}  // namespace
}  // namespace kvtier::test
