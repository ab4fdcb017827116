#include <algorithm>

#include "cache_ops/model.h"

namespace kvtier::test {
namespace {

using enum DType;
using enum PlaneRole;

class Sizes : public CacheOpsFixture {
 protected:
  // For the tests that go through gigabytes. The seeded device runs the same code as the CPU, and
  // ThreadSanitizer would need several times as much memory to see nothing new.
  bool TooLargeHere() const {
#ifdef __SANITIZE_THREAD__
    return true;
#else
    return is_seeded();
#endif
  }

  // Writes 83 tokens, copies 256 sources to two destinations each if asked, and gathers.
  void CheckShape(Memory& key_memory, Memory& value_memory, int64_t pages, const MhaShape& shape,
                  bool copy) {
    SCOPED_TRACE(Must(KvGeometry::Mha(shape)).ToString());
    const Cache keys = DenseCache(key_memory, kKey, pages, shape);
    const Cache values = DenseCache(value_memory, kValue, pages, shape);
    const int64_t fused_bytes = 83 * 3 * 8 * shape.head_dim * DTypeBytes(shape.dtype);
    const auto slice = [&](Memory& memory, int number) {
      return FusedRows(memory, number, shape.dtype, 83, 8, shape.head_dim);
    };
    Memory input(device(), stream(), fused_bytes);
    Memory output(device(), stream(), fused_bytes);
    Indices slots = Distinct(83, pages * shape.page_size - 1, random_);
    slots[0] = pages * shape.page_size - 1;
    Write(slice(input, 1), slice(input, 2), keys, values, slots);
    Gather(slice(output, 1), slice(output, 2), keys, values, slots);
    if (copy) {
      const Indices chosen = Distinct(3 * 256, pages, random_);
      Indices sources;
      for (int i = 0; i < 2 * 256; ++i) sources.push_back(chosen[i / 2]);
      Copy({keys}, {values}, sources, {chosen.begin() + 256, chosen.end()}, random_() % 2 == 0);
    }
    EXPECT_TRUE(key_memory.AsExpected(keys.bytes()));
    EXPECT_TRUE(value_memory.AsExpected(values.bytes()));
    EXPECT_TRUE(output.AsExpected());
  }
};
KVTIER_TEST_ON_EACH_DEVICE(Sizes);

TEST_P(Sizes, WholeCachesMatchForEveryCommonShape) {
  if (TooLargeHere()) GTEST_SKIP() << "too large for this device or sanitizer";
  const int64_t most = DenseBytes(1024, {1, 8, 256, 0, kFloat32, 32});
  Memory& keys = NewMemory(most);
  Memory& values = NewMemory(most);
  for (const DType dtype : kRowDTypes) {
    for (const int head_dim : {64, 80, 96, 112, 120, 128, 256}) {
      for (const int page_size : {8, 16, 32}) {
        // To a copy, the dense layouts are all alike.
        const DeviceLayout copied = kLayouts[random_() % 3];
        for (const DeviceLayout layout : kLayouts) {
          CheckShape(keys, values, 1024, {1, 8, head_dim, 0, dtype, page_size, layout},
                     layout == copied);
          if (HasFailure()) return;
        }
      }
    }
  }
}

TEST_P(Sizes, WholeCachesMatchWith36000Pages) {
  if (!device().is_cuda()) GTEST_SKIP() << "needs 19 GB of GPU memory";
  const int64_t most = DenseBytes(36000, {1, 8, 256, 0, kFloat32, 32});
  if (!device().Allocate(2 * most + kGiB).ok()) GTEST_SKIP() << "needs 19 GB of GPU memory";
  Memory& keys = NewMemory(most);
  Memory& values = NewMemory(most);
  for (int i = 0; i < 3; ++i) {
    CheckShape(keys, values, 36000, {1, 8, 256, 0, kRowDTypes[i], 32, kLayouts[i]}, true);
  }
}

TEST_P(Sizes, ReachesBothSidesOfElement2To31) {
  if (TooLargeHere()) GTEST_SKIP() << "too large for this device or sanitizer";
  // K and V share their addressing, so the CPU is spared a second cache of 2 GiB.
  MhaShape shape = {1, 16, 128, device().is_cuda() ? 128 : 1, kFloat8E4M3, 16};
  Memory& key_memory = *NewCache(kKey, 65600, shape).memory;
  Memory& value_memory = *NewCache(kValue, 65600, shape).memory;
  for (const DeviceLayout layout : kLayouts) {
    shape.layout = layout;
    const Cache keys = DenseCache(key_memory, kKey, 65600, shape);
    const Cache values = DenseCache(value_memory, kValue, 65600, shape);
    Write(NewRows(shape.dtype, 3, 16, 128), NewRows(shape.dtype, 3, 16, shape.value_head_dim), keys,
          values, {1048575, 1048576, 65599 * 16});
    Copy({keys}, {values}, {65599}, {1}, /*on_device=*/layout == DeviceLayout::kBlocked);
    EXPECT_TRUE(AllAsExpected());
  }
}

TEST_P(Sizes, Takes70000TokensOrPairsInOneCall) {
  for (const DeviceLayout layout : {DeviceLayout::kTokenMajor, DeviceLayout::kBlocked}) {
    const MhaShape shape = {.kv_heads = 1, .head_dim = 8, .page_size = 2, .layout = layout};
    const Cache keys = NewCache(kKey, 140000, shape);
    const Cache values = NewCache(kValue, 140000, shape);
    Write(NewRows(kBFloat16, 70000, 1, 8), NewRows(kBFloat16, 70000, 1, 8), keys, values,
          Distinct(70000, 280000, random_));
    const Indices pages = Distinct(140000, 140000, random_);
    const auto middle = pages.begin() + 70000;
    Copy({keys}, {values}, {pages.begin(), middle}, {middle, pages.end()},
         /*on_device=*/layout == DeviceLayout::kBlocked);
  }
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(Sizes, TakesMoreDevicePairsThanAGridIsHigh) {
  const Cache cache = NewCache(kKey, 300001, {.kv_heads = 1, .head_dim = 2, .page_size = 1});
  const Indices pages = Distinct(300001, 300001, random_);
  Copy({cache}, {}, Indices(300000, pages[0]), {pages.begin() + 1, pages.end()}, true);
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(Sizes, TakesMoreTilesOfTokensThanAGridIsHigh) {
  constexpr int kPages = 65537;
  const MhaShape shape = {1, 1, 4, 0, kFloat32, 16, DeviceLayout::kBlocked};
  const Rows rows = NewRows(kFloat32, kPages * 16, 1, 4);
  Indices slots(kPages * 16, -1);
  for (const int64_t token : {0, 524303, 524304, 1048575, kPages * 16 - 1})
    slots[token] = token % 61;
  Write(rows, rows, NewCache(kKey, 4, shape), NewCache(kValue, 4, shape), slots);
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(Sizes, WritesARowOf64HeadsOf128) {
  for (const DeviceLayout layout : kLayouts) {
    const MhaShape shape = {.kv_heads = 64, .head_dim = 128, .layout = layout};
    Write(NewRows(kBFloat16, 40, 64, 128), NewRows(kBFloat16, 40, 64, 128),
          NewCache(kKey, 3, shape), NewCache(kValue, 3, shape), Distinct(40, 48, random_));
  }
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(Sizes, EmptyCallsSucceedAndDoNothing) {
  const MhaShape shape = {.kv_heads = 2, .head_dim = 8};
  const Cache keys = NewCache(kKey, 2, shape);
  const Cache values = NewCache(kValue, 2, shape);
  const RowsView none = RowsView::Dense(nullptr, kBFloat16, 0, 2, 8);
  for (const IndexList empty : {IndexList(), OnDevice(Indices())}) {
    EXPECT_OK(ops().ReshapeAndCache(none, none, keys.view, values.view, empty, stream()));
    EXPECT_OK(ops().Gather(none, none, keys.view, values.view, empty, stream()));
    EXPECT_OK(ops().CopyBlocks({keys.view}, {values.view}, empty, empty, stream()));
    EXPECT_OK(ops().CopyBlocks({keys.view}, {values.view}, empty, stream()));
  }
  EXPECT_TRUE(AllAsExpected());
}

}  // namespace
}  // namespace kvtier::test
