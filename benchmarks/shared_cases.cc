// Transfers to and from a server's pool, against a private one.

#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "kvtier/host_cache.h"
#include "server/child_process.h"
#include "storage/temp_directory.h"
#include "transfer_rig.h"

namespace kvtier::bench {
namespace {

enum class Move { kBackup, kLoad, kLayerwise };

// A rig, and beside its host pool a server's of as many pages, with the same ones in the lists.
class SharedRig {
 public:
  SharedRig(const Device& device, const std::string& shape)
      : rig_(device, {.shape = shape, .host_bytes = 4 * kGiB}) {
    const HostPool& own = rig_.engine().host_pool();
    const int64_t shards = shape == "70b" ? 8 : 1;
    const int64_t shard_bytes = own.geometry().page_bytes();
    server_.emplace(directory_ / "socket", shards * own.bytes(),
                    std::vector<std::string>{"--hold-share", "1"});
    const HostCache cache = Must(HostCache::Connect(directory_ / "socket", {shards * shard_bytes}));
    const DevicePool& device_pool = rig_.engine().device_pool();
    engine_ = Must(TransferEngine::Create(
        device_pool, Must(HostPool::Attach(device_pool, cache, shards / 2 * shard_bytes))));

    std::vector<PageKey> keys(own.pages());
    FillRandom(keys.data(), keys.size() * sizeof(PageKey), 1);
    std::vector<HostPageId> all = Must(cache.Reserve(keys)).pages;
    Require(all.size() == keys.size(), "the server's pool is too small");
    std::ranges::sort(all);
    for (const PageId page : rig_.runs().host) ids_.push_back(all[page]);
  }

  Result Rate(Move move) {
    const PagePairs& pairs = rig_.runs();
    std::pair<double, double> seconds;
    rig_.Checked(engine_->host_pool(),
                 move == Move::kBackup ? Direction::kBackup : Direction::kLoad, pairs, [&] {
                   seconds = Compare([&] { return Time(*engine_, move, ids_); },
                                     [&] { return Time(rig_.engine(), move, pairs.host); });
                 });
    const double gigabytes = rig_.BytesOf(pairs) / 1e9;
    return {gigabytes / seconds.first, gigabytes / seconds.second, "GB/s"};
  }

 private:
  double Time(const TransferEngine& engine, Move move, IndexList host) const {
    const std::vector<PageId>& device = rig_.runs().device;
    const Stream stream = rig_.stream();
    return Seconds([&] {
      const Transfer transfer =
          Must(move == Move::kBackup ? engine.Backup(device, host, stream)
               : move == Move::kLoad ? engine.LoadLayers(host, device, {0, rig_.layers()}, stream)
                                     : engine.Load(host, device, stream));
      for (int layer = 0; move == Move::kLayerwise && layer < rig_.layers(); ++layer) {
        Must(transfer.WaitLayer(layer, stream));
      }
      Must(transfer.Await());
    });
  }

  TransferRig rig_;
  const test::TempDirectory directory_;
  std::optional<test::ServerProcess> server_;
  std::optional<TransferEngine> engine_;
  std::vector<HostPageId> ids_;
};

Result Attach(Context& context) {
  constexpr int64_t kBytes = 8 * kGiB;
  const KvGeometry geometry = Must(KvGeometry::Mha({.layers = 32, .kv_heads = 8, .head_dim = 128}));
  const DevicePool device_pool = Must(DevicePool::Create(context.device(), geometry, {.pages = 1}));
  const test::TempDirectory directory;
  const test::ServerProcess server(directory / "socket", kBytes);
  const auto [ours, plain] = Compare(
      [&] {
        std::optional<HostPool> pool;
        const double seconds = Seconds([&] {
          pool = Must(HostPool::Attach(
              device_pool,
              Must(HostCache::Connect(directory / "socket", {geometry.page_bytes()}))));
        });
        Require(pool->bytes() == kBytes, "the pool is not the whole server");
        return seconds;
      },
      [&] {
        Buffer buffer;
        return Seconds([&] { buffer = Must(context.device().AllocatePinned(kBytes)); });
      },
      {.warm_up = 0, .measured = 3});
  return {ours, plain, "s"};
}

const bool shared_registered = Register([](Suite& suite) {
  suite.Add("shared/attach", RatioAtMost(0.25), Needs::kGpu, Attach);
  for (const std::string shape : kShapes) {
    for (const auto& [name, move] : {std::pair("backup", Move::kBackup),
                                     {"load", Move::kLoad},
                                     {"layerwise", Move::kLayerwise}}) {
      suite.Add(
          absl::StrCat("shared/", name, "/", shape), RatioAtLeast(0.97), Needs::kGpu,
          [shape, move = move](Context& context) {
            return context.Shared<SharedRig>("shared/" + shape, context.device(), shape).Rate(move);
          });
    }
  }
});

}  // namespace
}  // namespace kvtier::bench
