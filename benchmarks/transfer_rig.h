#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "harness.h"
#include "kvtier/transfer_engine.h"

namespace kvtier::bench {

inline constexpr const char* kShapes[] = {"8b", "70b", "mla"};

enum class Contents {
  kRandomBits,
  kNormal,  // bf16, with one channel in 32 twenty times as large
};

struct RigSpec {
  std::string shape = "8b";
  int page_size = 16;
  HostLayout layout = HostLayout::kPageMajor;
  int64_t transfer_bytes = kGiB;
  int64_t host_bytes = 16 * kGiB;
  Contents contents = Contents::kRandomBits;
};

inline RigSpec PackedSpec(const std::string& shape, Contents contents = Contents::kNormal) {
  return {.shape = shape, .layout = HostLayout::kPacked, .contents = contents};
}

// A transfer's lists. The device pages are always shuffled.
struct PagePairs {
  std::vector<PageId> device;
  std::vector<PageId> host;
};

std::vector<int64_t> SlotsOf(const std::vector<PageId>& pages, int page_size);

// Which paths a case's bytes took, from the engine's statistics before and after it.
std::string PathsBetween(const LaneStats& before, const LaneStats& after);

// Pools, an engine with default options, page lists, and the plain copies that are the baseline.
class TransferRig {
 public:
  TransferRig(const Device& device, const RigSpec& spec);

  const Device& device() const { return device_pool_.device(); }
  Stream stream() const { return stream_; }
  const TransferEngine& engine() const { return engine_; }
  int layers() const { return device_pool_.geometry().layers(); }
  int page_size() const { return device_pool_.geometry().page_size(); }
  int64_t BytesOf(const PagePairs& pairs) const;

  // Host pages as the pool hands them out after requests of 512 to 32,768 tokens have churned it
  // ten times over at 90% full. The two sets share no page.
  const PagePairs& runs() const { return runs_; }
  const PagePairs& other_runs() const { return other_runs_; }
  const PagePairs& shuffled() const { return shuffled_; }

  // One call, and a wait on the stream for each layer, followed by `compute` if given.
  Transfer LoadLayerwise(const PagePairs& pairs, const std::function<void()>& compute = {}) const;
  // Queues one copy between pinned and device memory that have nothing to do with the pools.
  void PlainCopy(Direction direction, int64_t bytes, Stream stream) const;
  double PlainCopySeconds(Direction direction, int64_t bytes) const;

  // Puts random bytes in the source and others in the destination, runs `measure`, and fails the
  // case unless the destination then holds the source's bytes. Packed pages are written by a
  // backup and read by a load.
  void Checked(Direction direction, const PagePairs& pairs, const std::function<void()>& measure);
  // The same for another plain pool of as many pages. What the rig's own holds never passes for
  // right.
  void Checked(const HostPool& host_pool, Direction direction, const PagePairs& pairs,
               const std::function<void()>& measure);

 private:
  using RowVisitor = std::function<void(std::byte* host_row, int64_t device_offset, int64_t bytes)>;
  void ForEachRow(const HostPool& host_pool, const PagePairs& pairs, const RowVisitor& visit) const;
  // Fills the device pool with the image, or with bytes that differ from it in every row.
  void FillDevice(bool with_image) const;
  // Fails the case unless the pairs' pages at the end of `direction` equal the image.
  void RequireImage(const HostPool& host_pool, Direction direction, const PagePairs& pairs) const;

  DevicePool device_pool_;
  HostPool host_pool_;
  TransferEngine engine_;
  OwnedStream stream_;
  int64_t device_span_ = 0;
  Buffer image_;  // random; what the device pool holds when all is well
  Buffer read_back_;
  Buffer plain_device_;
  PagePairs runs_;
  PagePairs other_runs_;
  PagePairs shuffled_;
};

// Adds a case for the GPU. The cases of one `spec` share a rig, whichever file adds them.
void AddRigCase(Suite& suite, std::string name, Target target, const RigSpec& spec,
                std::function<Result(TransferRig&)> run);

}  // namespace kvtier::bench
