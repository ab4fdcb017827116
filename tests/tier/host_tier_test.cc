#include "tier/host_tier.h"

#include <gmock/gmock.h>

#include "cache/scripted_store.h"
#include "kvtier/stores.h"
#include "tier/claim.h"
#include "tier/tier_support.h"

namespace kvtier::internal {
namespace {

using test::KeysOf;
using test::Must;
using test::ScriptedStore;

constexpr absl::Duration kAWhile = absl::Milliseconds(25);
constexpr absl::Duration kForEver = absl::InfiniteDuration();

// A host tier whose pages are one number each.
class Host {
 public:
  explicit Host(std::shared_ptr<PageStore> store)
      : tier_(Must(HostTier::Create(
            mutex_, test::NewTable(kPages), allocator_, nullptr,
            {reinterpret_cast<std::byte*>(memory_.data()), sizeof(int), sizeof(int)},
            {.store = std::move(store)}))) {}

  // Page i holds `topic + i` once `write` is reached.
  void Write(int topic, int pages, const FencePtr& write = nullptr) {
    const MutexLock lock(mutex_);
    const std::vector<PageKey> keys = KeysOf(topic, pages);
    const Chain chain = Claim::Reserve(tier_->pages(), {keys}).Publish(write);
    for (int i = 0; i < pages; ++i) memory_[tier_->pages()[chain[i]].page()] = topic + i;
    tier_->writer().Store(chain.entries(), write);
  }

  // What can be had of the pages that follow the first `elsewhere`.
  std::vector<int> Read(int topic, int pages, int elsewhere = 0) {
    const MutexLock lock(mutex_);
    const std::vector<PageKey> keys = KeysOf(topic, pages);
    const StoreFetcher::Handle fetch = tier_->fetcher().Begin(keys, /*generation=*/0, elsewhere);
    tier_->fetcher().Await(*fetch, kForEver);
    const Chain chain = Chain::Find(tier_->pages(), /*generation=*/0, keys, elsewhere);
    tier_->fetcher().Stop(*fetch);
    std::vector<int> values;
    for (const PageId page : tier_->pages().PagesOf(chain.entries())) {
      values.push_back(memory_[page]);
    }
    return values;
  }

  absl::Status Drain(absl::Duration timeout = kForEver) const { return tier_->Drain(timeout); }
  StorageStats stats() {
    const MutexLock lock(mutex_);
    return tier_->storage_stats();
  }

 private:
  static constexpr int kPages = 1024;

  Mutex mutex_;
  PageAllocator allocator_{0, kPages};
  std::vector<int> memory_ = std::vector<int>(kPages);
  const std::unique_ptr<HostTier> tier_;
};

using ::testing::ElementsAre;

TEST(HostTier, PagesGoToTheStoreAfterTheirWriteAndComeBackInAnotherTier) {
  const auto store = std::make_shared<ScriptedStore>();
  Backlog work("work");
  Host writer(store);
  Backlog::Ticket writing = work.Begin();
  writer.Write(10, 3, work.SoFar());
  EXPECT_TRUE(test::Fails(writer.Drain(kAWhile), absl::StatusCode::kDeadlineExceeded));
  EXPECT_EQ(store->size(), 0);
  writing.reset();
  ASSERT_OK(writer.Drain());
  EXPECT_THAT(Host(store).Read(10, 5), ElementsAre(10, 11, 12));
  EXPECT_THAT(Host(store).Read(10, 5, /*elsewhere=*/2), ElementsAre(12));
}

TEST(HostTier, JobsThatWaitShareACall) {
  Backlog work("work");
  Host host(std::make_shared<ScriptedStore>());
  Backlog::Ticket writing = work.Begin();
  for (int topic = 0; topic < 100; ++topic) host.Write(topic, 1, work.SoFar());
  writing.reset();
  ASSERT_OK(host.Drain());
  EXPECT_EQ(host.stats().stored_pages, 100);
  EXPECT_EQ(host.stats().store_latency.count(), 1);
}

TEST(HostTier, ARequestIsReadFromSeveralLevelsAndCopiedToTheNearest) {
  const auto near = std::make_shared<ScriptedStore>();
  const auto far = std::make_shared<ScriptedStore>();
  Host(near).Write(10, 2);
  Host(far).Write(10, 4);
  Host host(Must(StackStores({near, far})));
  EXPECT_THAT(host.Read(10, 4), ElementsAre(10, 11, 12, 13));
  ASSERT_OK(host.Drain());
  EXPECT_EQ(far->buffers().size(), 4 + 2);
  EXPECT_THAT(Host(near).Read(10, 4), ElementsAre(10, 11, 12, 13));
}

TEST(HostTier, ALevelThatListsAPageButFailsToDeliverItIsPassedOver) {
  const auto near = std::make_shared<ScriptedStore>();
  const auto far = std::make_shared<ScriptedStore>();
  const std::shared_ptr<PageStore> stack = Must(StackStores({near, far}));
  Host(stack).Write(10, 3);
  near->before_get = [](std::string_view) { return absl::NotFoundError("damaged"); };
  EXPECT_THAT(Host(stack).Read(10, 3), ElementsAre(10, 11, 12));
}

}  // namespace
}  // namespace kvtier::internal
