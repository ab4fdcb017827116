#pragma once

#include <cstdint>
#include <vector>

#include "kvtier/transfer_engine.h"
#include "support/devices.h"

namespace kvtier::test {

inline constexpr IndexUnit kSlots = IndexUnit::kSlots;

inline constexpr HostLayout kHostLayouts[] = {HostLayout::kPageMajor, HostLayout::kLayerFirst,
                                              HostLayout::kPageFirst, HostLayout::kPageFirstDirect};
inline constexpr CopyPath kForcedPaths[] = {CopyPath::kDirect, CopyPath::kStaged,
                                            CopyPath::kMapped};

using Indices = std::vector<int64_t>;

// `count` numbers from `first`, `stride` apart.
Indices Sequence(int64_t first, int64_t count, int64_t stride = 1);
Indices SlotsOf(const Indices& pages, int page_size);
// bf16, one head.
KvGeometry SmallMha(int layers = 2, int row_elements = 128, int page_size = 16);

// What a pool should hold: every byte from its first plane to its last, gaps included. It starts
// random, and so does the pool.
class Mirror {
 public:
  Mirror(const Pool& pool, bool in_host_memory, Stream stream, uint64_t seed);

  // Sets the pages, here and in the pool, and waits for that.
  void Fill(const Indices& pages, uint8_t value);
  // Queues that on `stream` instead. Pinning memory may wait, so the bytes are made beforehand.
  Buffer Filler(uint8_t value) const;
  void QueueFill(const Indices& pages, const Buffer& filler, Stream stream);
  // The reference for a transfer: plain copies, row by row, of one mirror to another.
  void CopyFrom(const Mirror& source, const Indices& from, const Indices& to, IndexUnit unit,
                LayerRange layers = {0, KvGeometry::kMaxPlanes});

  // The pool's bytes, behind what the mirror's stream holds, against the mirror's.
  ::testing::AssertionResult Matches() const;
  // One plane of a pool with contiguous pages.
  Bytes Plane(int plane) const;

 private:
  uint8_t* At(int plane, int64_t page, int64_t token);

  const Pool pool_;
  const bool directly_readable_;
  const Stream stream_;
  std::byte* begin_;
  Bytes bytes_;
};

// Two pools, an engine and their mirrors. Its transfers also update the mirrors.
struct Rig {
  Rig(const DevicePool& device_pool, const HostPool& host_pool, Stream stream,
      const TransferEngineOptions& options = {});
  static Rig Make(const Device& device, Stream stream, const KvGeometry& geometry, int64_t pages,
                  const TransferEngineOptions& options = {},
                  HostLayout layout = HostLayout::kPageMajor);

  Transfer Backup(const Indices& from, const Indices& to);
  Transfer Load(const Indices& from, const Indices& to);
  // Waits for the device, then compares both pools.
  ::testing::AssertionResult Matches() const;

  DevicePool device_pool;
  HostPool host_pool;
  Stream stream;
  Mirror device;
  Mirror host;
  TransferEngine engine;
};

// An index list of either type in either memory.
class PlacedList {
 public:
  PlacedList(const Device& device, Stream stream, const Indices& values, bool on_device,
             bool int32 = false);
  operator IndexList() const { return list_; }  // NOLINT(google-explicit-constructor)

 private:
  Indices wide_;
  std::vector<int32_t> narrow_;
  Buffer buffer_;
  IndexList list_;
};

}  // namespace kvtier::test
