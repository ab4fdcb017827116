// The bytes that transfers move, for every shape, layout, kind of list and path.

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "host_pool/host_pool_state.h"
#include "transfer/rig.h"

namespace kvtier::test {
namespace {

constexpr bool kOnDevice = true;

class Copies : public OnEachDevice {
 protected:
  PlacedList Place(const Indices& values, bool on_device, bool int32 = false) {
    return {device(), stream(), values, on_device, int32};
  }

  void LoadOneLayerACall(Rig& rig, const TransferEngine& engine, const Indices& from,
                         const Indices& to) {
    const PlacedList host_list = Place(from, kOnDevice);
    const PlacedList device_list = Place(to, kOnDevice);
    for (int layer = 0; layer < 2; ++layer) {
      Must(engine.LoadLayers(host_list, device_list, {layer, layer + 1}, stream(), kSlots));
    }
    rig.device.CopyFrom(rig.host, from, to, kSlots);
    EXPECT_TRUE(rig.Matches());
  }
};
KVTIER_TEST_ON_EACH_DEVICE(Copies);

template <typename Test>
void ForEachShapeAndLayout(Test test) {
  for (int page_size : {16, 1}) {
    std::vector<KvGeometry> geometries;
    for (int row : {72, 128, 256, 512, 1024}) geometries.push_back(SmallMha(2, row, page_size));
    for (int latent : {8, 512}) {
      geometries.push_back(
          Must(KvGeometry::Mla({.layers = 2, .latent_dim = latent, .page_size = page_size})));
    }
    for (const KvGeometry& geometry : geometries) {
      for (HostLayout layout : kHostLayouts) {
        SCOPED_TRACE(geometry.ToString() + " in " + HostLayoutName(layout));
        test(geometry, layout);
      }
    }
  }
}

TEST_P(Copies, ADroppedBackupEndsAndLoadsBackLayerByLayer) {
  ForEachShapeAndLayout([&](const KvGeometry& geometry, HostLayout layout) {
    Rig rig = Rig::Make(device(), stream(), geometry, 8, {.staging_bytes = kMiB}, layout);
    const Indices from = SlotsOf({1, 2, 3}, geometry.page_size());
    const Indices saved = SlotsOf({0, 1, 2}, geometry.page_size());
    for (bool host_list_on_device : {true, false}) {
      rig.host.Fill(Sequence(0, 8), 0x5A);
      const PlacedList device_list = Place(from, kOnDevice);
      const PlacedList host_list = Place(saved, host_list_on_device);
      ASSERT_OK(rig.engine.Backup(device_list, host_list, stream(), kSlots));
      rig.host.CopyFrom(rig.device, from, saved, kSlots);
      EXPECT_TRUE(rig.Matches());
    }
    rig.device.Fill(Sequence(0, 8), 0);
    LoadOneLayerACall(rig, rig.engine, saved, SlotsOf({4, 5, 6}, geometry.page_size()));
  });
}

TEST_P(Copies, StagedBackupsAroundTheRingsSizeLeaveTheirNeighboursAlone) {
  ForEachShapeAndLayout([&](const KvGeometry& geometry, HostLayout layout) {
    Rig rig = Rig::Make(device(), stream(), geometry, 131, {}, layout);
    const TransferEngine staged = Must(TransferEngine::Create(
        rig.device_pool, rig.host_pool,
        {.staging_bytes = 64 * geometry.page_bytes(), .path = CopyPath::kStaged}));
    EXPECT_LE(staged.stats().staging_bytes, 64 * geometry.page_bytes());
    int64_t pages = 0;
    for (int count : {1, 63, 64, 65, 67, 128, 129}) {
      const Indices from = SlotsOf(Sequence(0, count), geometry.page_size());
      const Indices saved = SlotsOf(Sequence(count, count, -1), geometry.page_size());
      for (bool int32 : {false, true}) {
        rig.host.Fill(Sequence(0, count + 2), int32 ? 0x5A : 0xA5);
        const PlacedList device_list = Place(from, kOnDevice, int32);
        ASSERT_OK(Must(staged.Backup(device_list, saved, stream(), kSlots)).Await());
        rig.host.CopyFrom(rig.device, from, saved, kSlots);
        ASSERT_TRUE(rig.host.Matches()) << count << " pages";
        pages += count;
      }
      rig.device.Fill(Sequence(0, count), 0);
      LoadOneLayerACall(rig, rig.engine, saved, from);
    }
    EXPECT_EQ(staged.stats().backup.staged_bytes, pages * geometry.page_bytes());
    EXPECT_EQ(staged.stats().backup.bytes(), pages * geometry.page_bytes());
  });
}

// Draws geometries, memory and lists that have nothing regular about them.
class Chance {
 public:
  explicit Chance(uint64_t seed) : random_(seed) {}

  int Below(int64_t limit) { return static_cast<int>(random_() % limit); }
  bool Coin() { return Below(2) == 0; }

  KvGeometry Geometry(bool needs_rows) {
    const int page_size = std::array{1, 2, 3, 16}[Below(4)];
    const int scale = std::array{1, 2, 4, 8, 16, 48}[Below(6)];
    const bool rows = needs_rows || Below(4) > 0;
    const int64_t usual_row = (1 + Below(40)) * scale;
    std::vector<PlaneSpec> planes;
    for (int layer = 0, layers = 1 + Below(5); layer < layers; ++layer) {
      for (int count = 1 + Below(3); count > 0; --count) {
        const int64_t row = Below(4) > 0 ? usual_row : 1 + Below(300);
        planes.push_back({layer, row * page_size + (rows ? 0 : Below(3)), rows});
      }
    }
    return Must(KvGeometry::FromPlanes(planes, DType::kFloat8E4M3, page_size));
  }

  // Planes in any order within one buffer, with gaps between rows, pages and planes.
  BorrowedMemory Scatter(const KvGeometry& geometry, int64_t pages,
                         const std::function<Buffer(int64_t)>& allocate) {
    const int gap = std::array{1, 4, 16}[Below(3)];
    const bool row_gaps = geometry.planes()[0].token_rows && Coin();
    Indices order = Sequence(0, std::ssize(geometry.planes()));
    std::shuffle(order.begin(), order.end(), random_);
    BorrowedMemory memory{std::vector<PlaneView>(order.size()), pages};
    Indices offsets(order.size());
    int64_t size = 0;
    for (int64_t i : order) {
      const int64_t bytes = geometry.planes()[i].page_bytes;
      const int64_t row_gap = row_gaps ? gap * Below(3) : 0;
      memory.planes[i] = {nullptr, bytes + row_gap * geometry.page_size() + gap * Below(2),
                          bytes / geometry.page_size() + row_gap};
      offsets[i] = size + gap * Below(2);
      size = offsets[i] + memory.planes[i].page_stride * pages;
    }
    const auto buffer = std::make_shared<Buffer>(allocate(size));
    for (size_t i = 0; i < order.size(); ++i) memory.planes[i].base = buffer->data() + offsets[i];
    memory.owner = buffer;
    return memory;
  }

  // `count` distinct numbers below `limit`, in runs of some length.
  Indices Distinct(int64_t count, int64_t limit) {
    const int64_t run = std::array<int64_t, 4>{1, 5, 32, limit}[Below(4)];
    Indices starts = Sequence(0, (limit + run - 1) / run, run);
    std::shuffle(starts.begin(), starts.end(), random_);
    const int64_t shift = Below(limit);
    Indices values;
    for (int64_t start : starts) {
      for (int64_t i = start; i < std::min(start + run, limit); ++i)
        values.push_back((i + shift) % limit);
    }
    values.resize(count);
    return values;
  }

 private:
  std::mt19937_64 random_;
};

constexpr int kPages = 24;

Rig RandomRig(const Device& device, Stream stream, CopyPath path, Chance& chance) {
  const HostLayout layout = kHostLayouts[chance.Below(4)];
  const KvGeometry geometry = chance.Geometry(layout == HostLayout::kPageFirst);
  const auto in_device_memory = [&](int64_t bytes) { return Must(device.Allocate(bytes)); };
  const auto in_host_memory = [&](int64_t bytes) { return Must(device.AllocatePinned(bytes)); };
  const DevicePool device_pool =
      Must(chance.Coin() ? DevicePool::Create(device, geometry, {.pages = kPages})
                         : DevicePool::Borrow(device, geometry,
                                              chance.Scatter(geometry, kPages, in_device_memory)));
  const int64_t piece_bytes =
      chance.Coin() ? kGiB : std::max<int64_t>(4096, device_pool.bytes() / 3);
  const HostPool host_pool =
      Must(chance.Below(4) > 0
               ? internal::CreateHostPool(device_pool, {.pages = kPages, .layout = layout},
                                          {.max_piece_bytes = piece_bytes})
               : HostPool::Borrow(device_pool, chance.Scatter(geometry, kPages, in_host_memory)));
  // The smallest ring holds less than many of the rows, and most of the pages.
  return {device_pool,
          host_pool,
          stream,
          {.staging_bytes = std::array{4 * kKiB, 64 * kKiB, kMiB}[chance.Below(3)],
           .path = path,
           .max_kernel_blocks = chance.Below(3)}};
}

TEST_P(Copies, RandomTransfersMatchThePlainReference) {
  for (int seed = 0; seed < 240; ++seed) {
    Chance chance(seed);
    const auto path = static_cast<CopyPath>(seed % 4);
    Rig rig = RandomRig(device(), stream(), path, chance);
    const KvGeometry& geometry = rig.device_pool.geometry();
    const int page_size = geometry.page_size();
    const bool rows = geometry.planes()[0].token_rows;
    for (int round = 0; round < 6; ++round) {
      SCOPED_TRACE(absl::StrCat("seed ", seed, ", round ", round, ": ", geometry.ToString()));
      const IndexUnit unit = chance.Coin() ? IndexUnit::kPages : kSlots;
      const int64_t pages = 1 + chance.Below(kPages);
      const int64_t spare = unit == kSlots && rows && chance.Coin() ? chance.Below(page_size) : 0;
      const auto draw = [&] {
        if (unit == IndexUnit::kPages) return chance.Distinct(pages, kPages);
        if (!rows || (spare == 0 && chance.Coin()))
          return SlotsOf(chance.Distinct(pages, kPages), page_size);
        return chance.Distinct(pages * page_size - spare, kPages * page_size);
      };
      const Indices on_device = draw();
      const Indices on_host = draw();
      const bool may_place = path != CopyPath::kDirect && (rows || unit == IndexUnit::kPages);
      const PlacedList device_list = Place(on_device, may_place && chance.Coin(), chance.Coin());
      const PlacedList host_list =
          Place(on_host, may_place && path != CopyPath::kStaged && chance.Coin(), chance.Coin());

      Transfer transfer;
      if (round % 2 == 0) {
        transfer = Must(rig.engine.Backup(device_list, host_list, stream(), unit));
        rig.host.CopyFrom(rig.device, on_device, on_host, unit);
      } else if (chance.Coin()) {
        transfer = Must(rig.engine.Load(host_list, device_list, stream(), unit));
        rig.device.CopyFrom(rig.host, on_host, on_device, unit);
      } else {
        const int first = chance.Below(geometry.layers());
        const LayerRange layers = {first, first + 1 + chance.Below(geometry.layers() - first)};
        transfer = Must(rig.engine.LoadLayers(host_list, device_list, layers, stream(), unit));
        rig.device.CopyFrom(rig.host, on_host, on_device, unit, layers);
      }
      ASSERT_OK(transfer.Await());
      ASSERT_TRUE(rig.host.Matches());
      ASSERT_TRUE(rig.device.Matches());
    }
  }
}

TEST_P(Copies, ListsLongerThanTheTableRingGoInBatches) {
  constexpr int64_t kCount = 600'000;
  const KvGeometry geometry =
      Must(KvGeometry::Mla({.layers = 1, .latent_dim = 4, .rope_dim = 0, .page_size = 3}));
  Rig rig = Rig::Make(device(), stream(), geometry, kCount / 3);
  const Indices forwards = Sequence(0, kCount);
  const Indices backwards = Sequence(kCount - 1, kCount, -1);
  ASSERT_OK(Must(rig.engine.Backup(backwards, forwards, stream(), kSlots)).Wait(stream()));
  rig.host.CopyFrom(rig.device, backwards, forwards, kSlots);
  const PlacedList device_list = Place(forwards, kOnDevice);
  ASSERT_OK(rig.engine.Load(backwards, device_list, stream(), kSlots));
  rig.device.CopyFrom(rig.host, backwards, forwards, kSlots);
  ASSERT_OK(device().Synchronize());
  ASSERT_OK(rig.engine.Load(forwards, forwards, stream(), kSlots));
  rig.device.CopyFrom(rig.host, forwards, forwards, kSlots);
  EXPECT_TRUE(rig.Matches());
}

TEST(CopiesOnTheCpu, APageOfManyThousandStagingBuffersMoves) {
  Rig rig = Rig::Make(FreshCpuDevice(), Stream(), SmallMha(2, 16000, 256), 1,
                      {.staging_bytes = 4 * kKiB, .path = CopyPath::kStaged});
  ASSERT_OK(rig.Backup({0}, {0}).Await());
  EXPECT_TRUE(rig.Matches());
}

// From 8 MiB on, the CPU device copies in halves and lines of its own.
TEST(CopiesOnTheCpu, LargeTransfersMoveRowsOfAnyLength) {
  for (const int row_bytes : {192, 1000, 1216}) {
    const int64_t pages = 8 * kMiB / row_bytes + 1;
    const KvGeometry geometry = Must(
        KvGeometry::Mla({.layers = 1, .latent_dim = row_bytes / 2, .rope_dim = 0, .page_size = 1}));
    Rig rig = Rig::Make(FreshCpuDevice(), Stream(), geometry, pages + 1);
    ASSERT_OK(rig.Backup(Sequence(pages, pages, -1), Sequence(0, pages)).Await());
    EXPECT_TRUE(rig.Matches()) << row_bytes;
  }
}

TEST_P(Copies, RunsAreSplitWhereRegistrationsEnd) {
  const KvGeometry geometry = SmallMha(2, 576);
  ASSERT_EQ(geometry.page_bytes(), 72 * kKiB);
  for (CopyPath path : kForcedPaths) {
    const DevicePool device_pool = Must(DevicePool::Create(device(), geometry, {.pages = 32}));
    const HostPool host_pool =
        Must(internal::CreateHostPool(device_pool, {.pages = 32}, {.max_piece_bytes = kMiB}));
    const std::byte* base = host_pool.planes()[0].base;
    EXPECT_THAT(internal::StateOf(host_pool).pinning.ends,
                ::testing::ElementsAre(base + 14 * 72 * kKiB, base + 28 * 72 * kKiB,
                                       base + 32 * 72 * kKiB));
    Rig rig(device_pool, host_pool, stream(), {.path = path});
    ASSERT_OK(rig.Backup({3}, {14}).Await());
    EXPECT_TRUE(rig.Matches());
    ASSERT_OK(rig.Backup(Sequence(20, 10), Sequence(10, 10)).Await());
    rig.Load(Sequence(10, 10), Sequence(0, 10));
    EXPECT_TRUE(rig.Matches());
  }
}

TEST_P(Copies, PlanesInSeparateAllocationsMoveOnEveryPath) {
  const KvGeometry geometry = SmallMha(3, 1024);
  const int64_t piece = geometry.planes()[0].page_bytes;
  std::vector<Buffer> tensors;
  BorrowedMemory memory{.pages = 1};
  for (int i = 0; i < 6; ++i) {
    memory.planes.push_back(
        {tensors.emplace_back(Must(device().Allocate(piece))).data(), piece, piece / 16});
  }
  const DevicePool device_pool = Must(DevicePool::Borrow(device(), geometry, memory));
  const HostPool host_pool = Must(HostPool::Create(device_pool, {.pages = 1}));
  for (CopyPath path : kForcedPaths) {
    const Bytes page = RandomBytes(geometry.page_bytes(), static_cast<int>(path));
    std::memcpy(host_pool.planes()[0].base, page.data(), page.size());
    const TransferEngine engine =
        Must(TransferEngine::Create(device_pool, host_pool, {.path = path}));
    ASSERT_OK(Must(engine.Load(Indices{0}, Indices{0}, stream())).Await());
    for (int i = 0; i < 6; ++i) {
      EXPECT_TRUE(SameBytes(Download(device(), tensors[i].data(), piece, stream()),
                            Bytes(page.begin() + i * piece, page.begin() + (i + 1) * piece)));
    }
  }
}

TEST_P(Copies, StatisticsShowTheCapacityAndEachPathsBytes) {
  for (CopyPath path : kForcedPaths) {
    std::vector<TransferReport> reports;
    const auto observer = [&](const TransferReport& report) { reports.push_back(report); };
    {
      Rig rig = Rig::Make(device(), stream(), SmallMha(), 8, {.path = path, .observer = observer});
      ASSERT_OK(rig.Backup({0, 1, 2, 3, 4, 5}, {1, 2, 3, 4, 6, 7}).Await());
      const TransferStats stats = rig.engine.stats();
      EXPECT_LE(stats.device_bytes, 64 * kMiB);
      EXPECT_GT(stats.device_bytes, stats.staging_bytes);
      EXPECT_EQ(stats.backup.direct_bytes, path == CopyPath::kDirect ? 6 * 16384 : 0);
      EXPECT_EQ(stats.backup.staged_bytes, path == CopyPath::kStaged ? 6 * 16384 : 0);
      EXPECT_EQ(stats.backup.mapped_bytes, path == CopyPath::kMapped ? 6 * 16384 : 0);
      EXPECT_EQ(stats.backup.transfers, 1);
      EXPECT_EQ(stats.backup.mean_run_pages, 3);
      EXPECT_GT(stats.backup.busy_time, absl::ZeroDuration());
      EXPECT_EQ(stats.load.bytes(), 0);
    }
    ASSERT_EQ(reports.size(), 1);
    EXPECT_EQ(reports[0].bytes, 6 * 16384);
    EXPECT_GT(Must(reports[0].end.Since(reports[0].start)), absl::ZeroDuration());
  }
}

}  // namespace
}  // namespace kvtier::test
