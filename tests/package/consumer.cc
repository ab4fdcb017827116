// Uses kvtier from outside. On every device, pages go to the host, through a store of the engine's
// own and a disk store, and back to other pages, where their bytes must be the same.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "kvtier/page_hasher.h"
#include "kvtier/stores.h"
#include "kvtier/transfer_engine.h"

namespace {

using Bytes = std::vector<std::byte>;

void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "%s\n", status.ToString().c_str());
  std::exit(EXIT_FAILURE);
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

void Expect(bool holds, const char* otherwise) {
  if (!holds) Check(absl::InternalError(otherwise));
}

class MapStore : public kvtier::PageStore {
 private:
  void DoContains(absl::Span<const std::string_view> keys, absl::Time,
                  absl::Span<absl::Status> results) override {
    const std::scoped_lock lock(mutex_);
    for (size_t i = 0; i < keys.size(); ++i) {
      results[i] = pages_.contains(keys[i]) ? absl::OkStatus() : absl::NotFoundError("");
    }
  }

  void DoGet(absl::Span<const Read> reads, absl::Time, absl::Span<absl::Status> results) override {
    const std::scoped_lock lock(mutex_);
    for (size_t i = 0; i < reads.size(); ++i) {
      const auto found = pages_.find(reads[i].key);
      const bool hit = found != pages_.end() && found->second.size() == reads[i].page.size();
      if (hit) std::ranges::copy(found->second, reads[i].page.begin());
      results[i] = hit ? absl::OkStatus() : absl::NotFoundError("");
    }
  }

  void DoPut(absl::Span<const Write> writes, absl::Time,
             absl::Span<absl::Status> results) override {
    const std::scoped_lock lock(mutex_);
    for (size_t i = 0; i < writes.size(); ++i) {
      pages_[std::string(writes[i].key)].assign(writes[i].page.begin(), writes[i].page.end());
      results[i] = absl::OkStatus();
    }
  }

  void DoErase(absl::Span<const std::string_view> keys, absl::Time,
               absl::Span<absl::Status> results) override {
    const std::scoped_lock lock(mutex_);
    for (size_t i = 0; i < keys.size(); ++i) {
      pages_.erase(std::string(keys[i]));
      results[i] = absl::OkStatus();
    }
  }

  std::mutex mutex_;
  std::map<std::string, Bytes, std::less<>> pages_;
};

// Stores host page `from`, and fetches it into host page `to`.
void StoreAndFetch(const kvtier::HostPool& pool, kvtier::PageId from, kvtier::PageId to) {
  std::string directory = std::filesystem::temp_directory_path() / "kvtier-consumer-XXXXXX";
  Expect(mkdtemp(directory.data()) != nullptr, "no temporary directory");
  const auto own = std::make_shared<MapStore>();
  const auto disk = Check(kvtier::OpenStore("file://" + directory + "?size=4MiB"));
  Expect(typeid(*disk) != typeid(MapStore) && !dynamic_cast<MapStore*>(disk.get()),
         "the disk store is taken for the engine's own");

  const kvtier::KvGeometry& geometry = pool.geometry();
  const auto hasher = Check(kvtier::PageHasher::Create({.model = "consumer"}, geometry));
  const std::vector<kvtier::Token> tokens(geometry.page_size(), 7);
  const std::string key = Check(hasher.Keys(tokens)).at(0).ToHex();
  const auto page = [&](kvtier::PageId id) {
    return absl::MakeSpan(pool.planes()[0].At(id), geometry.page_bytes());
  };

  const absl::Time never = absl::InfiniteFuture();
  Check(own->Put({{key, page(from)}}, never).at(0));
  // The library finds the page in the engine's store, and copies it to the disk.
  Check(Check(kvtier::StackStores({disk, own}))->Get({{key, page(to)}}, never).at(0));
  std::ranges::fill(page(to), std::byte{0});
  Check(disk->Get({{key, page(to)}}, never).at(0));
  std::filesystem::remove_all(directory);
}

void RoundTrip(const kvtier::Device& device) {
  constexpr int kPlanes = 4;
  constexpr int kPlaneBytes = 16 * 2 * 64 * 2;
  const auto geometry =
      Check(kvtier::KvGeometry::Mha({.layers = 2, .kv_heads = 2, .head_dim = 64, .page_size = 16}));
  Expect(geometry.page_bytes() == kPlanes * kPlaneBytes, "a page has the wrong size");
  const auto stream = Check(device.CreateStream());
  const auto device_pool = Check(kvtier::DevicePool::Create(device, geometry, {.pages = 4}));
  const auto host_pool = Check(kvtier::HostPool::Create(device_pool, {.pages = 4}));
  const auto engine = Check(kvtier::TransferEngine::Create(device_pool, host_pool));

  Bytes written(geometry.page_bytes());
  std::ranges::generate(
      written, [random = std::mt19937(1)]() mutable { return static_cast<std::byte>(random()); });
  for (int i = 0; i < kPlanes; ++i) {
    const kvtier::PlaneView plane = device_pool.planes()[i];
    Check(device.Copy(plane.At(1), &written[i * kPlaneBytes], kPlaneBytes, stream));
  }

  using Pages = std::vector<kvtier::PageId>;
  Check(Check(engine.Backup(Pages{1}, Pages{2}, stream)).Await());
  StoreAndFetch(host_pool, 2, 0);
  Check(Check(engine.Load(Pages{0}, Pages{3}, stream)).Wait(stream));

  Bytes loaded(written.size());
  for (int i = 0; i < kPlanes; ++i) {
    const kvtier::PlaneView plane = device_pool.planes()[i];
    Check(device.Copy(&loaded[i * kPlaneBytes], plane.At(3), kPlaneBytes, stream));
  }
  Check(device.Synchronize(stream));
  Expect(loaded == written, "the loaded page differs from the one backed up");
  std::printf("%s: %zu bytes came back unchanged\n", device.name().c_str(), loaded.size());
}

}  // namespace

int main() {
  const std::vector<std::string> devices = kvtier::Device::List();
  Expect(!devices.empty(), "there is no device");
  for (const std::string& name : devices) RoundTrip(Check(kvtier::Device::Open(name)));
}
