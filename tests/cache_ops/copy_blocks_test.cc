#include <algorithm>

#include "cache_ops/model.h"
#include "support/faulty_device.h"
#include "support/hold.h"

namespace kvtier::test {
namespace {

using enum PlaneRole;

constexpr MhaShape kSmall = {.kv_heads = 2, .head_dim = 24, .value_head_dim = 8, .page_size = 4};

class CopyBlocks : public CacheOpsFixture {
 protected:
  Indices Random(int count, int limit) {
    Indices indices(count);
    for (int64_t& index : indices) index = random_() % limit;
    return indices;
  }
};
KVTIER_TEST_ON_EACH_DEVICE(CopyBlocks);

TEST_P(CopyBlocks, HostPairsActOneAfterAnother) {
  const std::pair<Indices, Indices> cases[] = {
      {{0, 1, 2}, {1, 2, 3}},  // a chain
      {{2, 1, 0}, {3, 2, 1}},  // a shift
      {{0, 1, 2}, {2, 0, 1}},  // a swap through a third page
      {{0, 1}, {3, 3}},        // a repeated destination
      {{4, 4, 4}, {4, 5, 6}},  // a page onto itself, and onto two others
      {Random(2500, 2000), Random(2500, 2000)},
  };
  for (const auto& [sources, destinations] : cases) {
    Copy({NewCache(kKey, 2000, kSmall)}, {NewCache(kValue, 2000, kSmall)}, sources, destinations,
         /*on_device=*/false);
  }
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(CopyBlocks, TakesAnyStridesAndAlignment) {
  Memory* memory[2];
  for (Memory*& one : memory) one = &NewMemory(kScrambledBytes);
  for (int round = 0; round < 150; ++round) {
    std::vector<Cache> caches;
    for (Memory* one : memory) {
      const int grain = 1 << random_() % 5;
      const int size = grain * (1 + random_() % 3);
      const int groups[] = {0, 1, grain};
      const CacheView shape = {.dtype = round % 3 == 0 ? DType::kFloat8E4M3 : kRowDTypes[round % 3],
                               .pages = 6,
                               .page_size = static_cast<int>(1 + random_() % 5),
                               .heads = static_cast<int>(1 + random_() % 3),
                               .head_dim = size,
                               .group = groups[random_() % 3]};
      caches.push_back(ScrambledCache(*one, shape, grain, random_));
    }
    if (round % 2 == 0) {
      Copy({caches[0]}, {caches[1]}, Random(5, 6), Random(5, 6), /*on_device=*/false);
    } else {
      const Indices pages = Distinct(5, 6, random_);
      Copy(caches, {}, {pages[0], pages[0], pages[1]}, {pages[2], pages[3], pages[4]}, true);
    }
    ASSERT_TRUE(AllAsExpected()) << "round " << round;
  }
}

TEST_P(CopyBlocks, TakesMoreLayersAndShapesThanOneLaunchHolds) {
  Memory& memory = NewMemory(700 * 4096);
  std::vector<Cache> caches;
  for (int layer = 0; layer < 700; ++layer) {
    const MhaShape shape = {.kv_heads = 1, .head_dim = layer < 600 ? 8 : 9 + layer % 20};
    caches.push_back(DenseCache(memory, kKey, 4, shape));
    caches.back().view.data = memory.data() + layer * 4096;
  }
  Copy(caches, {}, {1, 0}, {2, 1}, /*on_device=*/false);
  Copy(caches, {}, {2}, {3}, /*on_device=*/true);
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(CopyBlocks, CopiesOnceInACacheThatLayersShare) {
  const Cache cache = NewCache(kKey, 3, kSmall);
  const Indices sources = {1, 0};
  const Indices destinations = {2, 1};
  ASSERT_OK(ops().CopyBlocks(std::vector(600, cache.view), {}, sources, destinations, stream()));
  ExpectCopies(cache, sources, destinations);
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(CopyBlocks, TakesPairsAsOneList) {
  const Indices pairs = {0, 5, 0, 3, 2, 1};
  const std::vector<int32_t> narrow(pairs.begin(), pairs.end());
  for (const IndexList list :
       {IndexList(pairs), IndexList(narrow), OnDevice(pairs), OnDevice(pairs, false)}) {
    const Cache cache = NewCache(kKey, 6, kSmall);
    ASSERT_OK(ops().CopyBlocks({cache.view}, {}, list, stream()));
    ExpectCopies(cache, {0, 0, 2}, {5, 3, 1});
  }
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(CopyBlocks, SkipsDevicePairsOutOfRangeAndReportsThosePastTheEnd) {
  const Cache cache = NewCache(kKey, 8, kSmall);
  Copy({cache}, {}, {-1, 0, 1, 99}, {2, -1, 3, -1}, /*on_device=*/true);
  EXPECT_TRUE(AllAsExpected());
  EXPECT_OK(ops().TakeIndexError());

  Copy({cache}, {}, {0, 8}, {4, 5}, /*on_device=*/true);
  EXPECT_TRUE(AllAsExpected());
  EXPECT_TRUE(Fails(ops().TakeIndexError(), absl::StatusCode::kOutOfRange, {"sources[1] was 8"}));

  ASSERT_OK(
      ops().CopyBlocks({cache.view}, {}, OnDevice(Indices{0, (int64_t{1} << 32) + 6}), stream()));
  EXPECT_TRUE(AllAsExpected());
  EXPECT_TRUE(Fails(ops().TakeIndexError(), absl::StatusCode::kOutOfRange,
                    {"destinations[0] was 4294967302"}));
}

TEST_P(CopyBlocks, DependentDevicePairsTouchOnlyTheirDestinations) {
  const Cache cache = NewCache(kKey, 8, kSmall);
  ASSERT_OK(
      ops().CopyBlocks({cache.view}, {}, OnDevice(Indices{0, 1, 1, 2, 3, 2, 4, 7}), stream()));
  const int64_t page_bytes = cache.bytes() / 8;
  const Bytes mixed =
      Download(device(), cache.memory->data() + 2 * page_bytes, page_bytes, stream());
  cache.memory->Expect(2 * page_bytes, mixed.data(), page_bytes);
  ExpectCopies(cache, {0, 4}, {1, 7});
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(CopyBlocks, KeepsItsOwnCopyOfHostPairs) {
  const Cache cache = NewCache(kKey, 4, kSmall);
  Indices pairs = {0, 1};
  Hold hold(device(), stream());
  ASSERT_OK(ops().CopyBlocks({cache.view}, {}, pairs, stream()));
  pairs = {2, 3};
  hold.Release();
  ExpectCopies(cache, {0}, {1});
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(CopyBlocks, CopiesEveryPlaneOfAPoolInOneLaunch) {
  const FaultyDevice watched(device());
  MhaShape shape = kSmall;
  shape.layers = 80;
  const KvGeometry geometry =
      Must(Must(KvGeometry::Mha(shape))
               .WithSidePlanes({{.layer = 0, .page_bytes = 12, .token_rows = true},
                                {.layer = 79, .page_bytes = 7}}));
  const DevicePool pool = Must(DevicePool::Create(watched.device(), geometry, {.pages = 4}));
  const CacheOps watched_ops = Must(CacheOps::Create(watched.device()));
  const auto page = [&](size_t plane, int number) {
    return RandomBytes(geometry.planes()[plane].page_bytes, plane * 4 + number);
  };
  for (size_t plane = 0; plane < pool.planes().size(); ++plane) {
    for (int number = 0; number < 4; ++number) {
      const Bytes bytes = page(plane, number);
      Upload(device(), pool.planes()[plane].At(number), bytes.data(), bytes.size(), stream());
    }
  }

  int calls = 0;
  watched.SetHook(
      [&](const CallInfo&) { return ++calls == 1 ? absl::OkStatus() : InjectedError(); });
  EXPECT_OK(watched_ops.CopyBlocks(pool, Indices{2, 2}, Indices{0, 3}, stream()));
  EXPECT_EQ(watched_ops.CopyBlocks(pool, Indices{2}, Indices{1}, stream()), InjectedError());
  watched.SetHook({});

  for (size_t plane = 0; plane < pool.planes().size(); ++plane) {
    for (int number = 0; number < 4; ++number) {
      const Bytes expected = page(plane, number == 1 ? 1 : 2);
      ASSERT_EQ(Download(device(), pool.planes()[plane].At(number), expected.size(), stream()),
                expected);
    }
  }
}

}  // namespace
}  // namespace kvtier::test
