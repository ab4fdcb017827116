// Device pools, and the allocator that both kinds of pool have.

#include <algorithm>
#include <limits>
#include <random>

#include "core/access.h"
#include "kvtier/device_pool.h"
#include "runtime/pool_state.h"
#include "support/devices.h"
#include "support/hold.h"

namespace kvtier::test {
namespace {

using ::testing::ElementsAre;

KvGeometry Tiny() { return Must(KvGeometry::Mha({.layers = 2, .kv_heads = 1, .head_dim = 8})); }

class Pools : public OnEachDevice {
 protected:
  DevicePool Make(const DevicePoolOptions& options) {
    return Must(DevicePool::Create(device(), Tiny(), options));
  }
};
KVTIER_TEST_ON_EACH_DEVICE(Pools);

TEST_P(Pools, AnOwnedPoolIsZeroedAndHasViewsOfEachLayer) {
  const DevicePool pool = Make({.bytes = 10 * 1024 + 1023});
  EXPECT_EQ(pool.pages(), 10);
  const PlaneView value = Must(pool.View(1, PlaneRole::kValue));
  EXPECT_EQ(value.base, pool.planes()[3].base);
  EXPECT_EQ(value.At(2, 3) - value.base, (2 * 16 + 3) * 16);
  EXPECT_TRUE(SameBytes(Download(device(), value.base, 2560, stream()), Bytes(2560, 0)));
  EXPECT_TRUE(IsInvalid(pool.View(2, PlaneRole::kKey), {"layer is 2"}));
  EXPECT_TRUE(IsInvalid(pool.View(0, PlaneRole::kLatent), {"no plane with that role"}));
  const DevicePool mla =
      Must(DevicePool::Create(device(), Must(KvGeometry::Mla({.layers = 2})), {.pages = 1}));
  EXPECT_EQ(Must(mla.View(1, PlaneRole::kLatent)).token_stride, 1152);
}

TEST_P(Pools, ZeroAndOverflowingSizesAreRefused) {
  const auto create = [&](const DevicePoolOptions& options) {
    return DevicePool::Create(device(), Tiny(), options);
  };
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  EXPECT_TRUE(IsInvalid(create({}), {"exactly one"}));
  EXPECT_TRUE(IsInvalid(create({.bytes = 4096, .pages = 4}), {"exactly one"}));
  EXPECT_TRUE(IsInvalid(create({.bytes = 1023}), {"bytes is 1023", "1024"}));
  EXPECT_TRUE(IsInvalid(create({.bytes = kMost}), {"bytes is"}));
  EXPECT_TRUE(IsInvalid(create({.pages = -1}), {"pages is -1"}));
  EXPECT_TRUE(IsInvalid(create({.pages = kMost}), {"pages is", "134217727"}));
  EXPECT_TRUE(IsInvalid(create({.pages = 1, .padding_page = true}), {"padding"}));
}

TEST_P(Pools, WrongViewsOfBorrowedMemoryAreRefused) {
  const Buffer buffer = Must(device().Allocate(4096));
  const auto borrow = [&](const PlaneView& last, int64_t pages = 4) {
    std::byte* base = buffer.data();
    return DevicePool::Borrow(
        device(), Tiny(),
        {{{base, 256, 16}, {base + 1024, 256, 16}, {base + 2048, 256, 16}, last}, pages});
  };
  std::byte* last = buffer.data() + 3072;
  EXPECT_OK(borrow({last, 256, 16}));
  EXPECT_TRUE(IsInvalid(borrow({last, 256, 16}, 0), {"pages is 0"}));
  EXPECT_TRUE(IsInvalid(borrow({nullptr, 256, 16}), {"planes[3].base"}));
  EXPECT_TRUE(IsInvalid(borrow({last, 256, 8}), {"planes[3].token_stride is 8"}));
  EXPECT_TRUE(IsInvalid(borrow({last, 255, 16}), {"planes[3].page_stride is 255"}));
  EXPECT_TRUE(IsInvalid(borrow({last, int64_t{1} << 62, 16}), {"planes[3].page_stride"}));
  EXPECT_TRUE(IsInvalid(borrow({buffer.data(), 256, 16}), {"planes[0] and planes[3] overlap"}));
  EXPECT_TRUE(IsInvalid(DevicePool::Borrow(device(), Tiny(), {{}, 4}), {"0 views", "needs 4"}));
}

TEST_P(Pools, ThePaddingPageIsNeverHandedOut) {
  const DevicePool pool = Make({.pages = 4, .padding_page = true});
  EXPECT_THAT(Must(pool.Allocate(3, stream())), ElementsAre(1, 2, 3));
  EXPECT_TRUE(Fails(pool.Allocate(1, stream()), absl::StatusCode::kResourceExhausted, {"0 of 4"}));
  EXPECT_TRUE(IsInvalid(pool.Free({0}, stream()), {"pages[0] is 0", "1 to 3"}));
}

TEST_P(Pools, AWrongFreeFreesNothing) {
  const DevicePool pool = Make({.pages = 8});
  ASSERT_THAT(Must(pool.Allocate(4, stream())), ElementsAre(0, 1, 2, 3));
  EXPECT_TRUE(IsInvalid(pool.Free({0, 5}, stream()), {"pages[1] is 5", "already free"}));
  EXPECT_TRUE(IsInvalid(pool.Free({1, 2, 1}, stream()), {"pages[2] is 1", "already free"}));
  EXPECT_TRUE(IsInvalid(pool.Free({3, 8}, stream()), {"pages[1] is 8"}));
  EXPECT_TRUE(IsInvalid(pool.Allocate(-1, stream()), {"count is -1"}));
  EXPECT_EQ(pool.free_pages(), 4);
  EXPECT_OK(pool.Free({3, 2, 1, 0}, Event()));
  EXPECT_TRUE(IsInvalid(pool.Free({0}, stream()), {"already free"}));
}

TEST_P(Pools, TheNextOwnerWaitsForEveryLastUseAndNoOther) {
  const DevicePool pool = Make({.pages = 2});
  const OwnedStream slow = Must(device().CreateStream());
  const OwnedStream next = Must(device().CreateStream());
  Must(pool.Allocate(2, stream()));
  const Event long_ago = Must(device().Record(slow));
  Hold hold(device(), slow);
  internal::PageAllocator& allocator = internal::Access::Impl<Pool>(pool)->allocator;
  allocator.NoteUse({1}, internal::Access::Impl(Must(device().Record(slow))));
  allocator.NoteUse({1}, internal::Access::Impl(long_ago));
  ASSERT_OK(pool.Free({0, 1}, stream()));

  ASSERT_THAT(Must(pool.Allocate(1, next)), ElementsAre(0));
  EXPECT_OK(Must(device().Record(next)).Await(absl::Seconds(5)));
  ASSERT_THAT(Must(pool.Allocate(1, next)), ElementsAre(1));
  const Event usable = Must(device().Record(next));
  EXPECT_TRUE(Fails(usable.Await(absl::Milliseconds(20)), absl::StatusCode::kDeadlineExceeded));
  hold.Release();
  EXPECT_OK(usable.Await());
}

TEST(Allocator, ChurnLosesNoPageAndKeepsRunsLong) {
  constexpr int kPages = 16384;
  const DevicePool pool = Must(DevicePool::Create(FreshCpuDevice(), Tiny(), {.pages = kPages}));
  std::mt19937_64 random(1);
  std::vector<std::vector<PageId>> live;
  std::vector<bool> taken(kPages);
  int64_t handed_out = 0;
  int64_t runs = 0;
  while (handed_out < 10 * kPages) {
    const auto count = static_cast<int64_t>(32 + random() % 2017);
    while (pool.free_pages() - count < kPages / 10) {
      std::swap(live[random() % live.size()], live.back());
      std::shuffle(live.back().begin(), live.back().end(), random);
      ASSERT_OK(pool.Free(live.back(), Event()));
      for (PageId page : live.back()) taken[page] = false;
      live.pop_back();
    }
    const std::vector<PageId>& pages = live.emplace_back(Must(pool.Allocate(count, Stream())));
    ASSERT_EQ(pages.size(), count);
    for (int i = 0; i < count; ++i) {
      ASSERT_FALSE(taken[pages[i]]);
      taken[pages[i]] = true;
      runs += i == 0 || pages[i] != pages[i - 1] + 1;
    }
    handed_out += count;
  }
  EXPECT_GT(handed_out / runs, 512);
  for (const std::vector<PageId>& pages : live) ASSERT_OK(pool.Free(pages, Event()));
  const std::vector<PageId> all = Must(pool.Allocate(kPages, Stream()));
  EXPECT_TRUE(std::is_sorted(all.begin(), all.end()));
}

}  // namespace
}  // namespace kvtier::test
