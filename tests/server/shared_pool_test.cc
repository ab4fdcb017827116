// Transfers between a device and a server's pool.

#include <signal.h>

#include "absl/strings/match.h"
#include "kvtier/kv_cache.h"
#include "kvtier/stores.h"
#include "server/child_process.h"
#include "server/shard.h"
#include "support/hold.h"

namespace kvtier::test {
namespace {

using Code = absl::StatusCode;

// By a mapping or by a descriptor.
bool KeepsAServersMemory() {
  std::string all = ReadFile("/proc/self/maps");
  for (const auto& link : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    all += std::filesystem::read_symlink(link, closed);
  }
  return absl::StrContains(all, "memfd:kvtier");
}

class SharedPool : public OnEachDevice {
 protected:
  void Serve(int64_t pages) { server_.emplace(socket_, pages * 2 * Shard::kBytes); }
  HostCache Connect() const {
    return Must(HostCache::Connect(socket_, {2 * Shard::kBytes}, {.timeout = kPatient}));
  }

  const TempDirectory directory_;
  const std::string socket_ = directory_ / "socket";
  std::optional<ServerProcess> server_;
};

TEST_P(SharedPool, OneProcessBacksUpAndIsKilledAndAnotherLoadsBitForBit) {
  Serve(2 * Shard::kPages);
  ChildProcess worker("kvtier-server-worker",
                      {socket_, device().is_cuda() ? device().name() : "cpu"});
  ASSERT_EQ(worker.ReadLine(), "published");
  const HostCache cache = Connect();
  ASSERT_EQ(HeldPages(cache), Shard::kPages);
  const std::vector<HostPageId> ids = Must(cache.Hold(Topic(1, Shard::kPages)));
  ASSERT_EQ(ids.size(), Shard::kPages);

  // The pages that it was writing are taken as soon as they can be had.
  kill(worker.pid(), SIGKILL);
  for (const absl::Time end = absl::Now() + kPatient;
       Write(cache, Topic(3, Shard::kPages)).unplaced > 0;) {
    ASSERT_LT(absl::Now(), end);
  }
  for (const CopyPath path : {CopyPath::kDirect, CopyPath::kStaged, CopyPath::kMapped}) {
    for (const int rank : {0, 1}) {
      const Shard shard(device(), cache, rank, path);
      ASSERT_OK(Must(shard.Load(ids)).Await());
      EXPECT_TRUE(SameBytes(shard.Read(), Shard::Content(rank)));
    }
  }
  EXPECT_EQ(Read(cache, Topic(2, Shard::kPages)), 0);
  EXPECT_EQ(Read(cache, Topic(3, Shard::kPages)), Shard::kPages);
}

TEST_P(SharedPool, AShardLiesAtItsOffsetInEachPage) {
  Serve(Shard::kPages);
  const HostCache cache = Connect();
  const Shard shard(device(), cache, 1);
  shard.Fill(7);
  const HostReservation fresh = Must(cache.Reserve(Topic(1, Shard::kPages)));
  ASSERT_OK(Must(shard.Backup(fresh.pages)).Await());
  constexpr int kPlanes = 8;
  constexpr int64_t kPlaneBytes = Shard::kBytes / kPlanes;
  const Bytes content = Shard::Content(7);
  for (int i = 0; i < Shard::kPages; ++i) {
    Bytes expected(Shard::kBytes);
    for (int plane = 0; plane < kPlanes; ++plane) {
      const auto from = content.begin() + (plane * Shard::kPages + shard.pages()[i]) * kPlaneBytes;
      expected.insert(expected.end(), from, from + kPlaneBytes);
    }
    EXPECT_TRUE(SameBytes(BytesIn(cache, fresh.pages[i]), expected));
  }

  // A slot's id follows from its page's.
  const std::vector<int64_t> device_slots = {3 * 16 + 5};
  const std::vector<int64_t> host_slots = {fresh.pages[Shard::kPages - 1 - 3] * 16 + 5};
  shard.Fill(8);
  ASSERT_OK(Must(shard.engine().Load(host_slots, device_slots, shard.stream(), IndexUnit::kSlots))
                .Await());
  Bytes expected = Shard::Content(8);
  for (int plane = 0; plane < kPlanes; ++plane) {
    const int64_t row = ((plane * Shard::kPages + 3) * 16 + 5) * kPlaneBytes / 16;
    std::copy_n(content.begin() + row, kPlaneBytes / 16, expected.begin() + row);
  }
  EXPECT_TRUE(SameBytes(shard.Read(), expected));
}

TEST_P(SharedPool, ALoadOutlivesItsServerAndTheEngineGoesOnWithTheNext) {
  if (is_seeded()) GTEST_SKIP() << "it runs nothing unless somebody waits";
  Serve(Shard::kPages);
  const HostCache cache = Connect();
  const Shard shard(device(), cache, 0);
  const PageKeys keys = Topic(1, Shard::kPages);
  shard.Fill(1);
  const std::vector<HostPageId> old_ids = Must(cache.Reserve(keys)).pages;
  ASSERT_OK(Must(shard.Backup(old_ids)).Await());
  ASSERT_OK(cache.Publish(keys));
  ASSERT_EQ(Must(cache.Hold(keys)), old_ids);
  shard.Fill(2);

  Hold hold(device(), shard.stream(), kPatient);
  const Transfer load = Must(shard.Load(old_ids));
  server_->End(SIGKILL);
  const std::vector<HostPageId> none;
  ASSERT_TRUE(Eventually([&] { return !shard.engine().Load(none, none, stream()).ok(); }));
  EXPECT_TRUE(Fails(shard.Load(old_ids), Code::kUnavailable, {socket_, "has gone"}));
  EXPECT_TRUE(KeepsAServersMemory());
  hold.Release();
  ASSERT_OK(load.Await());
  EXPECT_TRUE(SameBytes(shard.Read(), Shard::Content(1)));
  EXPECT_TRUE(Eventually([] { return !KeepsAServersMemory(); }));
  ASSERT_OK(cache.Release(keys));

  // The next is larger, and the pages that are used lie past the end of the first.
  Serve(3 * Shard::kPages);
  ASSERT_TRUE(Eventually([&] { return shard.engine().Load(none, none, stream()).ok(); }));
  EXPECT_TRUE(Fails(shard.Load(old_ids), Code::kUnavailable, {"host[0]", "has gone"}));
  ASSERT_EQ(Must(cache.Reserve(Topic(2, 2 * Shard::kPages))).unplaced, 0);
  const std::vector<HostPageId> ids = Must(cache.Reserve(keys)).pages;
  shard.Fill(3);
  ASSERT_OK(Must(shard.Backup(ids)).Await());
  const Shard other(device(), cache, 0);
  ASSERT_OK(Must(other.Load(ids)).Await());
  EXPECT_TRUE(SameBytes(other.Read(), Shard::Content(3)));
}

TEST_P(SharedPool, PagesThatAreKeptPinnedCanBeLoadedAfterTheirServerHasDied) {
  if (is_seeded()) GTEST_SKIP() << "it runs nothing unless somebody waits";
  Serve(Shard::kPages);
  const HostCache cache = Connect();
  const Shard shard(device(), cache, 0);
  const HostPool& pool = shard.engine().host_pool();
  const PageKeys keys = Topic(1, Shard::kPages);
  shard.Fill(1);
  const std::vector<HostPageId> old_ids = Must(cache.Reserve(keys)).pages;
  ASSERT_OK(Must(shard.Backup(old_ids)).Await());
  ASSERT_OK(cache.Publish(keys));
  ASSERT_EQ(Must(cache.Hold(keys)), old_ids);
  std::shared_ptr<void> pin = Must(pool.KeepPinned(old_ids));
  shard.Fill(2);

  // No further pin is given, or overlapping ones could keep the memory for ever.
  server_->End(SIGKILL);
  ASSERT_TRUE(Eventually([&] { return !pool.KeepPinned(old_ids).ok(); }));
  EXPECT_TRUE(Fails(pool.KeepPinned(old_ids), Code::kUnavailable, {socket_, "has gone"}));
  Serve(Shard::kPages);
  ASSERT_TRUE(Eventually([&] { return cache.connected(); }));
  const std::vector<HostPageId> ids = Must(cache.Reserve(Topic(2, Shard::kPages))).pages;
  EXPECT_TRUE(Fails(pool.KeepPinned(ids), Code::kUnavailable));
  EXPECT_TRUE(Fails(shard.Backup(ids), Code::kUnavailable, {"host[0]"}));

  Hold hold(device(), shard.stream(), kPatient);
  const Transfer load = Must(shard.Load(old_ids));
  pin.reset();
  hold.Release();
  ASSERT_OK(load.Await());
  EXPECT_TRUE(SameBytes(shard.Read(), Shard::Content(1)));
  ASSERT_TRUE(Eventually([&] { return pool.KeepPinned(ids).ok(); }));
  EXPECT_TRUE(Fails(pool.KeepPinned(old_ids), Code::kUnavailable, {"ids[0]", "has gone"}));
}

TEST_P(SharedPool, APinMayOutliveItsPoolAndNeedsAServersPages) {
  Serve(Shard::kPages);
  std::shared_ptr<void> pin;
  {
    const HostCache cache = Connect();
    const Shard shard(device(), cache, 0);
    const HostPool& pool = shard.engine().host_pool();
    const std::vector<HostPageId> ids = Must(cache.Reserve(Topic(1, 1))).pages;
    pin = Must(pool.KeepPinned(ids));
    EXPECT_TRUE(IsInvalid(pool.KeepPinned({ids[0], kNoHostPage}), {"ids[1] is -1"}));
    const HostPool own = Must(HostPool::Create(shard.engine().device_pool(), {.pages = 1}));
    EXPECT_TRUE(Fails(own.KeepPinned({0}), Code::kFailedPrecondition, {"no server's"}));
  }
  EXPECT_TRUE(Eventually([] { return !KeepsAServersMemory(); }));
}

TEST_P(SharedPool, AServerIsAStoreForGroupsWithPagesOfDifferentSizes) {
  Serve(64);
  const auto pages_of = [](int layers) {
    return Must(
        KvGeometry::Mha({.layers = layers, .kv_heads = 1, .head_dim = 64, .page_size = 16}));
  };
  const ModelGeometry model =
      Must(ModelGeometry::Create({{pages_of(1)}, {pages_of(3), GroupKind::kWindow, 32}}));
  const std::vector<Token> tokens(100, 7);
  for (const int64_t expected : {0, 96}) {
    std::vector<GroupPools> pools;
    for (const LayerGroup& group : model.groups()) {
      const DevicePool pool = Must(DevicePool::Create(device(), group.geometry, {.pages = 8}));
      pools.push_back({pool, Must(HostPool::Create(pool, {.pages = 16}))});
    }
    const KvCache cache = Must(KvCache::Create(
        model, pools,
        {.identity = {.model = "m"},
         .transfer = {.staging_bytes = kMiB},
         .storage = {.store = Must(OpenStore("kvtier://" + socket_)), .timeout = kPatient}}));
    const Sequence sequence =
        Must(cache.Begin(Must(Must(cache.StartPrefetch(tokens)).Take(kPatient))));
    EXPECT_EQ(sequence.hit().storage_tokens, expected);
    ASSERT_OK(Must(cache.Prepare({{sequence, 100 - expected}}, stream())).Commit(stream()));
    EXPECT_OK(cache.Flush(kPatient));
  }
}

TEST_P(SharedPool, WhatOnlyAPrivatePoolCanDoIsRefused) {
  Serve(Shard::kPages);
  const HostCache cache = Connect();
  const Shard shard(device(), cache, 0);
  const TransferEngine& engine = shard.engine();
  EXPECT_TRUE(IsInvalid(HostPool::Attach(engine.device_pool(), cache, Shard::kBytes + 1),
                        {"offset is 65537", "131072"}));
  EXPECT_TRUE(Fails(engine.host_pool().Allocate(1, stream()), Code::kFailedPrecondition));
  EXPECT_TRUE(IsInvalid(KvCache::Create(engine.device_pool(), engine.host_pool()), {"kvtier:///"}));
  const std::vector<int64_t> zero = {0};
  EXPECT_TRUE(IsInvalid(engine.Load(zero, zero, stream()), {"host[0] is 0"}));
  const Buffer list = ToDevice(device(), zero, stream());
  EXPECT_TRUE(IsInvalid(engine.Load(IndexList::OnDevice(list.as<int64_t>(), 1), zero, stream()),
                        {"in host memory"}));
  const HostPageId id = Must(cache.Reserve(Topic(1, 1))).pages[0];
  EXPECT_TRUE(IsInvalid(engine.Backup(std::vector{0, 1}, std::vector{id, id}, stream()),
                        {absl::StrCat("host[1] is ", id), "twice"}));
}

KVTIER_TEST_ON_EACH_DEVICE(SharedPool);

}  // namespace
}  // namespace kvtier::test
