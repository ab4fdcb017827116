// Devices, geometries, pools and transfers.

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "kvtier/device.h"
#include "kvtier/device_pool.h"
#include "kvtier/geometry.h"
#include "kvtier/host_pool.h"
#include "kvtier/pool.h"
#include "kvtier/transfer.h"
#include "kvtier/transfer_engine.h"
#include "kvtier/types.h"
#include "program.h"

namespace release {
namespace {

// Four planes of 64 bytes a page, in rows of 16.
KvGeometry FourPlanes() {
  return Must(KvGeometry::Mha({.layers = 2, .kv_heads = 1, .head_dim = 8, .page_size = 4}));
}

void Devices() {
  const std::vector<std::string> names = Device::List();
  CHECK(names.at(0) == "cpu");
  CHECK(std::count(names.begin(), names.end(), Must(Device::Open()).name()) == 1);
  CHECK(Must(Device::Open("auto")).is_cuda() == (names.size() > 1));
  CHECK(absl::IsInvalidArgument(Device::Open("no such device").status()));

  const Device device = Must(Device::Open("cpu"));
  CHECK(device.name() == "cpu" && !device.description().empty());
  CHECK(device.cuda_ordinal() == -1 && !device.is_cuda() && device == Device(device));

  OwnedStream owned;
  owned = Must(device.CreateStream());
  const Stream stream = owned;
  CHECK(Stream(stream.native()) == stream && stream != Stream());

  Buffer memory;
  CHECK(memory.data() == nullptr && memory.size() == 0);
  memory = Must(device.Allocate(kKiB));
  const Buffer pinned = Must(device.AllocatePinned(8));
  CHECK(memory.size() == 1024 && reinterpret_cast<uintptr_t>(memory.data()) % 256 == 0);
  static_assert(kMiB == 1 << 20 && kGiB == 1 << 30);

  const int64_t sent = 42;
  int64_t seen = 0;
  const Event start = Must(device.Record(stream));
  Must(device.Copy(memory.data(), &sent, 8, stream));
  Must(device.Copy(pinned.data(), memory.data(), 8, stream));
  const Event end = Must(device.Record(stream));
  Must(end.Wait(Stream()));
  Must(device.Enqueue(Stream(), [&seen, source = pinned.as<int64_t>()] { seen = *source; }));
  Must(device.Synchronize(Stream()));
  CHECK(seen == 42);
  Must(end.Await());
  Must(Event().Await(absl::ZeroDuration()));
  CHECK(Must(end.Since(start)) >= absl::ZeroDuration());
  Must(device.Synchronize());

  const std::vector<int32_t> narrow = {5, 6};
  const std::vector<int64_t> wide = {7, 8, 9};
  CHECK(IndexList().size() == 0 && IndexList(narrow)[1] == 6 && IndexList(wide)[2] == 9);
  CHECK(IndexList(absl::MakeConstSpan(narrow)).data() == narrow.data());
  CHECK(IndexList(absl::MakeConstSpan(wide)).is_int64() && !IndexList(wide).on_device());
  CHECK(IndexList::OnDevice(memory.as<int64_t>(), 1).on_device());
  CHECK(!IndexList::OnDevice(memory.as<int32_t>(), 1).is_int64());
}

void Geometries() {
  std::string types;
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3,
                            DType::kFloat8E5M2}) {
    types += DTypeName(dtype) + (":" + std::to_string(DTypeBytes(dtype))) + " ";
  }
  CHECK(types == "fp32:4 fp16:2 bf16:2 fp8_e4m3:1 fp8_e5m2:1 ");

  const MhaShape shape = {.layers = 2,
                          .kv_heads = 3,
                          .head_dim = 8,
                          .value_head_dim = 16,
                          .dtype = DType::kFloat16,
                          .page_size = 4,
                          .layout = DeviceLayout::kHeadMajor};
  CHECK(shape == MhaShape{2, 3, 8, 16, DType::kFloat16, 4, DeviceLayout::kHeadMajor});
  CHECK(MhaShape{2, 3, 8} == MhaShape{2, 3, 8, 0, DType::kBFloat16, 16, DeviceLayout::kTokenMajor});
  const KvGeometry mha = Must(KvGeometry::Mha(shape));
  CHECK(mha.layers() == 2 && mha.page_size() == 4 && mha.dtype() == DType::kFloat16);
  CHECK(mha.page_bytes() == 1152 && mha.mha() == shape && !mha.mla() && !mha.ToString().empty());
  CHECK(mha.planes()[0] == PlaneSpec{0, 192, false, PlaneRole::kKey});
  CHECK(mha.planes()[3] == PlaneSpec{1, 384, false, PlaneRole::kValue});

  const MlaShape latent = {
      .layers = 1, .latent_dim = 8, .rope_dim = 4, .dtype = DType::kFloat32, .page_size = 2};
  CHECK(latent == MlaShape{1, 8, 4, DType::kFloat32, 2});
  CHECK(MlaShape{1} == MlaShape{1, 512, 64, DType::kBFloat16, 16});
  const KvGeometry mla = Must(KvGeometry::Mla(latent));
  CHECK(mla.mla() == latent && !mla.mha() && mla != mha);

  const PlaneSpec plane = {
      .layer = 0, .page_bytes = 96, .token_rows = true, .role = PlaneRole::kLatent};
  const KvGeometry listed = Must(KvGeometry::FromPlanes({plane}, DType::kFloat32, 2));
  CHECK(listed.planes() == mla.planes());
  const KvGeometry scaled = Must(mha.WithSidePlanes({{0, 8}}));
  CHECK(scaled.page_bytes() == 1160);
  CHECK(scaled.planes()[2] == PlaneSpec{0, 8, false, PlaneRole::kOther});

  CHECK(absl::IsInvalidArgument(KvGeometry::Mha({}).status()));
  static_assert(KvGeometry::kMaxPlanes >= 4096 && KvGeometry::kMaxPageSize >= 65536);
  static_assert(KvGeometry::kMaxPageBytes >= 16 * kGiB);
}

void Pools() {
  const Device device = Must(Device::Open("cpu"));
  const DevicePool gpu =
      Must(DevicePool::Create(device, FourPlanes(), {.pages = 8, .padding_page = true}));
  const Pool& pool = gpu;
  CHECK(pool.device() == device && pool.geometry() == FourPlanes());
  CHECK(pool.pages() == 8 && pool.free_pages() == 7 && pool.bytes() >= 8 * 256);
  const PlaneView values = Must(pool.View(1, PlaneRole::kValue));
  CHECK(values.base == pool.planes()[3].base && values.page_stride == 64);
  CHECK(values.token_stride == 16 && values.At(2, 1) == values.base + 144);
  CHECK(*values.At(7) == std::byte{0});

  const std::vector<PageId> pages = Must(pool.Allocate(7, Stream()));
  CHECK(std::set(pages.begin(), pages.end()) == std::set<PageId>{1, 2, 3, 4, 5, 6, 7});
  CHECK(absl::IsResourceExhausted(pool.Allocate(1, Stream()).status()));
  Must(pool.Free({pages[0], pages[1]}, Stream()));
  Must(pool.Free({pages[2]}, Must(device.Record(Stream()))));
  CHECK(!pool.Free({pages[2]}, Event()).ok() && pool.free_pages() == 3);

  CHECK(Must(DevicePool::Create(device, FourPlanes(), {.bytes = 1100})).pages() == 4);
  CHECK(Must(DevicePool::Create(device, FourPlanes(), DevicePoolOptions{0, 3, true})).pages() == 3);
  CHECK(Must(HostPool::Create(gpu, {.ratio = 1.5})).pages() == 12);
  CHECK(Must(HostPool::Create(gpu, {.bytes = 1100, .ranks_on_machine = 2})).pages() == 4);
  CHECK(Must(HostPool::Create(gpu, {.pages = 1})).layout() == HostLayout::kPageMajor);
  const HostPool host =
      Must(HostPool::Create(gpu, HostPoolOptions{0, 0, 5, HostLayout::kPageFirst, 1}));
  CHECK(host.pages() == 5 && host.layout() == HostLayout::kPageFirst);
}

std::byte Mark(int plane, int64_t slot) { return static_cast<std::byte>(1 + 50 * plane + slot); }

// Four pages, each row filled with its mark.
DevicePool MarkedPool() {
  DevicePool pool = Must(DevicePool::Create(Must(Device::Open("cpu")), FourPlanes(), {.pages = 4}));
  for (int plane = 0; plane < 4; ++plane) {
    for (int slot = 0; slot < 16; ++slot) {
      std::fill_n(pool.planes()[plane].At(slot / 4, slot % 4), 16, Mark(plane, slot));
    }
  }
  return pool;
}

bool RowIs(const std::byte* row, std::byte mark) { return std::count(row, row + 16, mark) == 16; }

// Whether planes `begin` to `end - 1` of `page` hold what MarkedPool has in `source`.
bool Holds(const Pool& pool, PageId page, PageId source, int begin = 0, int end = 4) {
  for (int plane = begin; plane < end; ++plane) {
    for (int token = 0; token < 4; ++token) {
      if (!RowIs(pool.planes()[plane].At(page, token), Mark(plane, 4 * source + token))) {
        return false;
      }
    }
  }
  return true;
}

void HostLayouts() {
  struct Order {
    HostLayout layout;
    std::string name;
    int page, layer, kind, token;  // strides in rows, for three pages
  };
  const DevicePool gpu = MarkedPool();
  for (const Order& order :
       {Order{HostLayout::kPageMajor, "page_major", 16, 8, 4, 1},
        Order{HostLayout::kLayerFirst, "layer_first", 4, 12, 24, 1},
        Order{HostLayout::kPageFirst, "page_first", 8, 1, 24, 2},
        Order{HostLayout::kPageFirstDirect, "page_first_direct", 8, 4, 24, 1}}) {
    CHECK(HostLayoutName(order.layout) == order.name);
    CHECK(Must(HostPool::Create(gpu, {.pages = 3, .layout = order.layout})).layout() ==
          order.layout);
    const auto memory = std::make_shared<std::vector<std::byte>>(3 * 256);
    const HostPool host = Must(HostPool::Borrow(gpu, order.layout, memory->data(), 3, memory));
    const TransferEngine engine = Must(TransferEngine::Create(gpu, host));
    Must(Must(engine.Backup(std::vector{1}, std::vector{2}, Stream())).Await());
    for (int plane = 0; plane < 4; ++plane) {
      const int row = 2 * order.page + plane / 2 * order.layer + plane % 2 * order.kind;
      CHECK(RowIs(memory->data() + 16 * (row + 3 * order.token), Mark(plane, 7)));
    }
  }
  const Buffer pinned = Must(gpu.device().AllocatePinned(256));
  CHECK(Must(HostPool::Borrow(gpu, HostLayout::kPageMajor, pinned.data(), 1)).pages() == 1);
}

void BorrowedPlanes() {
  const DevicePool owner = MarkedPool();
  const DevicePool gpu =
      Must(DevicePool::Borrow(owner.device(), FourPlanes(),
                              {.planes = {owner.planes().begin(), owner.planes().end()},
                               .pages = 4,
                               .owner = std::make_shared<DevicePool>(owner),
                               .padding_page = true}));
  CHECK(gpu.free_pages() == 3);
  const Buffer memory = Must(owner.device().AllocatePinned(512));
  std::byte* base = memory.data();
  const std::vector<PlaneView> planes = {{.base = base, .page_stride = 256, .token_stride = 16},
                                         {base + 64, 256, 16},
                                         {base + 128, 256, 16},
                                         {base + 192, 256, 16}};
  const HostPool host = Must(HostPool::Borrow(gpu, BorrowedMemory{planes, 2, nullptr, false}));
  CHECK(!host.layout());
  const TransferEngine engine = Must(TransferEngine::Create(gpu, host));
  Must(Must(engine.Backup(std::vector{3}, std::vector{1}, Stream())).Await());
  CHECK(Holds(host, 1, 3) && RowIs(base + 256 + 64, Mark(1, 12)));
}

void RoundTrip(CopyPath path) {
  const DevicePool gpu = MarkedPool();
  const HostPool host = Must(HostPool::Create(gpu, {.pages = 4}));
  const OwnedStream stream = Must(gpu.device().CreateStream());
  std::atomic<int64_t> backed_up = 0;
  std::atomic<int64_t> loaded = 0;
  const auto observer = [&](const TransferReport& report) {
    Must(report.status);
    CHECK(Must(report.end.Since(report.start)) >= absl::ZeroDuration());
    if (report.direction == Direction::kBackup) backed_up += report.bytes;
    if (report.direction == Direction::kLoad) loaded += report.bytes;
  };
  {
    const TransferEngine engine = Must(TransferEngine::Create(
        gpu, host,
        {.staging_bytes = kMiB, .path = path, .max_kernel_blocks = 2, .observer = observer}));
    CHECK(engine.device_pool().pages() == 4 && engine.host_pool().layout() == host.layout());

    const std::vector<PageId> taken = Must(gpu.Allocate(1, stream));
    const Transfer backup = Must(
        engine.Backup(std::vector{0, 1}, std::vector<int64_t>{3, 1}, stream, IndexUnit::kPages));
    Must(gpu.Free(taken, backup));
    Must(backup.Wait(stream));
    const Transfer load = Must(engine.Load(std::vector{3}, std::vector{2}, stream));
    Must(load.WaitLayer(0, stream));
    Must(gpu.device().Synchronize(stream));
    CHECK(Holds(host, 3, 0) && Holds(host, 1, 1) && Holds(gpu, 2, 0, 0, 2));
    Must(load.Await(absl::Minutes(1)));
    CHECK(Holds(gpu, 2, 0) && load.Poll() == absl::OkStatus());

    const Event end = Must(engine.LoadLayers(std::vector{1}, std::vector{3},
                                             LayerRange{.begin = 1, .end = 2}, stream));
    Must(end.Await());
    CHECK(Holds(gpu, 3, 3, 0, 2) && Holds(gpu, 3, 1, 2, 4));

    const IndexUnit slots = IndexUnit::kSlots;
    Must(Must(engine.Backup(std::vector{5}, std::vector{2}, stream, slots)).Await());
    Must(Must(engine.Load(std::vector{2}, std::vector{0}, stream, slots)).Await());
    Must(Must(engine.LoadLayers(std::vector{2}, std::vector{1}, {0, 1}, stream, slots)).Await());
    CHECK(RowIs(gpu.planes()[3].At(0, 0), Mark(3, 5)));
    CHECK(RowIs(gpu.planes()[0].At(0, 1), Mark(0, 5)));
    CHECK(RowIs(gpu.planes()[3].At(0, 1), Mark(3, 1)));
    CHECK(absl::IsInvalidArgument(engine.Load(std::vector{4}, std::vector{0}, stream).status()));

    const TransferStats stats = engine.stats();
    CHECK(stats.staging_bytes <= kMiB && stats.device_bytes >= stats.staging_bytes);
    CHECK(stats.backup.transfers == 2 && stats.backup.bytes() == 576);
    const LaneStats& lane = stats.load;
    CHECK(lane.transfers == 4 && lane.failed_transfers == 0 && lane.bytes() == 480);
    CHECK(lane.direct_bytes + lane.staged_bytes + lane.mapped_bytes == 480);
    CHECK(lane.busy_time >= absl::ZeroDuration() && lane.mean_run_pages > 0);
    CHECK(path != CopyPath::kDirect || lane.direct_bytes > 0);
    CHECK(path != CopyPath::kStaged || lane.staged_bytes > 0);
    CHECK(path != CopyPath::kMapped || lane.mapped_bytes > 0);
  }
  CHECK(backed_up == 576 && loaded == 480);
}

void ListsOnTheDevice() {
  const DevicePool gpu = MarkedPool();
  const HostPool host = Must(HostPool::Create(gpu, {.pages = 4}));
  const TransferEngine engine = Must(
      TransferEngine::Create(gpu, host, TransferEngineOptions{kMiB, CopyPath::kAuto, 0, nullptr}));
  const Buffer list = Must(gpu.device().Allocate(8));
  const int32_t pages[] = {2, 99};
  Must(gpu.device().Copy(list.data(), pages, 8, Stream()));
  const IndexList on_device = IndexList::OnDevice(list.as<int32_t>(), 2);
  CHECK(absl::IsOutOfRange(Must(engine.Backup(on_device, std::vector{0, 1}, Stream())).Await()));
  CHECK(Holds(host, 0, 2) && Transfer().Poll() == absl::OkStatus());
}

}  // namespace

void UseDevicesAndPools() {
  Devices();
  Geometries();
  Pools();
}

void UseTransfers() {
  HostLayouts();
  BorrowedPlanes();
  for (const CopyPath path :
       {CopyPath::kAuto, CopyPath::kDirect, CopyPath::kStaged, CopyPath::kMapped}) {
    RoundTrip(path);
  }
  ListsOnTheDevice();
}

}  // namespace release
