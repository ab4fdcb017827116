// A server that dies, hangs or comes back, as its clients see it.

#include <signal.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "server/child_process.h"
#include "server/server_support.h"

namespace kvtier::test {
namespace {

using ::testing::IsEmpty;
using ::testing::SizeIs;

class Outage : public WithServer {
 protected:
  void Serve() { process_.emplace(socket_, 16 * kPageBytes); }
  void Replace(const HostCache& cache) {
    process_->End(SIGKILL);
    ASSERT_TRUE(Eventually([&] { return !cache.connected(); }));
    Serve();
    ASSERT_TRUE(Eventually([&] { return cache.connected(); }));
  }

  std::optional<ServerProcess> process_;
};

TEST_F(Outage, WithoutAServerEveryCallIsAMiss) {
  Serve();
  const HostCache cache = Connect({.timeout = kPatient, .max_events = 100});
  const PageKeys keys = Topic(1, 4);
  Write(cache, keys);
  const std::vector<HostPageId> ids = Must(cache.Hold(keys));
  const std::shared_ptr<std::byte> page = Must(cache.Page(ids[0]));
  const HostReservation fresh = Must(cache.Reserve(Topic(2, 4)));
  process_->End(SIGKILL);

  EXPECT_EQ(Must(cache.Lookup(keys)), 0);
  EXPECT_FALSE(cache.connected());
  EXPECT_THAT(Must(cache.Hold(keys)), IsEmpty());
  EXPECT_EQ(Must(cache.HoldEach(keys)), std::vector(4, kNoHostPage));
  EXPECT_EQ(Must(cache.LookupEach(keys)), std::vector(4, false));
  EXPECT_EQ(Must(cache.Reserve(Topic(3, 5))).unplaced, 5);
  EXPECT_EQ(Must(cache.Lease("lease", keys, absl::Seconds(1))), 0);
  EXPECT_TRUE(Must(cache.StartFetch(keys)).done());
  EXPECT_OK(cache.Touch(keys));
  EXPECT_OK(cache.Publish(fresh.keys));
  EXPECT_OK(cache.Release(keys));
  EXPECT_TRUE(IsInvalid(cache.Release(keys), {"not held"}));
  EXPECT_TRUE(Eventually([&] { return cache.TakeEvents().lost == 1; }));
  EXPECT_EQ(std::memcmp(page.get(), ContentOf(keys[0], kPageBytes).data(), kPageBytes), 0);
}

TEST_F(Outage, AJobFromBeforeEndsNothingOnTheNextServer) {
  Serve();
  const HostCache cache = Connect();
  const PageKeys read = Topic(1, 4);
  const PageKeys written = Topic(2, 4);
  Write(cache, read);
  const std::vector<HostPageId> old_ids = Must(cache.Hold(read));
  ASSERT_THAT(Must(cache.Reserve(written)).keys, SizeIs(4));
  Replace(cache);
  EXPECT_TRUE(Fails(cache.Page(old_ids[0]), absl::StatusCode::kUnavailable, {"has gone"}));

  Write(cache, read);
  ASSERT_THAT(Must(cache.Hold(read)), SizeIs(4));
  ASSERT_OK(cache.Release(read));
  EXPECT_EQ(HeldPages(cache), 4);
  ASSERT_OK(cache.Release(read));
  EXPECT_EQ(HeldPages(cache), 0);

  EXPECT_EQ(Must(cache.Reserve(written)).unplaced, 4);
  const HostCache other = Connect();
  ASSERT_THAT(Must(other.Reserve(written)).keys, SizeIs(4));
  ASSERT_OK(cache.Publish(written));
  EXPECT_EQ(Read(cache, written), 0);
  ASSERT_OK(other.Abandon(written));
  Write(cache, written);
  EXPECT_EQ(Read(cache, written), 4);
}

TEST_F(Outage, WhatASilentServerServesLateIsGivenBack) {
  Serve();
  const HostCache patient = Connect();
  Write(patient, Topic(1, 4));
  const HostCache cache = Connect({.timeout = absl::Milliseconds(500)});
  // The last is too long for the socket's buffer.
  const std::function<bool()> misses[] = {
      [&] { return Must(cache.Hold(Topic(1, 4))).empty(); },
      [&] { return Must(cache.Reserve(Topic(9, 4))).keys.empty(); },
      [&] { return Must(cache.Hold(Topic(1, 100'000))).empty(); }};
  int topic = 2;
  for (const std::function<bool()>& miss : misses) {
    const PageKeys keys = Topic(topic++, 2);
    Fill(cache, Must(cache.Reserve(keys)));
    ASSERT_THAT(Must(cache.Hold(Topic(1, 1))), SizeIs(1));
    process_->Pause();
    EXPECT_TRUE(miss());
    EXPECT_FALSE(cache.connected());
    EXPECT_OK(cache.Publish(keys));
    EXPECT_OK(cache.Release(Topic(1, 1)));
    process_->Resume();
    ASSERT_TRUE(Eventually([&] { return cache.connected(); }));
    EXPECT_EQ(HeldPages(patient), 0);
    EXPECT_EQ(Read(patient, keys), 2);
  }
}

TEST_F(Outage, AConnectionThatBreaksOnALiveServerLosesNothingAndLeaksNothing) {
  Serve();
  const HostCache cache = Connect();
  const HostReservation fresh = Must(cache.Reserve(Topic(1, 16)));
  // Out of reach for now, so that it cannot attach again.
  std::filesystem::rename(socket_, directory_ / "moved");
  for (int fd = 0; fd < 1024; ++fd) {
    sockaddr_un peer{};
    socklen_t size = sizeof peer;
    if (getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
        peer.sun_path == socket_) {
      shutdown(fd, SHUT_RDWR);
    }
  }
  ASSERT_TRUE(Eventually([&] { return !cache.connected(); }));
  const HostCache other =
      Must(HostCache::Connect(directory_ / "moved", {kPageBytes}, {.timeout = kPatient}));
  absl::SleepFor(absl::Milliseconds(100));
  EXPECT_EQ(Must(other.Reserve(Topic(2, 1))).unplaced, 1);
  ASSERT_OK(cache.Abandon(Topic(1, 16, 8)));

  std::filesystem::rename(directory_ / "moved", socket_);
  ASSERT_TRUE(Eventually([&] { return cache.connected(); }));
  EXPECT_EQ(HeldPages(other), 8);
  Fill(cache, {Topic(1, 8), fresh.pages});
  ASSERT_OK(cache.Publish(Topic(1, 8)));
  EXPECT_EQ(Read(other, Topic(1, 16)), 8);
  EXPECT_EQ(HeldPages(other), 0);
}

TEST_F(Outage, APrivateServerIsSharedByItsAttachmentAndEndsWithIt) {
  const std::string program =
      std::filesystem::read_symlink("/proc/self/exe").parent_path() / "kvtier";
  const PrivateServer own = {16 * kPageBytes, {Disk()}, EvictionPolicy::kLru, program};
  const auto connect = [&](const PrivateServer& server) {
    return HostCache::Connect(server, {kPageBytes}, {directory_.path(), kPatient});
  };
  std::optional<HostCache> first = Must(connect(own));
  std::optional<HostCache> second = Must(connect(own));
  const std::string socket = first->socket();
  Write(*first, Topic(1, 16));
  first.reset();
  EXPECT_EQ(Read(*second, Topic(1, 16)), 16);
  second.reset();
  ASSERT_TRUE(Eventually([&] { return !std::filesystem::exists(socket); }));

  first = Must(connect(own));
  ASSERT_OK(Must(first->StartFetch(Topic(1, 16))).Await());
  EXPECT_EQ(Read(*first, Topic(1, 16)), 16);
  first.reset();
  ASSERT_TRUE(Eventually([&] { return !std::filesystem::exists(socket); }));

  EXPECT_TRUE(IsInvalid(connect({kMiB, {"file://relative"}, {}, program}), {"absolute path"}));
  EXPECT_TRUE(Fails(connect({kMiB, {}, {}, directory_ / "none"}),
                    absl::StatusCode::kFailedPrecondition, {directory_ / "none"}));
}

}  // namespace
}  // namespace kvtier::test
