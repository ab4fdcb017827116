// What a transfer waits for, and what it does not.

#include <algorithm>
#include <memory>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "support/faulty_device.h"
#include "support/hold.h"
#include "transfer/rig.h"

namespace kvtier::test {
namespace {

using Order = OnEachDevice;
KVTIER_TEST_ON_EACH_DEVICE(Order);

// So small that a transfer of a few pages goes round the ring many times.
TransferEngineOptions SmallRing(CopyPath path) {
  return {.staging_bytes = 32 * kKiB, .path = path};
}

TEST_P(Order, ABackupSeesAWriteThatIsStillHeldOnTheCallersStream) {
  const Indices pages = Sequence(0, 64);
  for (CopyPath path : kForcedPaths) {
    Rig rig = Rig::Make(device(), stream(), SmallMha(1, 8), 64, SmallRing(path));
    const int64_t bytes = rig.device_pool.bytes();
    const Buffer newer = ToDevice(device(), Bytes(bytes, 0x22), stream());
    const auto* saved = reinterpret_cast<const uint8_t*>(rig.host_pool.planes()[0].base);
    for (int round = 0; round < 100; ++round) {
      rig.device.Fill(pages, 0x11);
      rig.host.Fill(pages, 0);
      const Hold hold(device(), stream(), absl::Milliseconds(round == 0 ? 50 : 2));
      ASSERT_OK(device().Copy(rig.device_pool.planes()[0].base, newer.data(), bytes, stream()));
      ASSERT_OK(Must(rig.engine.Backup(pages, pages, stream())).Await());
      ASSERT_TRUE(SameBytes(Bytes(saved, saved + bytes), Bytes(bytes, 0x22)));
    }
  }
}

TEST_P(Order, ALoadWaitsForTheLastUseOfItsDestination) {
  for (CopyPath path : kForcedPaths) {
    Rig rig = Rig::Make(device(), stream(), SmallMha(), 8, SmallRing(path));
    const Indices all = Sequence(0, 8);
    rig.host.Fill(all, 0xBB);
    const OwnedStream writer = Must(device().CreateStream());
    const std::vector<PageId> pages = Must(rig.device_pool.Allocate(8, writer));
    const Buffer filler = rig.device.Filler(0xAA);
    const Hold hold(device(), writer, absl::Milliseconds(50));
    rig.device.QueueFill(all, filler, writer);
    ASSERT_OK(rig.device_pool.Free(pages, writer));
    EXPECT_EQ(Must(rig.device_pool.Allocate(8, stream())), pages);
    ASSERT_OK(rig.Load(all, all).Await());
    EXPECT_TRUE(rig.Matches());
  }
}

TEST_P(Order, HostPagesFreedBehindALoadAreRefilledOnlyAfterIt) {
  Rig rig = Rig::Make(device(), stream(), SmallMha(), 16);
  const OwnedStream other = Must(device().CreateStream());
  const std::vector<PageId> host_pages = Must(rig.host_pool.Allocate(16, stream()));
  const Hold hold(device(), stream(), absl::Milliseconds(50));
  const Transfer load = rig.Load(Sequence(0, 8), Sequence(0, 8));
  EXPECT_TRUE(Fails(rig.host_pool.Allocate(8, other), absl::StatusCode::kResourceExhausted));
  ASSERT_OK(rig.host_pool.Free(absl::MakeSpan(host_pages).first(8), load));
  const std::vector<PageId> reused = Must(rig.host_pool.Allocate(8, other));
  ASSERT_OK(Must(rig.engine.Backup(Sequence(8, 8), reused, other)).Await());
  rig.host.CopyFrom(rig.device, Sequence(8, 8), Sequence(0, 8), IndexUnit::kPages);
  EXPECT_TRUE(rig.Matches());
}

TEST_P(Order, EachTransferUsesTheIndicesThatItWasGiven) {
  for (CopyPath path : kForcedPaths) {
    Rig rig = Rig::Make(device(), stream(), SmallMha(1, 8), 160, SmallRing(path));
    Hold hold(device(), stream());
    auto indices = std::make_unique<Indices>(32);
    for (int submission = 0; submission < 5; ++submission) {
      std::iota(indices->begin(), indices->end(), 32 * submission);
      rig.Backup(*indices, *indices);
    }
    indices.reset();
    hold.Release();
    EXPECT_TRUE(rig.Matches());
  }
}

TEST_P(Order, ATransferRunsBehindEarlierOnesInItsDirection) {
  for (CopyPath path : kForcedPaths) {
    Rig rig = Rig::Make(device(), stream(), SmallMha(1, 8), 4, SmallRing(path));
    const OwnedStream idle = Must(device().CreateStream());
    const Hold hold(device(), stream(), absl::Milliseconds(50));
    rig.Backup({0}, {3});
    ASSERT_OK(Must(rig.engine.Backup(Indices{1}, Indices{3}, idle)).Await());
    rig.host.CopyFrom(rig.device, {1}, {3}, IndexUnit::kPages);
    EXPECT_TRUE(rig.Matches());
  }
}

TEST_P(Order, LoadsAndComputePassAHeldBackup) {
  Rig rig = Rig::Make(device(), stream(), SmallMha(), 8);
  const OwnedStream other = Must(device().CreateStream());
  Hold hold(device(), stream());
  const Transfer backup = rig.Backup({0, 1}, {0, 1});
  const Transfer load = Must(rig.engine.Load(Indices{4, 5}, Indices{6, 7}, other));
  rig.device.CopyFrom(rig.host, {4, 5}, {6, 7}, IndexUnit::kPages);
  ASSERT_OK(load.Wait(other));
  ASSERT_OK(device().Synchronize(other));
  EXPECT_THAT(load.Poll(), ::testing::Optional(absl::OkStatus()));
  EXPECT_EQ(backup.Poll(), std::nullopt);
  EXPECT_TRUE(Fails(backup.Await(absl::Milliseconds(5)), absl::StatusCode::kDeadlineExceeded));
  hold.Release();
  EXPECT_OK(backup.Await(absl::Seconds(60)));
  EXPECT_TRUE(rig.Matches());
}

TEST_P(Order, TheFirstLayerCanBeUsedWhileTheLastIsHeld) {
  for (CopyPath path : kForcedPaths) {
    const FaultyDevice faulty(device());
    // Layers of 4 MiB are too large to be grouped.
    Rig rig = Rig::Make(faulty.device(), stream(), SmallMha(3, 4096), 16, {.path = path});
    const int64_t layer_bytes = rig.device_pool.bytes() / 3;
    std::optional<Hold> hold;
    int64_t queued = 0;
    faulty.SetHook([&](const CallInfo& call) {
      if (call.call == (path == CopyPath::kDirect ? Call::kCopy : Call::kMove))
        queued += call.bytes;
      if (queued > 2 * layer_bytes && !hold) hold.emplace(device(), call.stream);
      return absl::OkStatus();
    });
    const Transfer load = rig.Load(Sequence(0, 16), Sequence(0, 16));
    faulty.SetHook(nullptr);
    ASSERT_OK(load.WaitLayer(0, stream()));
    EXPECT_TRUE(
        SameBytes(Download(device(), rig.device_pool.planes()[1].base, layer_bytes / 2, stream()),
                  rig.device.Plane(1)));
    EXPECT_EQ(load.Poll(), std::nullopt);
    hold.reset();
    EXPECT_TRUE(rig.Matches());
  }
}

TEST_P(Order, TheLinkFillsThreeBuffersWhileTheFirstScatterWaits) {
  const FaultyDevice faulty(device());
  Rig rig = Rig::Make(faulty.device(), stream(), SmallMha(1, 64), 16, SmallRing(CopyPath::kStaged));
  std::optional<Hold> hold;
  Stream last_copy;
  std::vector<Event> filled;
  faulty.SetHook([&](const CallInfo& call) {
    if (call.call == Call::kCopy) last_copy = call.stream;
    if (call.call == Call::kMove) {
      filled.push_back(Must(device().Record(last_copy)));
      if (!hold) hold.emplace(device(), call.stream);
    }
    return absl::OkStatus();
  });
  rig.Load(Sequence(0, 16), Sequence(15, 16, -1));
  faulty.SetHook(nullptr);
  EXPECT_OK(filled.at(2).Await(absl::Seconds(5)));
  EXPECT_TRUE(
      Fails(filled.at(3).Await(absl::Milliseconds(5)), absl::StatusCode::kDeadlineExceeded));
  hold.reset();
  EXPECT_TRUE(rig.Matches());
}

TEST_P(Order, AScatterPassesTheOneBeforeButItsLayerWaitsForBoth) {
  const FaultyDevice faulty(device());
  // Each layer is 4 MiB, and takes two bursts.
  Rig rig = Rig::Make(faulty.device(), stream(), SmallMha(2, 4096), 16,
                      {.staging_bytes = 10 * kMiB, .path = CopyPath::kStaged});
  for (const int held : {0, 1, 2, 3}) {
    SCOPED_TRACE(held);
    std::optional<Hold> hold;
    std::vector<Event> could_start;
    faulty.SetHook([&](const CallInfo& call) {
      if (call.call != Call::kMove) return absl::OkStatus();
      if (std::ssize(could_start) == held) hold.emplace(device(), call.stream);
      could_start.push_back(Must(device().Record(call.stream)));
      return absl::OkStatus();
    });
    const Transfer load = rig.Load(Sequence(0, 16), Sequence(15, 16, -1));
    faulty.SetHook(nullptr);
    ASSERT_EQ(could_start.size(), 4);
    if (held % 2 == 0) {
      EXPECT_OK(could_start[held + 1].Await(absl::Seconds(5)));
    }
    ASSERT_OK(load.WaitLayer(held / 2, stream()));
    const Event arrived = Must(device().Record(stream()));
    EXPECT_TRUE(Fails(arrived.Await(absl::Milliseconds(100)), absl::StatusCode::kDeadlineExceeded));
    hold.reset();
    EXPECT_TRUE(rig.Matches());
  }
}

TEST_P(Order, ALayerWaitsForEveryBurstOfAPlanThatMixesPaths) {
  constexpr int64_t kPages = 272;
  constexpr int64_t kPageBytes = 8 * kKiB;
  const FaultyDevice faulty(device());
  faulty.PlanAsForAGpu();
  // One layer of a page is too short for DMA and two are not, unless they are the narrow last two.
  // So both ends go through the mapped kernel, and seven pairs between them are staged.
  std::vector<PlaneSpec> planes(36, {.page_bytes = kPageBytes, .token_rows = true});
  for (int i = 0; i < std::ssize(planes); ++i) {
    planes[i].layer = i / 2;
    if (planes[i].layer >= 16) planes[i].page_bytes /= 2;
  }
  Rig rig = Rig::Make(faulty.device(), stream(),
                      Must(KvGeometry::FromPlanes(planes, DType::kFloat16, 16)), kPages);
  const Indices host = Sequence(0, kPages);
  int64_t rotation = 0;
  for (const auto& [held_launch, layer] : {std::pair{1, 1}, {2, 3}, {8, 15}, {8, 16}, {9, 16}}) {
    SCOPED_TRACE(absl::StrCat("launch ", held_launch, ", layer ", layer));
    Indices pages = Sequence(kPages - 1, kPages, -1);
    std::rotate(pages.begin(), pages.begin() + ++rotation, pages.end());
    std::optional<Hold> hold;
    int launches = 0;
    faulty.SetHook([&, held = held_launch](const CallInfo& call) {
      if (call.call == Call::kMove && launches++ == held) hold.emplace(device(), call.stream);
      return absl::OkStatus();
    });
    const Transfer load = rig.Load(host, pages);
    faulty.SetHook(nullptr);
    ASSERT_EQ(launches, 10);
    ASSERT_OK(load.WaitLayer(layer, stream()));
    const Event arrived = Must(device().Record(stream()));
    EXPECT_TRUE(Fails(arrived.Await(absl::Milliseconds(100)), absl::StatusCode::kDeadlineExceeded));
    hold.reset();
    EXPECT_TRUE(SameBytes(Download(device(), rig.device_pool.planes()[2 * layer].base,
                                   kPages * planes[2 * layer].page_bytes, stream()),
                          rig.device.Plane(2 * layer)));
    ASSERT_OK(load.Await());
  }
  EXPECT_TRUE(rig.Matches());
  EXPECT_EQ(rig.engine.stats().load.mapped_bytes, 5 * 6 * kPages * kPageBytes);
}

TEST_P(Order, TablesAreNotOverwrittenWhileATransferStillNeedsThem) {
  // These transfers' lists go twice round the table ring.
  constexpr int64_t kCount = 100'000;
  const KvGeometry geometry =
      Must(KvGeometry::Mla({.layers = 1, .latent_dim = 1, .rope_dim = 0, .page_size = 1}));
  Rig rig = Rig::Make(device(), stream(), geometry, 10 * kCount, {.path = CopyPath::kMapped});
  std::vector<Indices> lists;
  for (int i = 0; i < 10; ++i) {
    lists.push_back(Sequence(i * kCount, kCount));
    rig.host.CopyFrom(rig.device, lists[i], lists[i], IndexUnit::kPages);
  }
  const Hold hold(device(), stream(), absl::Milliseconds(200));
  for (const Indices& list : lists) ASSERT_OK(rig.engine.Backup(list, list, stream()));
  EXPECT_TRUE(rig.Matches());
}

// An engine's loop with no wait on the host: write, back up, overwrite, load, read layer by layer.
void RunLoopWithoutHostWaits(const Device& device, CopyPath path, const KvGeometry& geometry,
                             int64_t staging_bytes) {
  const OwnedStream stream = Must(device.CreateStream());
  Rig rig = Rig::Make(device, stream, geometry, 4, {.staging_bytes = staging_bytes, .path = path});
  const int64_t plane_bytes = rig.device_pool.bytes() / std::ssize(geometry.planes());
  const Buffer read = Must(device.AllocatePinned(rig.device_pool.bytes()));
  const Buffer written = rig.device.Filler(0x11);
  const Buffer overwritten = rig.device.Filler(0x22);
  rig.device.QueueFill({0, 2}, written, stream);
  ASSERT_OK(rig.Backup(Sequence(0, 4), Sequence(3, 4, -1)).Wait(stream));
  rig.device.QueueFill(Sequence(0, 4), overwritten, stream);
  const Transfer load = rig.Load(Sequence(0, 4), Sequence(0, 4));
  for (int plane = 0; plane < std::ssize(geometry.planes()); ++plane) {
    ASSERT_OK(load.WaitLayer(geometry.planes()[plane].layer, stream));
    ASSERT_OK(device.Copy(read.data() + plane * plane_bytes, rig.device_pool.planes()[plane].base,
                          plane_bytes, stream));
  }
  ASSERT_OK(device.Synchronize(stream));
  for (int plane = 0; plane < std::ssize(geometry.planes()); ++plane) {
    const uint8_t* first = read.as<uint8_t>() + plane * plane_bytes;
    ASSERT_TRUE(SameBytes(Bytes(first, first + plane_bytes), rig.device.Plane(plane)))
        << "plane " << plane;
  }
}

TEST(SeededOrder, NoAllowedOrderOfTheStreamsGivesAWrongByte) {
  for (int seed = 0; seed < 90; ++seed) {
    SCOPED_TRACE(seed);
    ASSERT_NO_FATAL_FAILURE(
        RunLoopWithoutHostWaits(SeededDevice(seed), kForcedPaths[seed % 3], SmallMha(), 32 * kKiB));
  }
  // Here each layer is a group with a wait of its own, and takes several bursts.
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    ASSERT_NO_FATAL_FAILURE(RunLoopWithoutHostWaits(SeededDevice(seed), kForcedPaths[seed % 3],
                                                    SmallMha(2, 16384), 8 * kMiB));
  }
}

}  // namespace
}  // namespace kvtier::test
