#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cache/stand_in.h"
#include "kvtier/stores.h"
#include "storage/redis_server.h"
#include "storage/temp_directory.h"

namespace kvtier::test {
namespace {

// The built-in stores, each opened anew for each cache, as after a restart.
class StoredIdentity : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "disk") return;
    if (const std::string why = WhyNoValkey(); !why.empty()) GTEST_SKIP() << why;
    server_.emplace();
  }

  std::shared_ptr<PageStore> Open() {
    std::vector<std::shared_ptr<PageStore>> stores;
    if (GetParam() != "valkey") {
      stores.push_back(Must(OpenDiskStore({.directory = directory_.path(), .bytes = 8 * kMiB})));
    }
    if (server_) stores.push_back(Must(OpenStore(server_->url())));
    return stores.size() == 1 ? stores[0] : Must(StackStores(stores));
  }

  // Runs a request of 4 pages in a new cache, and returns its hit pages and the pages stored.
  std::pair<int64_t, int64_t> Serve(const KvGeometry& geometry, ModelIdentity identity = {},
                                    const RequestScope& scope = {}) {
    identity.model = "model";
    const DevicePool pool =
        Must(DevicePool::Create(Must(Device::Open("cpu")), geometry, {.pages = 8}));
    const KvCache cache = Must(KvCache::Create(
        pool, Must(HostPool::Create(pool, {.pages = 8})),
        {.identity = identity, .transfer = {.staging_bytes = kMiB}, .storage = {Open()}}));
    const Sequence sequence = Must(cache.Begin(
        Must(Must(cache.StartPrefetch(Text(1, 65), scope)).Take(absl::InfiniteDuration()))));
    Must(Must(cache.Prepare({{sequence, 65 - sequence.cached_tokens()}}, Stream()))
             .Commit(Stream()));
    Must(cache.Drain());
    return {sequence.hit().storage_tokens / 16, cache.stats().storage.stored_pages};
  }

  static KvGeometry Mha(DType dtype = DType::kBFloat16) {
    return Must(KvGeometry::Mha({.layers = 1, .kv_heads = 1, .head_dim = 8, .dtype = dtype}));
  }

  static constexpr std::pair<int64_t, int64_t> kMiss = {0, 4};
  static constexpr std::pair<int64_t, int64_t> kHit = {4, 0};

 private:
  const TempDirectory directory_;
  std::optional<RedisServer> server_;
};
INSTANTIATE_TEST_SUITE_P(On, StoredIdentity, ::testing::Values("disk", "valkey", "stacked"),
                         [](const auto& info) { return info.param; });

TEST_P(StoredIdentity, TypesOfOneWidthShareNothing) {
  const DType types[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat8E4M3, DType::kFloat8E5M2};
  for (const DType dtype : types) EXPECT_EQ(Serve(Mha(dtype)), kMiss);
  for (const DType dtype : types) EXPECT_EQ(Serve(Mha(dtype)), kHit);
}

TEST_P(StoredIdentity, AdaptersAndTenantsShareNothing) {
  const RequestScope scopes[] = {
      {.adapter = "digest 1"}, {.adapter = "digest 2"}, {.salt = "a"}, {.salt = "b"}, {}};
  for (const RequestScope& scope : scopes) EXPECT_EQ(Serve(Mha(), {}, scope), kMiss);
  for (const RequestScope& scope : scopes) EXPECT_EQ(Serve(Mha(), {}, scope), kHit);
}

TEST_P(StoredIdentity, OnlyMlaRanksShareOneCopy) {
  EXPECT_EQ(Serve(Mha(), {.ranks = 2}), kMiss);
  EXPECT_EQ(Serve(Mha(), {.ranks = 4}), kMiss);
  EXPECT_EQ(Serve(Mha(), {.rank = 1, .ranks = 2}), kMiss);
  const KvGeometry mla = Must(KvGeometry::Mla({.layers = 1}));
  EXPECT_EQ(Serve(mla, {.ranks = 2}), kMiss);
  EXPECT_EQ(Serve(mla, {.rank = 1, .ranks = 2}), kHit);
}

}  // namespace
}  // namespace kvtier::test
