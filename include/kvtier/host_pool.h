#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvtier/device_pool.h"
#include "kvtier/pool.h"

namespace kvtier {

class HostCache;

// The order of host memory, for L layers, G pages of P tokens, and N = G * P slots. [K,V] stands
// for a layer's planes, however many it has. The middle three are byte-compatible with SGLang.
enum class HostLayout {
  kPageMajor,        // [G][L][K,V][P][row]; a page is one piece, for DMA and for stores
  kLayerFirst,       // [K,V][L][N][row]
  kPageFirst,        // [K,V][N][L][row]; only for planes with token rows
  kPageFirstDirect,  // [K,V][G][L][P][row]
  // Whole pages of bf16, packed without loss so that a transfer moves 77% of their bytes. Key,
  // value and latent planes of 2 KiB a page or more are packed, and the others carried as they are.
  // Values that do not pack, such as random bits, cost only time. Only transfers can read such a
  // page.
  //
  // Transfers move whole pages, and not by CopyPath::kDirect. The device pool's pages must have no
  // gaps between their rows, and start on multiples of 16 bytes.
  //
  // Up to a quarter of a page is for values that do not pack. A backup clears what the slot's last
  // bytes list as used there, so a page holds nothing of the one before. That fails if an earlier
  // writer changed that part and not those bytes: it was killed or failed midway, it wrote a
  // shorter page of another layout, or a list in device memory named the slot twice. Loads are
  // still right, but stores may get the old bytes with each later page of that slot.
  kPacked,
};

// "page_major", "layer_first", "page_first", "page_first_direct" or "packed".
const char* HostLayoutName(HostLayout layout);

// The bytes of a page in kPacked, in host memory and in a store: up to 2% more than the geometry's.
// InvalidArgument if it has nothing to pack, or a plane whose page is no multiple of 16 bytes.
absl::StatusOr<int64_t> PackedPageBytes(const KvGeometry& geometry);

struct HostPoolOptions {
  // The size: set exactly one. `ratio` multiplies the device pool's pages. `bytes` is rounded down
  // to whole pages.
  double ratio = 0;
  int64_t bytes = 0;
  int64_t pages = 0;
  HostLayout layout = HostLayout::kPageMajor;
  // How many processes on this machine, or in this container, each create such a pool, those of
  // data-parallel replicas included. They must share /dev/shm.
  int ranks_on_machine = 1;
};

// KV pages in pinned host memory, for the device and geometry of a device pool.
class HostPool : public Pool {
 public:
  // Allocates zeroed memory on the device's NUMA node. A size that the machine or its container
  // cannot hold is refused before anything is pinned. In kPageMajor and kPacked, pages of 64 KiB or
  // more are padded to a multiple of 4 KiB, so that disks can read straight into them. The memory
  // is in transparent huge pages, and a forked child does not inherit it.
  //
  // The limits are the machine's memory, the cpuset's, and memory.max and memory.high of every
  // cgroup above the process. Pools that are still being filled count too: processes list them in
  // /dev/shm/kvtier-pools-1-UID. The first rank is refused unless `ranks_on_machine` pools fit. A
  // later rank is refused instead if the ranks do not share that file, if other containers or an
  // engine with as many ranks use the memory, or if the limit is a cpuset or only a memory.high.
  static absl::StatusOr<HostPool> Create(const DevicePool& device_pool,
                                         const HostPoolOptions& options);

  // Uses the engine's host memory, and pins the parts that are not pinned yet. What the engine
  // pinned itself must stay pinned while the pool lives.
  static absl::StatusOr<HostPool> Borrow(const DevicePool& device_pool, BorrowedMemory memory);
  // The same for one buffer that holds `pages` pages in `layout`, with no padding.
  static absl::StatusOr<HostPool> Borrow(const DevicePool& device_pool, HostLayout layout,
                                         void* buffer, int64_t pages,
                                         std::shared_ptr<void> owner = nullptr);

  // Maps and pins the pool of a HostCache, in kPageMajor or kPacked. The device pool's page lies
  // `offset` bytes into each of the cache's, so that shards can lie side by side. A TransferEngine
  // takes the cache's page ids for it, in host memory. The cache hands them out, so Allocate and
  // KvCache refuse this pool. A packed shard takes PackedPageBytes at a multiple of 8, and needs
  // keys from PageHasher::WithPackedPages. Bytes outside all shards are stored as they were left.
  //
  // If the server dies, the transfers that are queued end with the right bytes, and its memory is
  // then given back. Later ones get Unavailable until the next server's has been pinned, and so do
  // ids from before. pages() stays as it was at first, and planes() must not be read without a
  // server.
  static absl::StatusOr<HostPool> Attach(const DevicePool& device_pool, const HostCache& cache,
                                         int64_t offset = 0,
                                         HostLayout layout = HostLayout::kPageMajor);

  // For an attached pool: keeps the memory of the pages `ids` pinned until the result is dropped,
  // so that their transfers can still begin if the server dies meanwhile. The next server needs
  // that memory, so keep it for seconds at most. It is no hold. Unavailable if they are already
  // gone, or not pinned yet. Dropping the result never waits.
  absl::StatusOr<std::shared_ptr<void>> KeepPinned(absl::Span<const int64_t> ids) const;

  // Empty for memory that was borrowed plane by plane.
  std::optional<HostLayout> layout() const;

 private:
  friend struct internal::Access;
  explicit HostPool(std::shared_ptr<internal::PoolState> impl) : Pool(std::move(impl)) {}
};

}  // namespace kvtier
