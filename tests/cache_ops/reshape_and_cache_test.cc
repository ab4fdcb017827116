#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "cache_ops/model.h"
#include "support/hold.h"

namespace kvtier::test {
namespace {

using enum DType;
using enum PlaneRole;

class ReshapeAndCache : public CacheOpsFixture {
 protected:
  // Writes fresh rows to fresh caches, then gathers the same slots in reverse.
  void RoundTrip(DType rows, int64_t pages, const MhaShape& shape, Indices slots,
                 const std::vector<float>& key_scales = {},
                 const std::vector<float>& value_scales = {}) {
    const Cache keys = NewCache(kKey, pages, shape);
    const Cache values = NewCache(kValue, pages, shape);
    const auto rows_for = [&](const Cache& cache) {
      return NewRows(rows, slots.size(), shape.kv_heads, cache.view.head_dim);
    };
    Write(rows_for(keys), rows_for(values), keys, values, slots, key_scales, value_scales);
    std::reverse(slots.begin(), slots.end());
    Gather(rows_for(keys), rows_for(values), keys, values, slots, key_scales, value_scales);
  }

  // Sends one token through K and V, with a head for each scale and `elements` in every head.
  template <typename Element>
  void Convert(DType dtype, DType fp8, const std::vector<Element>& elements,
               const std::vector<float>& scales) {
    const int heads = scales.size();
    const int size = elements.size();
    const Rows rows = NewRows(dtype, 1, heads, size);
    for (int head = 0; head < heads; ++head) {
      rows.memory->Put(head * size * sizeof(Element), elements.data(), size * sizeof(Element));
    }
    const MhaShape shape = {.kv_heads = heads, .head_dim = size, .dtype = fp8, .page_size = 1};
    const Cache keys = NewCache(kKey, 1, shape);
    Write(rows, rows, keys, NewCache(kValue, 1, shape), {0}, scales, {});
  }
};
KVTIER_TEST_ON_EACH_DEVICE(ReshapeAndCache);

TEST_P(ReshapeAndCache, HandlesRunsOfSlotsScatteredSlotsAndBothInOneCall) {
  for (const DeviceLayout layout : kLayouts) {
    for (const DType dtype : {kFloat8E4M3, kBFloat16, kFloat32}) {
      Indices slots = PagedSlots(70, 8, 16, random_);
      for (const int64_t slot : Distinct(45, 8 * 16, random_)) slots.push_back(8 * 16 + slot);
      slots[20] = slots[100] = -1;
      RoundTrip(dtype, 16, {.kv_heads = 3, .head_dim = 48, .dtype = dtype, .layout = layout},
                slots);
    }
  }
  EXPECT_TRUE(AllAsExpected());
  EXPECT_OK(ops().TakeIndexError());
}

TEST_P(ReshapeAndCache, TakesValuesNarrowerOrWiderThanKeys) {
  for (const DeviceLayout layout : kLayouts) {
    for (const int value_dim : {128, 5, 256}) {
      RoundTrip(kBFloat16, 8,
                {.kv_heads = 2, .head_dim = 192, .value_head_dim = value_dim, .layout = layout},
                Distinct(37, 8 * 16, random_));
    }
  }
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(ReshapeAndCache, TakesAnyStridesAndAlignment) {
  Memory* memory[4];
  for (Memory*& one : memory) one = &NewMemory(kScrambledBytes);
  for (int round = 0; round < 300; ++round) {
    const DType dtype = kRowDTypes[random_() % 3];
    const DType cache_dtype = random_() % 2 == 0 ? dtype : kFp8DTypes[random_() % 2];
    const DType rows_dtype = random_() % 8 == 0 ? cache_dtype : dtype;
    const int grain = std::min(1 << random_() % 7, 16);
    const int heads = 1 + random_() % 3;
    const int page_size = 1 + random_() % 7;
    const Indices slots = Distinct(1 + random_() % (5 * page_size), 5 * page_size, random_);
    const auto make = [&](int side) {
      const int size = grain * (1 + random_() % 4);
      const int groups[] = {0, 0, grain, side == 0 ? size : 1};
      return std::pair(
          ScrambledRows(*memory[side], {nullptr, rows_dtype, std::ssize(slots), heads, size}, grain,
                        random_),
          ScrambledCache(*memory[2 + side],
                         {.dtype = cache_dtype,
                          .pages = 5,
                          .page_size = page_size,
                          .heads = heads,
                          .head_dim = size,
                          .group = groups[random_() % 4]},
                         grain, random_));
    };
    const auto [key, keys] = make(0);
    const auto [value, values] = make(1);
    std::vector<float> scales(heads);
    std::iota(scales.begin(), scales.end(), 0.3f);
    if (round % 2 == 0) {
      Write(key, value, keys, values, slots, scales, {1.7f});
    } else {
      Gather(key, value, keys, values, slots, {1.7f}, scales);
    }
    ASSERT_TRUE(AllAsExpected()) << "round " << round;
  }
}

TEST_P(ReshapeAndCache, UsesAnAccessWidthThatSuitsBothPointersAndAllStrides) {
  const MhaShape shape = {.kv_heads = 1, .head_dim = 36};
  for (const auto& [rows_shift, cache_shift] : {std::pair(0, 0), {2, 0}, {0, 2}}) {
    Rows rows = NewRows(kBFloat16, 2, 1, 36);
    rows.view.data = rows.memory->data() + rows_shift;
    rows.view.tokens = 4;
    rows.view.token_stride = 0;
    Cache keys = DenseCache(NewMemory(DenseBytes(2, shape)), kKey, 1, shape);
    keys.view.data = keys.memory->data() + cache_shift;
    Write(rows, rows, keys, NewCache(kValue, 1, shape), {0, 1, 2, 3});
  }
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(ReshapeAndCache, JoinsAndSplitsMlaRows) {
  for (const DType cache_dtype : {kBFloat16, kFloat8E4M3}) {
    for (const auto& [latent_dim, rope_dim] : {std::pair(512, 64), {20, 6}, {64, 0}}) {
      const Cache cache = NewCache(
          kKey, 6, {.kv_heads = 1, .head_dim = latent_dim + rope_dim, .dtype = cache_dtype});
      const Indices slots = Distinct(41, 6 * 16, random_);
      const std::vector<float> scale = {0.37f};
      for (const bool gather : {false, true}) {
        const Rows latent = NewRows(kBFloat16, 41, 1, latent_dim);
        const Rows rope = NewRows(kBFloat16, 41, 1, rope_dim);
        const auto call = gather ? &CacheOps::GatherAndSplit : &CacheOps::ConcatAndCache;
        ASSERT_OK((ops().*call)(latent.view, rope.view, cache.view, OnDevice(slots), stream(),
                                OnDevice(scale)));
        const auto expect = gather ? ExpectGather : ExpectWrite;
        expect(latent, Columns(cache, 0, latent_dim), slots, scale);
        expect(rope, Columns(cache, latent_dim, rope_dim), slots, scale);
      }
    }
  }
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(ReshapeAndCache, ScalesFp8ByTensorOrByHeadAndIgnoresScalesOtherwise) {
  for (const DeviceLayout layout : kLayouts) {
    for (const DType rows : kRowDTypes) {
      for (const DType cache : {kFloat8E4M3, kFloat8E5M2, rows}) {
        const MhaShape shape = {.kv_heads = 3, .head_dim = 32, .dtype = cache, .layout = layout};
        Indices slots = PagedSlots(24, 2, 16, random_);
        for (const int64_t slot : Distinct(20, 32, random_)) slots.push_back(32 + slot);
        RoundTrip(rows, 4, shape, slots, {0.1f, 3.0f, 77.7f}, {0.023f});
      }
    }
  }
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(ReshapeAndCache, StoresKnownFp8Codes) {
  const std::vector<float> values = {2, -2,    34,      38,      896,      1e9f, -INFINITY, NAN,
                                     0, -0.0f, 0x1p-8f, 0x1p-9f, 0x1p-15f, 36,   44,        1000};
  const Bytes e4m3 = {0x38, 0xB8, 0x58, 0x5A, 0x7E, 0x7E, 0xFE, 0x7F,
                      0x00, 0x80, 0x01, 0x00, 0x00, 0x59, 0x5B, 0x7E};
  const Bytes e5m2 = {0x3C, 0xBC, 0x4C, 0x4D, 0x5F, 0x7B, 0xFB, 0x7F,
                      0x00, 0x80, 0x18, 0x14, 0x01, 0x4C, 0x4E, 0x60};
  const Rows rows = NewRows(kFloat32, 1, 1, 16);
  rows.memory->Put(0, values.data(), 16 * sizeof(float));
  for (const auto& [dtype, codes] : {std::pair(kFloat8E4M3, e4m3), {kFloat8E5M2, e5m2}}) {
    const MhaShape shape = {.kv_heads = 1, .head_dim = 16, .dtype = dtype};
    const Cache keys = NewCache(kKey, 1, shape);
    Write(rows, rows, keys, NewCache(kValue, 1, shape), {0}, {2});
    EXPECT_EQ(Download(device(), keys.view.data, 16, stream()), codes);
  }
}

TEST_P(ReshapeAndCache, RoundsEvery16BitValueExactly) {
  std::vector<uint16_t> all(1 << 16);
  std::iota(all.begin(), all.end(), 0);
  for (const DType dtype : {kFloat16, kBFloat16}) {
    for (const DType fp8 : kFp8DTypes) {
      Convert(dtype, fp8, all,
              {3, 0.0123f, 0x1.FFFFFEp-60f, 0x1p60f, 1e-41f, 3e38f, -7, 0, -INFINITY, NAN});
    }
  }
  EXPECT_TRUE(AllAsExpected());
}

// Multiplying by the scale's reciprocal would put some of these on the wrong side.
TEST_P(ReshapeAndCache, RoundsQuotientsNextToATieExactly) {
  std::uniform_real_distribution<float> exponent(-125, 110);
  for (const DType fp8 : kFp8DTypes) {
    for (int round = 0; round < 40; ++round) {
      const float scale = std::exp2(exponent(random_));
      std::vector<uint32_t> elements;
      for (uint32_t code = 0; code < 123; ++code) {
        const float tie = (ValueOf(fp8, code) + ValueOf(fp8, code + 1)) / 2 * scale;
        for (int ulps = -4; ulps < 4; ++ulps)
          elements.push_back(std::bit_cast<uint32_t>(tie) + ulps);
      }
      Convert(kFloat32, fp8, elements, {scale});
    }
  }
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(ReshapeAndCache, GathersEveryFp8CodeExactly) {
  Bytes codes(256);
  std::iota(codes.begin(), codes.end(), 0);
  const std::vector<float> scales = {1, 0.0123f, 200, 1e-6f, 1e-39f, 3e36f, -7, 0};
  for (const DType fp8 : kFp8DTypes) {
    const Cache cache = NewCache(kKey, 1, {.kv_heads = 8, .head_dim = 256, .dtype = fp8});
    for (int head = 0; head < 8; ++head) cache.memory->Put(head * 256, codes.data(), 256);
    for (const DType dtype : kRowDTypes) {
      Gather(NewRows(dtype, 1, 8, 256), NewRows(dtype, 1, 8, 256), cache, cache, {0}, scales, {});
    }
  }
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(ReshapeAndCache, LeavesEverythingAloneForPaddingRows) {
  const std::vector<uint16_t> nans(8 * 64, 0x7FC0);
  for (const DeviceLayout layout : kLayouts) {
    for (const Indices& slots : {Indices{5, -1, 9, -1, -1, -1, -1, -1}, Indices{7, 30, 2}}) {
      const MhaShape shape = {.kv_heads = 8, .head_dim = 64, .layout = layout};
      const Rows rows = NewRows(kBFloat16, 8, 8, 64);
      for (int row = 0; row < 8; ++row) {
        if (row >= slots.size() || slots[row] < 0) rows.memory->Put(row * 1024, nans.data(), 1024);
      }
      const Cache keys = NewCache(kKey, 2, shape);
      const Cache values = NewCache(kValue, 2, shape);
      Write(rows, rows, keys, values, slots);
      Gather(NewRows(kBFloat16, 8, 8, 64), NewRows(kBFloat16, 8, 8, 64), keys, values, slots);
    }
  }
  EXPECT_TRUE(AllAsExpected());
  EXPECT_OK(ops().TakeIndexError());
}

TEST_P(ReshapeAndCache, SkipsASlotPastTheEndAndReportsItOnce) {
  for (const DeviceLayout layout : kLayouts) {
    const MhaShape shape = {.kv_heads = 2, .head_dim = 16, .layout = layout};
    const Cache keys = NewCache(kKey, 2, shape);
    const Cache values = NewCache(kValue, 2, shape);
    const Rows key = NewRows(kBFloat16, 4, 2, 16);
    const Rows value = NewRows(kBFloat16, 4, 2, 16);
    for (const int64_t bad : {int64_t{32}, (int64_t{1} << 32) + 3, INT64_MAX}) {
      const Indices slots = {31, INT64_MIN, bad, 0};
      ASSERT_OK(ops().ReshapeAndCache(key.view, value.view, keys.view, values.view, OnDevice(slots),
                                      stream()));
      ExpectWrite(key, keys, slots);
      ExpectWrite(value, values, slots);
      EXPECT_TRUE(AllAsExpected());
      EXPECT_TRUE(Fails(ops().TakeIndexError(), absl::StatusCode::kOutOfRange,
                        {absl::StrCat("slots[2] was ", bad)}));
      EXPECT_OK(ops().TakeIndexError());
    }
    Gather(key, value, keys, values, {4, 32});
    EXPECT_TRUE(AllAsExpected());
    EXPECT_TRUE(Fails(ops().TakeIndexError(), absl::StatusCode::kOutOfRange, {"slots[1] was 32"}));
  }
}

TEST_P(ReshapeAndCache, OnlyQueuesAndReadsItsSlotsInStreamOrder) {
  const MhaShape shape = {.kv_heads = 2, .head_dim = 16};
  const Cache keys = NewCache(kKey, 3, shape);
  const Cache values = NewCache(kValue, 3, shape);
  const Rows rows = NewRows(kBFloat16, 2, 2, 16);
  const IndexList slots = OnDevice(Indices{0, 1});
  const Indices later = {17, 48};
  const IndexList later_slots = OnDevice(later);
  const Indices from = {1};
  const Indices to = {2};

  Hold hold(device(), stream());
  ASSERT_OK(device().Copy(const_cast<void*>(slots.data()), later_slots.data(), 16, stream()));
  ASSERT_OK(ops().ReshapeAndCache(rows.view, rows.view, keys.view, values.view, slots, stream()));
  ASSERT_OK(ops().CopyBlocks({keys.view}, {values.view}, from, to, stream()));
  EXPECT_OK(ops().TakeIndexError());
  hold.Release();

  for (const Cache& cache : {keys, values}) {
    ExpectWrite(rows, cache, later);
    ExpectCopies(cache, from, to);
  }
  EXPECT_TRUE(AllAsExpected());
  EXPECT_TRUE(Fails(ops().TakeIndexError(), absl::StatusCode::kOutOfRange));
}

TEST_P(ReshapeAndCache, EachOfManyCallsQueuedTogetherSeesTheOneBefore) {
  for (const DeviceLayout layout : {DeviceLayout::kTokenMajor, DeviceLayout::kBlocked}) {
    const MhaShape shape = {.kv_heads = 2, .head_dim = 64, .layout = layout};
    const Cache keys = NewCache(kKey, 32, shape);
    const Cache values = NewCache(kValue, 32, shape);
    const Rows key = NewRows(kBFloat16, 512, 2, 64);
    const Rows value = NewRows(kBFloat16, 512, 2, 64);
    const Indices to = Distinct(512, 512, random_);
    const Indices from = Distinct(512, 512, random_);
    const IndexList lists[] = {OnDevice(to), OnDevice(from)};
    constexpr int kRounds = 10;

    Hold hold(device(), stream());
    for (int round = 0; round < kRounds; ++round) {
      ASSERT_OK(
          ops().ReshapeAndCache(key.view, value.view, keys.view, values.view, lists[0], stream()));
      ASSERT_OK(ops().Gather(key.view, value.view, keys.view, values.view, lists[1], stream()));
    }
    hold.Release();
    for (int round = 0; round < kRounds; ++round) {
      for (const auto& [rows, cache] : {std::pair(key, keys), {value, values}}) {
        ExpectWrite(rows, cache, to);
        ExpectGather(rows, cache, from);
      }
    }
  }
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(ReshapeAndCache, WritesAndGathersOneLayerOfAPool) {
  for (const DeviceLayout layout : kLayouts) {
    const MhaShape shape = {
        .layers = 2, .kv_heads = 2, .head_dim = 32, .value_head_dim = 16, .layout = layout};
    std::vector<Cache> caches;
    BorrowedMemory memory = {.pages = 4};
    for (const PlaneRole role : {kKey, kValue, kKey, kValue}) {
      const Cache& cache = caches.emplace_back(NewCache(role, 4, shape));
      memory.planes.push_back({cache.memory->data(), cache.bytes() / 4, cache.bytes() / 4 / 16});
    }
    const DevicePool pool =
        Must(DevicePool::Borrow(device(), Must(KvGeometry::Mha(shape)), memory));
    const Rows key = NewRows(kBFloat16, 20, 2, 32);
    const Rows value = NewRows(kBFloat16, 20, 2, 16);
    const Indices slots = Distinct(20, 64, random_);
    ASSERT_OK(ops().ReshapeAndCache(key.view, value.view, pool, 1, OnDevice(slots), stream()));
    ExpectWrite(key, caches[2], slots);
    ExpectWrite(value, caches[3], slots);
    ASSERT_OK(ops().Gather(key.view, value.view, pool, 0, OnDevice(slots), stream()));
    ExpectGather(key, caches[0], slots);
    ExpectGather(value, caches[1], slots);
  }
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(ReshapeAndCache, FollowsTheStridesOfABorrowedMlaPool) {
  const MlaShape shape = {.layers = 2, .latent_dim = 32, .rope_dim = 8, .dtype = kFloat8E5M2};
  // Each token's row holds both layers.
  const Cache both = NewCache(kKey, 3, {.kv_heads = 1, .head_dim = 80, .dtype = kFloat8E5M2});
  std::byte* base = both.memory->data();
  const DevicePool pool =
      Must(DevicePool::Borrow(device(), Must(KvGeometry::Mla(shape)),
                              {{{base, 16 * 80, 80}, {base + 40, 16 * 80, 80}}, 3}));
  const Rows latent = NewRows(kFloat16, 9, 1, 32);
  const Rows rope = NewRows(kFloat16, 9, 1, 8);
  const Indices slots = Distinct(9, 48, random_);
  const std::vector<float> scale = {2.5f};
  ASSERT_OK(ops().ReshapeAndCache(latent.view, rope.view, pool, 1, OnDevice(slots), stream(),
                                  {.key = OnDevice(scale)}));
  ExpectWrite(latent, Columns(both, 40, 32), slots, scale);
  ExpectWrite(rope, Columns(both, 72, 8), slots, scale);
  ASSERT_OK(ops().CopyBlocks(pool, Indices{2}, Indices{0}, stream()));
  ExpectCopies(both, {2}, {0});
  EXPECT_TRUE(AllAsExpected());
}

}  // namespace
}  // namespace kvtier::test
