// The planner's choices for a GPU. It is a pure function, so they are checked without one.

#include "transfer/planner.h"

#include <algorithm>
#include <random>

#include "host_pool/host_layout.h"
#include "transfer/rig.h"
#include "transfer/tuning.h"

namespace kvtier::test {
namespace {

using internal::Burst;
using internal::Plan;

const int64_t kStageBytes =
    TransferEngineOptions().staging_bytes / (internal::kLoadStages + internal::kBackupStages);
constexpr int64_t kPoolPages = 16384;

// Owned pools with page_major host pages of 16 tokens. No memory stands behind the addresses.
internal::Topology GpuTopology(int layers, int64_t row) {
  internal::Topology topology{.layers = layers,
                              .page_size = 16,
                              .largest_plane_page_bytes = 16 * row,
                              .device = {kPoolPages},
                              .host = {kPoolPages, true, false},
                              .has_copy_engine = true,
                              .device_is_one_allocation = true};
  const int64_t piece = 16 * row;
  for (int64_t i = 0; i < 2 * layers; ++i) {
    topology.planes.push_back({static_cast<int>(i / 2),
                               piece,
                               {static_cast<uint64_t>(kGiB + i * piece * kPoolPages), piece, row},
                               {static_cast<uint64_t>(kGiB + i * piece), 2 * layers * piece, row}});
  }
  return topology;
}

Indices Shuffled(int64_t count, uint64_t seed) {
  Indices pages = Sequence(0, kPoolPages);
  std::shuffle(pages.begin(), pages.end(), std::mt19937_64(seed));
  pages.resize(count);
  return pages;
}

Plan PlanLoad(const internal::Topology& topology, const Indices& host, const Indices& device) {
  const internal::TransferRequest request{Direction::kLoad,     device, host, IndexUnit::kPages,
                                          {0, topology.layers}, true};
  std::vector<uint64_t> seen;
  const internal::CheckedLists lists =
      Must(internal::Check(request, topology, CopyPath::kAuto, seen));
  Plan plan = internal::MakePlan(topology, request, lists, CopyPath::kAuto, kStageBytes);
  int64_t bytes = 0;
  for (const Burst& burst : plan.bursts) bytes += burst.bytes;
  EXPECT_EQ(bytes, std::ssize(host) * topology.planes[0].host.page_stride);
  return plan;
}

std::vector<int> GroupEnds(const Plan& plan) {
  std::vector<int> ends;
  for (const Burst& burst : plan.bursts) {
    if (burst.completes_layers != 0) ends.push_back(burst.completes_layers);
  }
  return ends;
}

auto AllOn(CopyPath path) { return ::testing::Each(::testing::Field(&Burst::path, path)); }

TEST(Planner, RunsOnBothSidesGoDirectly) {
  const Plan plan = PlanLoad(GpuTopology(32, 2048), Sequence(0, 512), Sequence(7, 512));
  EXPECT_THAT(plan.bursts, AllOn(CopyPath::kDirect));
  EXPECT_TRUE(plan.strips.empty());
}

TEST(Planner, OnePageIsOneCopy) {
  for (const int64_t row : {1152, 2048}) {
    const Plan plan = PlanLoad(GpuTopology(32, row), {5}, {9});
    ASSERT_EQ(plan.bursts.size(), 1);
    EXPECT_EQ(plan.bursts[0].copies.size(), 1);
    EXPECT_TRUE(plan.bursts[0].launches.empty());
  }
}

TEST(Planner, HostRunsAreStagedALayerAtATime) {
  const Plan plan = PlanLoad(GpuTopology(32, 2048), Sequence(0, 512), Shuffled(512, 1));
  EXPECT_THAT(plan.bursts, AllOn(CopyPath::kStaged));
  EXPECT_THAT(plan.bursts,
              ::testing::Each(::testing::Field(&Burst::bytes, ::testing::Le(kStageBytes))));
  EXPECT_EQ(GroupEnds(plan).size(), 32);
}

TEST(Planner, NarrowLayersAreGroupedButTheFirstComesAlone) {
  const Plan plan = PlanLoad(GpuTopology(80, 256), Sequence(0, 1638), Shuffled(1638, 1));
  // Eight layers make rows of 64 KiB.
  EXPECT_THAT(GroupEnds(plan),
              ::testing::ElementsAre(1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 72, 80));
  for (const Burst& burst : plan.bursts) {
    for (const internal::DmaCopy& copy : burst.copies) EXPECT_GE(copy.width, 32 * kKiB);
  }
  EXPECT_EQ(plan.bursts.back().path, CopyPath::kStaged);
}

TEST(Planner, GroupsStopAtAnEighthOfTheLayersEvenIfTheirRowsCouldBeWider) {
  const Plan plan = PlanLoad(GpuTopology(32, 256), Sequence(0, 4096), Shuffled(4096, 1));
  EXPECT_THAT(GroupEnds(plan), ::testing::ElementsAre(1, 2, 4, 8, 12, 16, 20, 24, 28, 32));
  EXPECT_EQ(plan.bursts.back().path, CopyPath::kStaged);
}

TEST(Planner, LayersThatAreLeftOverJoinTheFirstLargeGroups) {
  const Plan plan = PlanLoad(GpuTopology(34, 512), Sequence(0, 1024), Shuffled(1024, 1));
  EXPECT_THAT(GroupEnds(plan), ::testing::ElementsAre(1, 2, 4, 9, 14, 18, 22, 26, 30, 34));
  EXPECT_EQ(plan.bursts.back().path, CopyPath::kStaged);
}

TEST(Planner, TheFirstGroupHasPiecesOfAKibibyte) {
  // A layer of a page is 512 bytes.
  const Plan plan = PlanLoad(GpuTopology(32, 16), Shuffled(16000, 2), Shuffled(16000, 1));
  EXPECT_THAT(GroupEnds(plan), ::testing::ElementsAre(2, 4, 8, 16, 24, 32));
}

TEST(Planner, SmallShuffledHostPagesGoThroughTheKernel) {
  EXPECT_THAT(PlanLoad(GpuTopology(80, 256), Shuffled(1638, 2), Shuffled(1638, 1)).bursts,
              AllOn(CopyPath::kMapped));
}

// As SGLang's adapters call: 8,192 tokens of an 8B model, in one run on the host. Only the device's
// list is on the device.
Plan PlanWithDeviceList(const internal::Topology& topology, Direction direction, IndexUnit unit) {
  const Indices host = Sequence(0, unit == IndexUnit::kSlots ? 8192 : 512);
  const internal::TransferRequest request{direction,
                                          IndexList::OnDevice(host.data(), std::ssize(host)),
                                          host,
                                          unit,
                                          {0, topology.layers},
                                          direction == Direction::kLoad};
  std::vector<uint64_t> seen;
  return internal::MakePlan(topology, request,
                            Must(internal::Check(request, topology, CopyPath::kAuto, seen)),
                            CopyPath::kAuto, kStageBytes);
}

TEST(Planner, WholePagesAreStagedWithTheDevicesListOnTheDevice) {
  internal::Topology topology = GpuTopology(32, 2048);
  topology.page_size = 1;
  topology.token_rows = false;
  topology.device_is_one_allocation = false;
  for (internal::PlanePair& plane : topology.planes) {
    plane.device.token_stride = plane.host.token_stride = plane.page_bytes;
  }
  for (const Direction direction : {Direction::kBackup, Direction::kLoad}) {
    EXPECT_THAT(PlanWithDeviceList(topology, direction, IndexUnit::kPages).bursts,
                AllOn(CopyPath::kStaged));
  }
}

TEST(Planner, OfSglangsLayoutsOnlyPageFirstHasLayersTooNarrowForDma) {
  const KvGeometry geometry = Must(KvGeometry::Mha({.layers = 32, .kv_heads = 8, .head_dim = 128}));
  for (const HostLayout layout :
       {HostLayout::kLayerFirst, HostLayout::kPageFirst, HostLayout::kPageFirstDirect}) {
    internal::Topology topology = GpuTopology(32, 2048);
    const std::vector<PlaneView> views =
        internal::LayOut(layout, geometry, reinterpret_cast<std::byte*>(&topology), kPoolPages,
                         geometry.page_bytes());
    for (size_t i = 0; i < views.size(); ++i) {
      topology.planes[i].host = {reinterpret_cast<uint64_t>(views[i].base), views[i].page_stride,
                                 views[i].token_stride};
    }
    std::ranges::sort(topology.planes, {}, [](const auto& plane) { return plane.host.base; });
    topology.host = {kPoolPages, layout != HostLayout::kPageFirst,
                     layout != HostLayout::kPageFirstDirect};
    EXPECT_THAT(PlanWithDeviceList(topology, Direction::kBackup, IndexUnit::kSlots).bursts,
                AllOn(CopyPath::kStaged));
    EXPECT_THAT(PlanWithDeviceList(topology, Direction::kLoad, IndexUnit::kSlots).bursts,
                AllOn(layout == HostLayout::kPageFirst ? CopyPath::kMapped : CopyPath::kStaged));
  }
}

// For a plan whose bursts are all on one path.
int64_t CommandsOnTheBusiestStream(const Plan& plan) {
  int64_t copies[2] = {};
  int64_t launches = 0;
  for (size_t i = 0; i < plan.bursts.size(); ++i) {
    copies[i % 2] += std::ssize(plan.bursts[i].copies);
    launches += std::ssize(plan.bursts[i].launches);
  }
  return std::max({copies[0], copies[1], launches});
}

TEST(Planner, AHugeTransferStaysWithinTheDriversQueue) {
  EXPECT_LE(CommandsOnTheBusiestStream(
                PlanLoad(GpuTopology(32, 2048), Sequence(0, 8192), Shuffled(8192, 1))),
            internal::kMaxStreamCommands);
}

TEST(Planner, ScatteredPagesAtTheEndOfEveryLayerDoNotOverfillOneStream) {
  // Each layer is 8 bursts, and the last has most of its copies.
  Indices host = Sequence(0, 1358);
  for (int i = 0; i < 42; ++i) host.push_back(2000 + 2 * i * i);
  EXPECT_LE(CommandsOnTheBusiestStream(PlanLoad(GpuTopology(32, 2048), host, Shuffled(1400, 1))),
            internal::kMaxStreamCommands);
}

}  // namespace
}  // namespace kvtier::test
