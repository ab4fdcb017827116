#pragma once

#include <numeric>
#include <string>
#include <vector>

#include "kvtier/transfer_engine.h"
#include "server/server_support.h"

namespace kvtier::test {

// One rank's device pages, and its way to its part of a server's.
class Shard {
 public:
  static constexpr int kPages = 16;
  static constexpr int64_t kBytes = 64 * kKiB;

  Shard(const Device& device, const HostCache& cache, int rank, CopyPath path = CopyPath::kAuto)
      : pool_(Must(DevicePool::Create(
            device, Must(KvGeometry::Mha({.layers = 4, .kv_heads = 2, .head_dim = 128})),
            {.pages = kPages}))),
        engine_(Must(TransferEngine::Create(
            pool_, Must(HostPool::Attach(pool_, cache, rank * kBytes)), {.path = path}))),
        stream_(Must(device.CreateStream())),
        pages_(kPages) {
    std::iota(pages_.rbegin(), pages_.rend(), 0);
  }

  const TransferEngine& engine() const { return engine_; }
  Stream stream() const { return stream_; }
  const std::vector<PageId>& pages() const { return pages_; }

  // The planes lie one after the other.
  void Fill(uint64_t seed) const {
    Upload(pool_.device(), pool_.planes()[0].base, Content(seed).data(), kPages * kBytes, stream_);
  }
  Bytes Read() const {
    return Download(pool_.device(), pool_.planes()[0].base, kPages * kBytes, stream_);
  }
  static Bytes Content(uint64_t seed) { return RandomBytes(kPages * kBytes, seed); }

  absl::StatusOr<Transfer> Backup(const std::vector<HostPageId>& ids) const {
    return engine_.Backup(pages_, ids, stream_);
  }
  absl::StatusOr<Transfer> Load(const std::vector<HostPageId>& ids) const {
    return engine_.Load(ids, pages_, stream_);
  }

 private:
  DevicePool pool_;
  TransferEngine engine_;
  OwnedStream stream_;
  std::vector<PageId> pages_;
};

}  // namespace kvtier::test
