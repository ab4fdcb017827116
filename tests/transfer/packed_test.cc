// The packed host layout, against a value-by-value encoder written from its description.

#include <algorithm>
#include <atomic>
#include <cstring>
#include <random>

#include "kvtier/kv_cache.h"
#include "kvtier/stores.h"
#include "server/server_support.h"
#include "transfer/rig.h"

namespace kvtier::test {
namespace {

constexpr HostLayout kPacked = HostLayout::kPacked;
using Values = std::vector<uint16_t>;

struct ReferenceTile {
  Bytes body = Bytes(768);
  Bytes header;
  Bytes tail = Bytes(256);
  bool spills = false;

  explicit ReferenceTile(const uint8_t* bytes) {
    int exponents[512];
    for (int i = 0; i < 512; ++i) {
      const int value = bytes[2 * i] | bytes[2 * i + 1] << 8;
      exponents[i] = value >> 7 & 255;
      body[i] = (value >> 15) << 7 | (value & 127);
    }
    const int largest = *std::ranges::max_element(exponents);
    header.push_back(largest);
    for (int j = 0; j < 256; ++j) {
      for (const int exponent : {exponents[j], exponents[256 + j]}) {
        if (largest - exponent >= 15) header.push_back(exponent);
      }
    }
    spills = largest == 255 || header.size() > 16;
    if (spills) header = {255};
    header.resize(16);
    for (int i = 0; i < 512; ++i) {
      const int code = spills ? exponents[i] % 16 : std::min(largest - exponents[i], 15);
      body[512 + i % 256] |= code << i / 256 * 4;
      if (spills) tail[i % 256] |= exponents[i] / 16 << i / 256 * 4;
    }
  }
};

void Append(const Bytes& more, Bytes& bytes) {
  bytes.insert(bytes.end(), more.begin(), more.end());
}

// `page` is the planes' bytes, one after another.
Bytes ReferencePage(const KvGeometry& geometry, const Bytes& page) {
  struct Mark {
    uint64_t first_tail = 0, tiles = 0, spilled = 0;
  };
  Bytes packed, tails;
  std::vector<Mark> marks;
  const uint8_t* at = page.data();
  for (const PlaneSpec& plane : geometry.planes()) {
    const uint8_t* const end = at + plane.page_bytes;
    while (plane.role != PlaneRole::kOther && plane.page_bytes >= 2048 && at < end) {
      Mark& mark = marks.emplace_back(Mark{tails.size()});
      Bytes headers;
      for (; mark.tiles < 8 && end - at >= 1024; ++mark.tiles, at += 1024) {
        const ReferenceTile tile(at);
        Append(tile.body, packed);
        Append(tile.header, headers);
        Append(tile.tail, tails);
        mark.spilled |= tile.spills << mark.tiles;
      }
      Append(headers, packed);
      if (mark.tiles < 8) break;
    }
    packed.insert(packed.end(), std::exchange(at, end), end);
  }
  const uint64_t heads = packed.size();
  Append(tails, packed);
  for (const Mark& mark : marks) {
    const uint64_t distance = (packed.size() - heads - mark.first_tail) / 8;
    const uint64_t word = 0x9E3779B97F4A7C00 ^ (distance << 16 | mark.tiles << 8 | mark.spilled);
    for (int shift = 0; shift < 64; shift += 8) packed.push_back(word >> shift);
  }
  return packed;
}

// Tiles of every kind: with up to 17 escapes, scattered or together, below any largest exponent;
// with zeros, denormals, infinities and NaNs; and of random bits. A `calm` one never spills.
Bytes MixedTiles(int64_t size, uint64_t seed, bool calm = false) {
  std::mt19937 random(seed);
  Values values((size + 1023) / 1024 * 512);
  std::memcpy(values.data(), RandomBytes(2 * values.size(), seed).data(), 2 * values.size());
  for (size_t first = 0; first < values.size(); first += 512) {
    const int kind = calm ? 7 : random() % 8;
    if (kind == 0) continue;
    const int largest = kind == 1 ? 255 : kind == 2 ? random() % 17 : 15 + random() % 240;
    const auto set = [&](size_t i, int exponent) {
      uint16_t& value = values[first + i % 512];
      value = (value & 0x807F) | std::max(exponent, 0) << 7;
    };
    for (int i = 0; i < 512; ++i) set(i, largest - (values[first + i] >> 7) % 15);
    const size_t start = random();
    const size_t stride = kind == 3 ? 1 : random() | 1;
    for (int i = calm ? 0 : random() % 18; i > 0; --i) {
      set(start + i * stride, largest - 15 - static_cast<int>(random() % (i % 2 ? 3 : 256)));
    }
    if (kind == 4) std::fill_n(&values[first], random() % 2 ? 512 : 100, 0);
  }
  Bytes bytes(size);
  std::memcpy(bytes.data(), values.data(), size);
  return bytes;
}

// Planes of several segments, with a rest, of a rest behind whole segments, too small to pack, and
// of no bf16.
KvGeometry Assorted() {
  using enum PlaneRole;
  return Must(KvGeometry::FromPlanes({{0, 18 * 1024, true, kLatent},
                                      {0, 2048, false, kOther},
                                      {1, 2048, true, kKey},
                                      {1, 7 * 1024 + 1008, false, kValue},
                                      {2, 8 * 1024 + 16, true, kKey},
                                      {2, 1152, true, kValue}},
                                     DType::kBFloat16, 4));
}

class Packed : public OnEachDevice {
 protected:
  DevicePool Pool(const KvGeometry& geometry, int64_t pages) const {
    return Must(DevicePool::Create(device(), geometry, {.pages = pages}));
  }
  TransferEngine Engine(const KvGeometry& geometry, int64_t pages,
                        const TransferEngineOptions& options = {.staging_bytes = kMiB}) const {
    const DevicePool pool = Pool(geometry, pages);
    return Must(TransferEngine::Create(
        pool, Must(HostPool::Create(pool, {.pages = pages, .layout = kPacked})), options));
  }

  void Put(const DevicePool& pool, int64_t page, const Bytes& bytes) const {
    const uint8_t* at = bytes.data();
    for (size_t i = 0; i < pool.planes().size(); ++i) {
      const int64_t size = pool.geometry().planes()[i].page_bytes;
      Upload(device(), pool.planes()[i].At(page), std::exchange(at, at + size), size, stream());
    }
  }
  // Each plane starts on a tile, as the packing does.
  Bytes Fill(const DevicePool& pool, int64_t page, uint64_t seed, bool calm = false) const {
    Bytes bytes;
    for (const PlaneSpec& plane : pool.geometry().planes()) {
      Append(MixedTiles(plane.page_bytes, seed * 100 + bytes.size(), calm), bytes);
    }
    Put(pool, page, bytes);
    return bytes;
  }
  Bytes Get(const DevicePool& pool, int64_t page) const {
    Bytes bytes;
    for (size_t i = 0; i < pool.planes().size(); ++i) {
      const int64_t size = pool.geometry().planes()[i].page_bytes;
      Append(Download(device(), pool.planes()[i].At(page), size, stream()), bytes);
    }
    return bytes;
  }

  static uint8_t* SlotAt(const HostPool& pool, int64_t page) {
    return reinterpret_cast<uint8_t*>(pool.planes()[0].At(page));
  }
  static Bytes Slot(const HostPool& pool, int64_t page) {
    return {SlotAt(pool, page), SlotAt(pool, page) + Must(PackedPageBytes(pool.geometry()))};
  }

  void BackUp(const TransferEngine& engine, const Indices& from, const Indices& to) const {
    Must(Must(engine.Backup(from, to, stream())).Await());
  }
  void Load(const TransferEngine& engine, const Indices& from, const Indices& to) const {
    Must(Must(engine.Load(from, to, stream())).Await());
  }
};
KVTIER_TEST_ON_EACH_DEVICE(Packed);

// Since each device writes the reference's bytes and reads them back, each reads the other's.
TEST_P(Packed, PagesHaveTheDescribedBytesAndComeBackOnEveryPath) {
  const KvGeometry geometries[] = {
      Assorted(), Must(KvGeometry::Mha({.layers = 3, .kv_heads = 1, .head_dim = 128})),
      Must(KvGeometry::Mha({.layers = 2, .kv_heads = 8, .head_dim = 128, .page_size = 1}))};
  const TransferEngineOptions options[] = {
      {.staging_bytes = kMiB},
      {.staging_bytes = kMiB, .path = CopyPath::kStaged},
      {.staging_bytes = 40 * kKiB, .path = CopyPath::kStaged},
      {.staging_bytes = 85 * kKiB, .path = CopyPath::kStaged},
      {.staging_bytes = kMiB, .path = CopyPath::kMapped, .max_kernel_blocks = 1}};
  uint64_t seed = 0;
  for (const KvGeometry& geometry : geometries) {
    for (const TransferEngineOptions& option : options) {
      const TransferEngine engine = Engine(geometry, 6, option);
      const DevicePool& pool = engine.device_pool();
      for (const Indices& host : {Indices{1, 2, 3}, Indices{5, 2, 0}}) {
        SCOPED_TRACE(seed);
        const Indices from = {4, 0, 1};
        const Indices to = {2, 5, 3};
        const bool on_device = seed / 3 % 4 < 2;
        const PlacedList host_list(device(), stream(), host,
                                   on_device && option.path != CopyPath::kStaged);
        std::vector<Bytes> pages;
        for (const int64_t page : from) pages.push_back(Fill(pool, page, ++seed));
        const PlacedList from_list(device(), stream(), from, on_device);
        ASSERT_OK(Must(engine.Backup(from_list, host_list, stream())).Await());
        ASSERT_OK(Must(engine.Load(host_list, to, stream())).Await());
        for (size_t i = 0; i < host.size(); ++i) {
          ASSERT_TRUE(
              SameBytes(Slot(engine.host_pool(), host[i]), ReferencePage(geometry, pages[i])));
          ASSERT_TRUE(SameBytes(Get(pool, to[i]), pages[i]));
        }
      }
      EXPECT_EQ(engine.stats().load.bytes(), 6 * geometry.page_bytes());
      EXPECT_EQ(engine.stats().backup.bytes(), 6 * geometry.page_bytes());
    }
  }
}

TEST_P(Packed, EveryBitPatternComesBack) {
  const KvGeometry geometry = Must(KvGeometry::Mha({.layers = 2, .kv_heads = 8, .head_dim = 128}));
  for (const CopyPath path : {CopyPath::kStaged, CopyPath::kMapped}) {
    const TransferEngine engine = Engine(geometry, 2, {.staging_bytes = kMiB, .path = path});
    // In order, all finite values but the last few are packed. Far apart, all spill.
    for (const uint32_t stride : {1, 40503}) {
      Bytes page;
      for (uint32_t i = 0; i < 65536; ++i) {
        page.push_back(i * stride);
        page.push_back(i * stride >> 8);
      }
      Put(engine.device_pool(), 0, page);
      BackUp(engine, {0}, {1});
      Load(engine, {1}, {1});
      EXPECT_TRUE(SameBytes(Slot(engine.host_pool(), 1), ReferencePage(geometry, page)));
      EXPECT_TRUE(SameBytes(Get(engine.device_pool(), 1), page));
    }
  }
}

TEST_P(Packed, LoadsOnlyTheLayersThatAreAskedFor) {
  for (const CopyPath path : {CopyPath::kStaged, CopyPath::kMapped}) {
    const TransferEngine engine = Engine(Assorted(), 2, {.staging_bytes = kMiB, .path = path});
    const Bytes source = Fill(engine.device_pool(), 0, 1);
    Bytes expected = Fill(engine.device_pool(), 1, 2);
    BackUp(engine, {0}, {1});
    ASSERT_OK(Must(engine.LoadLayers(Indices{1}, Indices{1}, {1, 2}, stream())).Await());
    std::copy_n(&source[20 * 1024], 9 * 1024 + 1008, &expected[20 * 1024]);
    EXPECT_TRUE(SameBytes(Get(engine.device_pool(), 1), expected));
  }
}

TEST_P(Packed, EachLayerOfALargeLoadIsThereOnceItIsWaitedFor) {
  constexpr int64_t kPages = 32;
  constexpr int64_t kPlaneBytes = kPages * 32 * kKiB;
  const KvGeometry geometry = Must(KvGeometry::Mha({.layers = 6, .kv_heads = 8, .head_dim = 128}));
  const Bytes tiles = MixedTiles(kPlaneBytes + 12 * kKiB, 1);
  for (const CopyPath path : {CopyPath::kAuto, CopyPath::kStaged}) {
    const TransferEngine engine =
        Engine(geometry, 2 * kPages, {.staging_bytes = 16 * kMiB, .path = path});
    const absl::Span<const PlaneView> planes = engine.device_pool().planes();
    for (size_t i = 0; i < planes.size(); ++i) {
      Upload(device(), planes[i].base, &tiles[i * kKiB], kPlaneBytes, stream());
    }
    const Indices host = Sequence(5, kPages);
    BackUp(engine, Sequence(0, kPages), host);
    const Transfer load = Must(engine.Load(host, Sequence(kPages, kPages), stream()));
    for (size_t i = 0; i < planes.size(); ++i) {
      ASSERT_OK(load.WaitLayer(i / 2, stream()));
      EXPECT_TRUE(SameBytes(Download(device(), planes[i].At(kPages), kPlaneBytes, stream()),
                            {&tiles[i * kKiB], &tiles[i * kKiB] + kPlaneBytes}));
    }
  }
}

TEST_P(Packed, ASlotKeepsNothingOfWhatItHeldBefore) {
  for (const CopyPath path : {CopyPath::kStaged, CopyPath::kMapped}) {
    const TransferEngine engine = Engine(Assorted(), 1, {.staging_bytes = kMiB, .path = path});
    const HostPool& host = engine.host_pool();
    const int64_t size = Must(PackedPageBytes(Assorted()));
    Bytes unmarked = RandomBytes(size, 1);
    std::fill(unmarked.end() - 64, unmarked.end(), 0);
    for (const Bytes& before :
         {RandomBytes(size, 2), unmarked, ReferencePage(Assorted(), RandomBytes(size, 3))}) {
      std::ranges::copy(before, SlotAt(host, 0));
      const Bytes page = Fill(engine.device_pool(), 0, 4, /*calm=*/true);
      BackUp(engine, {0}, {0});
      EXPECT_TRUE(SameBytes(Slot(host, 0), ReferencePage(Assorted(), page)));
    }
  }
}

TEST_P(Packed, PagesThatDoNotSpillLeaveTheTailsAlone) {
  const KvGeometry geometry = SmallMha();
  const TransferEngine engine = Engine(geometry, 2);
  const Bytes page = Fill(engine.device_pool(), 0, 1, /*calm=*/true);
  BackUp(engine, {0}, {0});
  const int64_t tiles = geometry.page_bytes() / 1024;
  uint8_t* const tails = SlotAt(engine.host_pool(), 0) + tiles * 784;
  std::fill_n(tails, tiles * 256, 0xAB);
  BackUp(engine, {0}, {0});
  Load(engine, {0}, {1});
  EXPECT_EQ(std::count(tails, tails + tiles * 256, 0xAB), tiles * 256);
  EXPECT_TRUE(SameBytes(Get(engine.device_pool(), 1), page));
}

TEST_P(Packed, ADamagedPageReachesOnlyItsOwnDestination) {
  const int64_t size = Must(PackedPageBytes(Assorted()));
  for (const CopyPath path : {CopyPath::kStaged, CopyPath::kMapped}) {
    const DevicePool pool = Pool(Assorted(), 3);
    // Exactly one page, so that a sanitizer sees any access beyond it.
    const Buffer slot = Must(device().AllocatePinned(size));
    const TransferEngine engine =
        Must(TransferEngine::Create(pool, Must(HostPool::Borrow(pool, kPacked, slot.data(), 1)),
                                    {.staging_bytes = kMiB, .path = path}));
    const Bytes before = Fill(pool, 0, 1);
    const Bytes after = Fill(pool, 2, 2);
    for (const Bytes& damaged : {RandomBytes(size, 3), Bytes(size, 0xFF), Bytes(size, 0xF0)}) {
      std::memcpy(slot.data(), damaged.data(), size);
      Load(engine, {0}, {1});
      EXPECT_TRUE(SameBytes(Get(pool, 0), before));
      EXPECT_TRUE(SameBytes(Get(pool, 2), after));
    }
  }
}

TEST_P(Packed, SkipsABadPairOfAListInDeviceMemory) {
  for (const CopyPath path : {CopyPath::kStaged, CopyPath::kMapped}) {
    const TransferEngine engine = Engine(Assorted(), 3, {.staging_bytes = kMiB, .path = path});
    const DevicePool& pool = engine.device_pool();
    const Bytes kept = Fill(pool, 0, 1);
    const Bytes moved = Fill(pool, 1, 2);
    BackUp(engine, {1, 0}, {1, 0});
    const Indices host = {0, 2};
    const PlacedList from(device(), stream(), {3, 1}, /*on_device=*/true);
    EXPECT_TRUE(
        Fails(Must(engine.Backup(from, host, stream())).Await(), absl::StatusCode::kOutOfRange));
    EXPECT_TRUE(SameBytes(Slot(engine.host_pool(), 0), ReferencePage(Assorted(), kept)));
    const PlacedList to(device(), stream(), {-1, 2}, /*on_device=*/true);
    EXPECT_TRUE(
        Fails(Must(engine.Load(host, to, stream())).Await(), absl::StatusCode::kOutOfRange));
    EXPECT_TRUE(SameBytes(Get(pool, 2), moved));
  }
}

TEST_P(Packed, TakesSlotsOnlyIfTheyFillTheirPages) {
  const TransferEngine engine = Engine(SmallMha(), 2);
  const Bytes page = Fill(engine.device_pool(), 1, 1);
  ASSERT_OK(Must(engine.Backup(SlotsOf({1}, 16), SlotsOf({0}, 16), stream(), kSlots)).Await());
  EXPECT_TRUE(SameBytes(Slot(engine.host_pool(), 0), ReferencePage(SmallMha(), page)));
  EXPECT_TRUE(IsInvalid(engine.Load(Sequence(0, 5), Sequence(0, 5), stream(), kSlots),
                        {"packed", "whole pages"}));
}

TEST_P(Packed, RefusesByNameWhatItCannotDo) {
  const auto refusal = [&](const KvGeometry& geometry) {
    absl::Status status =
        HostPool::Create(Pool(geometry, 1), {.pages = 1, .layout = kPacked}).status();
    EXPECT_EQ(PackedPageBytes(geometry).status(), status);
    return status;
  };
  EXPECT_TRUE(IsInvalid(refusal(Must(KvGeometry::Mla({.layers = 1, .dtype = DType::kFloat16}))),
                        {"bf16", "fp16"}));
  EXPECT_TRUE(IsInvalid(refusal(SmallMha(2, 128, 1)), {"at least 2048 bytes"}));
  EXPECT_TRUE(IsInvalid(refusal(Must(SmallMha().WithSidePlanes({{1, 24}}))), {"layer 1", "24"}));

  const DevicePool pool = Pool(SmallMha(1), 1);
  const HostPool host = Must(HostPool::Create(pool, {.pages = 1, .layout = kPacked}));
  EXPECT_TRUE(Fails(host.View(0, PlaneRole::kKey), absl::StatusCode::kFailedPrecondition));
  EXPECT_TRUE(IsInvalid(HostPool::Borrow(pool, kPacked, SlotAt(host, 0) + 4, 1), {"address"}));
  EXPECT_TRUE(IsInvalid(TransferEngine::Create(pool, host, {.path = CopyPath::kDirect}),
                        {"kDirect", "packed"}));
  EXPECT_TRUE(IsInvalid(TransferEngine::Create(pool, host, {.staging_bytes = 40 * kKiB - 1}),
                        {"staging_bytes", "packed"}));

  const Buffer memory = Must(device().Allocate(32 * kKiB));
  const auto engine_on = [&](int64_t offset, int64_t token_stride) {
    const PlaneView keys = {memory.data(), 16 * token_stride, token_stride};
    const PlaneView values = {keys.base + 16 * kKiB + offset, keys.page_stride, token_stride};
    return TransferEngine::Create(
        Must(DevicePool::Borrow(device(), SmallMha(1), {{keys, values}, 1})), host);
  };
  EXPECT_TRUE(IsInvalid(engine_on(0, 512), {"packed", "gaps"}));
  EXPECT_TRUE(IsInvalid(engine_on(8, 256), {"packed", "planes[1]"}));
}

TEST(PackedPageBytes, IsAtMostTwoPercentMore) {
  for (int64_t bytes = 2048; bytes < 20 * kKiB; bytes += 16) {
    const KvGeometry geometry =
        Must(KvGeometry::FromPlanes({{0, bytes, false, PlaneRole::kKey}}, DType::kBFloat16, 1));
    ASSERT_LE(Must(PackedPageBytes(geometry)) * 100, bytes * 102) << bytes;
  }
}

TEST_P(Packed, ShardsLieSideBySideInAServersPage) {
  const int64_t shard = Must(PackedPageBytes(Assorted()));
  const TempDirectory directory;
  HostCacheServerOptions options;
  options.socket = directory / "socket";
  options.bytes = kMiB;
  const HostCacheServer server = Must(HostCacheServer::Start(options));
  const HostCache cache =
      Must(HostCache::Connect(options.socket, {2 * shard}, {.timeout = kPatient}));
  const Indices ids = Must(cache.Reserve(Topic(1, 2))).pages;
  const DevicePool pool = Pool(Assorted(), 4);
  Bytes expected;
  for (const int rank : {0, 1}) {
    const HostPool host = Must(HostPool::Attach(pool, cache, rank * shard, kPacked));
    const std::shared_ptr<void> pin = Must(host.KeepPinned(ids));
    const TransferEngine engine = Must(TransferEngine::Create(
        pool, host,
        {.staging_bytes = kMiB, .path = rank == 0 ? CopyPath::kStaged : CopyPath::kMapped}));
    const Bytes page = Fill(pool, 1, rank);
    BackUp(engine, {0, 1}, ids);
    Load(engine, ids, {2, 3});
    EXPECT_TRUE(SameBytes(Get(pool, 3), page));
    Append(ReferencePage(Assorted(), page), expected);
  }
  EXPECT_TRUE(SameBytes(BytesIn(cache, ids[1]), expected));
  EXPECT_TRUE(IsInvalid(HostPool::Attach(pool, cache, shard + 8, kPacked), {"when packed"}));
  EXPECT_TRUE(IsInvalid(HostPool::Attach(pool, cache, 4, kPacked), {"offset is 4"}));
  EXPECT_TRUE(
      IsInvalid(HostPool::Attach(pool, cache, 0, HostLayout::kLayerFirst), {"layer_first"}));
}

TEST_P(Packed, APackedAndAPlainCacheKeepTheirOwnPagesInOneStore) {
  const TempDirectory directory;
  const std::shared_ptr<PageStore> store =
      Must(OpenDiskStore({.directory = directory.path(), .bytes = 8 * kMiB}));
  const ModelIdentity identity = {.model = "model", .weights_version = "2"};
  const std::vector<Token> tokens = {1, 2, 3, 4, 5};
  Bytes computed;
  // What a new cache finds as the request's first page. If nothing, it computes one.
  const auto serve = [&](HostLayout layout, uint64_t seed) {
    const DevicePool pool = Pool(Assorted(), 2);
    const KvCache cache = Must(KvCache::Create(
        pool, Must(HostPool::Create(pool, {.pages = 4, .layout = layout})),
        {.identity = {"model"}, .transfer = {.staging_bytes = kMiB}, .storage = {store}}));
    Must(cache.SetWeightsVersion(identity.weights_version));
    const auto sequence =
        Must(cache.Begin(Must(Must(cache.StartPrefetch(tokens)).Take(absl::InfiniteDuration()))));
    const bool hit = sequence.cached_tokens() == 4;
    Step step = Must(cache.Prepare({{sequence, hit ? 1 : 5}}, stream()));
    Must(step.WaitLayer(2, stream()));
    const PageId page = sequence.pages().front();
    const Bytes found = hit ? Get(pool, page) : Bytes();
    if (!hit) computed = Fill(pool, page, seed);
    Must(step.Commit(stream()));
    Must(cache.Drain());
    return found;
  };
  EXPECT_TRUE(serve(kPacked, 1).empty());
  const Bytes packed = computed;
  EXPECT_TRUE(serve(HostLayout::kPageMajor, 2).empty());
  const Bytes plain = computed;
  EXPECT_TRUE(SameBytes(serve(kPacked, 3), packed));
  EXPECT_TRUE(SameBytes(serve(HostLayout::kPageMajor, 4), plain));

  const PageHasher hasher = Must(Must(PageHasher::Create(identity, Assorted())).WithPackedPages());
  const PageKey key = Must(hasher.Keys(tokens)).front();
  Bytes stored(Must(PackedPageBytes(Assorted())));
  const std::string name(key.bytes.begin(), key.bytes.end());
  const PageStore::Read read = {name, {reinterpret_cast<std::byte*>(stored.data()), stored.size()}};
  ASSERT_OK(store->Get({read}, absl::InfiniteFuture()).front());
  EXPECT_TRUE(SameBytes(stored, ReferencePage(Assorted(), packed)));
}

// Lists every key. Its reads break off before a page's last bytes, where the marks are.
class TornStore : public PageStore {
 public:
  std::atomic<int> reads = 0;
  Bytes stored;

 private:
  using Keys = absl::Span<const std::string_view>;
  using Results = absl::Span<absl::Status>;

  void DoContains(Keys, absl::Time, Results results) override {
    std::ranges::fill(results, absl::OkStatus());
  }
  void DoGet(absl::Span<const Read> all, absl::Time, Results results) override {
    for (const Read& read : all) std::memset(read.page.data(), 0xAB, read.page.size() - 64);
    reads += all.size();
    std::ranges::fill(results, absl::NotFoundError("torn"));
  }
  void DoPut(absl::Span<const Write> all, absl::Time, Results results) override {
    const auto* bytes = reinterpret_cast<const uint8_t*>(all.front().page.data());
    stored.assign(bytes, bytes + all.front().page.size());
    std::ranges::fill(results, absl::OkStatus());
  }
  void DoErase(Keys, absl::Time, Results) override {}
};

TEST_P(Packed, AStoredPageHoldsNothingOfAFetchThatFailedInItsSlot) {
  const DevicePool pool = Pool(Assorted(), 2);
  const HostPool host = Must(HostPool::Create(pool, {.pages = 1, .layout = kPacked}));
  std::ranges::copy(ReferencePage(Assorted(), Fill(pool, 0, 1, /*calm=*/true)), SlotAt(host, 0));
  const auto store = std::make_shared<TornStore>();
  const KvCache cache = Must(KvCache::Create(
      pool, host,
      {.identity = {"model"}, .transfer = {.staging_bytes = kMiB}, .storage = {store}}));
  const std::vector<Token> tokens = {1, 2, 3, 4, 5};
  const auto sequence =
      Must(cache.Begin(Must(Must(cache.StartPrefetch(tokens)).Take(absl::InfiniteDuration()))));
  ASSERT_EQ(store->reads, 1);
  Step step = Must(cache.Prepare({{sequence, 5}}, stream()));
  Must(step.WaitLayer(2, stream()));
  const Bytes page = Fill(pool, sequence.pages().front(), 2, /*calm=*/true);
  Must(step.Commit(stream()));
  Must(cache.Drain());
  EXPECT_TRUE(SameBytes(store->stored, ReferencePage(Assorted(), page)));
}

}  // namespace
}  // namespace kvtier::test
