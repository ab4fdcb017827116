#include "absl/strings/match.h"
#include "transfer/rig.h"

namespace kvtier::test {
namespace {

using BadInput = OnEachDevice;
KVTIER_TEST_ON_EACH_DEVICE(BadInput);

TEST_P(BadInput, WrongListsAreRefusedByNameAndChangeNothing) {
  Rig rig = Rig::Make(device(), stream(), SmallMha(), 8);
  const auto backup = [&](const Indices& from, const Indices& to,
                          IndexUnit unit = IndexUnit::kPages) {
    return rig.engine.Backup(from, to, stream(), unit);
  };
  EXPECT_TRUE(IsInvalid(backup({0, 8}, {0, 1}), {"device[1] is 8", "0 to 7"}));
  EXPECT_TRUE(IsInvalid(backup({0, 1}, {-1, 1}), {"host[0] is -1"}));
  EXPECT_TRUE(IsInvalid(backup({0}, {int64_t{1} << 32}), {"host[0] is 4294967296"}));
  EXPECT_TRUE(IsInvalid(backup({128}, {0}, kSlots), {"device[0] is 128", "0 to 127"}));
  EXPECT_TRUE(IsInvalid(backup({0, 1}, {0}), {"2 entries", "host list 1"}));
  EXPECT_TRUE(IsInvalid(backup({0, 1, 2}, {5, 6, 5}), {"host[2] is 5", "twice"}));
  EXPECT_TRUE(IsInvalid(backup(SlotsOf({0, 1}, 16), SlotsOf({3, 3}, 16), kSlots),
                        {"host[16] is 48", "twice"}));
  EXPECT_TRUE(IsInvalid(rig.engine.Load(Indices{0, 1}, Indices{2, 2}, stream()),
                        {"device[1] is 2", "twice"}));
  EXPECT_TRUE(IsInvalid(rig.engine.LoadLayers(Indices{0}, Indices{0}, {1, 3}, stream()),
                        {"layers.end is 3"}));
  EXPECT_TRUE(IsInvalid(rig.engine.LoadLayers(Indices{0}, Indices{0}, {1, 1}, stream()),
                        {"layers.end is 1"}));
  const IndexList null = IndexList::OnDevice(static_cast<const int32_t*>(nullptr), 1);
  EXPECT_TRUE(IsInvalid(rig.engine.Backup(null, Indices{0}, stream()), {"the device list"}));
  EXPECT_TRUE(rig.Matches());
  EXPECT_EQ(rig.engine.stats().backup.transfers, 0);

  // One source may serve twice, and a refusal leaves no trace in the check for repeats.
  ASSERT_OK(rig.Backup({1, 1}, {5, 6}).Await());
  EXPECT_TRUE(IsInvalid(rig.Load({0}, {0}).WaitLayer(2, stream()), {"layer is 2"}));
  EXPECT_OK(rig.Backup({}, {}).Await());
  EXPECT_TRUE(rig.Matches());
}

TEST_P(BadInput, AnIndexOutOfRangeOnTheDeviceIsSkippedAndReported) {
  for (CopyPath path : {CopyPath::kStaged, CopyPath::kMapped}) {
    for (const auto& [unit, bad] : {std::pair{IndexUnit::kPages, int64_t{8}},
                                    {IndexUnit::kPages, -1},
                                    {kSlots, 128},
                                    {kSlots, int64_t{1} << 32}}) {
      Rig rig = Rig::Make(device(), stream(), SmallMha(), 8, {.staging_bytes = kMiB, .path = path});
      const PlacedList list(device(), stream(), {4, bad, 6}, true);
      const std::string complaint = absl::StrCat("[1] is ", bad);
      EXPECT_TRUE(Fails(Must(rig.engine.Backup(list, Indices{0, 1, 2}, stream(), unit)).Await(),
                        absl::StatusCode::kOutOfRange, {"device" + complaint}));
      rig.host.CopyFrom(rig.device, {4, 6}, {0, 2}, unit);
      EXPECT_TRUE(Fails(Must(rig.engine.Load(Indices{5, 6, 7}, list, stream(), unit)).Await(),
                        absl::StatusCode::kOutOfRange, {"device" + complaint}));
      rig.device.CopyFrom(rig.host, {5, 7}, {4, 6}, unit);
      if (path == CopyPath::kMapped) {
        EXPECT_TRUE(Fails(Must(rig.engine.Backup(Indices{0, 1, 2}, list, stream(), unit)).Await(),
                          absl::StatusCode::kOutOfRange, {"host" + complaint}));
        rig.host.CopyFrom(rig.device, {0, 2}, {4, 6}, unit);
      }
      EXPECT_OK(rig.Backup({7}, {7}).Await());
      EXPECT_TRUE(rig.Matches());
    }
  }
}

TEST_P(BadInput, OfManyBadIndicesOneIsReportedWithItsOwnPosition) {
  constexpr int64_t kPages = 64;
  const Rig rig = Rig::Make(device(), stream(), SmallMha(), kPages,
                            {.staging_bytes = 32 * kKiB, .path = CopyPath::kStaged});
  const PlacedList list(device(), stream(), Sequence(1000, kPages), true);
  const absl::Status status = Must(rig.engine.Load(Sequence(0, kPages), list, stream())).Await();
  int positions_named = 0;
  for (int i = 0; i < kPages; ++i) {
    positions_named += absl::StrContains(status.message(), absl::StrCat("[", i, "] is ", 1000 + i));
  }
  EXPECT_EQ(positions_named, 1) << status;
  EXPECT_TRUE(rig.Matches());
}

TEST_P(BadInput, AForcedPathRefusesListsThatItCannotRead) {
  const PlacedList list(device(), stream(), {0}, true);
  const Rig direct = Rig::Make(device(), stream(), SmallMha(), 2, {.path = CopyPath::kDirect});
  EXPECT_TRUE(IsInvalid(direct.engine.Backup(list, Indices{0}, stream()), {"kDirect"}));
  const Rig staged = Rig::Make(device(), stream(), SmallMha(), 2, {.path = CopyPath::kStaged});
  EXPECT_TRUE(IsInvalid(staged.engine.Backup(Indices{0}, list, stream()), {"kStaged"}));
}

TEST_P(BadInput, HeadMajorPagesMoveOnlyWhole) {
  const KvGeometry geometry = Must(KvGeometry::Mha(
      {.layers = 1, .kv_heads = 2, .head_dim = 8, .layout = DeviceLayout::kHeadMajor}));
  Rig rig = Rig::Make(device(), stream(), geometry, 2);
  EXPECT_TRUE(
      IsInvalid(rig.engine.Backup(Indices{0}, Indices{0}, stream(), kSlots), {"whole pages"}));
  EXPECT_TRUE(
      IsInvalid(HostPool::Create(rig.device_pool, {.pages = 1, .layout = HostLayout::kPageFirst}),
                {"page_first"}));
  EXPECT_TRUE(rig.Matches());
}

TEST_P(BadInput, PoolsThatDoNotMatchAndWrongOptionsAreRefused) {
  const Rig rig = Rig::Make(device(), stream(), SmallMha(), 2);
  const KvGeometry fp16 = Must(
      KvGeometry::Mha({.layers = 2, .kv_heads = 1, .head_dim = 128, .dtype = DType::kFloat16}));
  EXPECT_TRUE(IsInvalid(
      TransferEngine::Create(Must(DevicePool::Create(device(), fp16, {.pages = 2})), rig.host_pool),
      {"do not match", "fp16", "bf16"}));
  EXPECT_TRUE(IsInvalid(
      TransferEngine::Create(Must(DevicePool::Create(FreshCpuDevice(), SmallMha(), {.pages = 2})),
                             rig.host_pool),
      {"do not match", "device_pool is on cpu"}));
  EXPECT_TRUE(
      IsInvalid(TransferEngine::Create(rig.device_pool, rig.host_pool, {.staging_bytes = 0}),
                {"staging_bytes is 0"}));
  EXPECT_TRUE(
      IsInvalid(TransferEngine::Create(rig.device_pool, rig.host_pool, {.max_kernel_blocks = -1}),
                {"max_kernel_blocks is -1"}));
}

}  // namespace
}  // namespace kvtier::test
