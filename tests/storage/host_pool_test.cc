// The disk store on a host pool's own pages, which are pinned where there is a GPU.

#include "kvtier/host_pool.h"

#include <cstring>

#include "storage/store_support.h"
#include "support/devices.h"

namespace kvtier::test {
namespace {

class DiskOnHostPages : public OnEachDevice {};

TEST_P(DiskOnHostPages, PagesComeBackAfterReopening) {
  // Tiny pages, large ones that the pool pads, and large ones of whole blocks.
  for (const int layers : {1, 29, 32}) {
    const KvGeometry geometry =
        Must(KvGeometry::Mha({.layers = layers, .kv_heads = 1, .head_dim = 36}));
    const DevicePool device_pool = Must(DevicePool::Create(device(), geometry, {.pages = 1}));
    const HostPool host = Must(HostPool::Create(device_pool, {.pages = 8}));
    const size_t bytes = geometry.page_bytes();
    const Keys keys = MakeKeys(4);
    std::vector<PageStore::Write> writes(4);
    std::vector<PageStore::Read> reads(4);
    for (int i = 0; i < 4; ++i) {
      std::memcpy(host.planes()[0].At(i), ContentOf(keys[i], bytes).data(), bytes);
      writes[i] = {keys[i], {host.planes()[0].At(i), bytes}};
      reads[i] = {keys[i], {host.planes()[0].At(7 - i), bytes}};
    }

    const TempDirectory directory;
    const DiskStoreOptions options{.directory = directory.path(), .bytes = 4 * kMiB};
    ASSERT_EQ(Letters(Must(OpenDiskStore(options))->Put(writes, Ample())), "++++");
    ASSERT_EQ(Letters(Must(OpenDiskStore(options))->Get(reads, Ample())), "++++");
    for (int i = 0; i < 4; ++i) {
      EXPECT_EQ(std::memcmp(reads[i].page.data(), ContentOf(keys[i], bytes).data(), bytes), 0);
    }
  }
}

KVTIER_TEST_ON_EACH_DEVICE(DiskOnHostPages);

}  // namespace
}  // namespace kvtier::test
