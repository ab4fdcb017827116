#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <random>
#include <vector>

#include "kvtier/cache_ops.h"
#include "support/devices.h"

// A reference for the cache kernels that shares no index or rounding code with them.
namespace kvtier::test {

// Device memory between guard bytes, all of it random at first, and what it is expected to hold.
// Only what differs from the first contents takes host memory.
class Memory {
 public:
  Memory(const Device& device, Stream stream, int64_t bytes);

  std::byte* data() const { return buffer_.data() + kGuardBytes; }

  // These touch the expectation alone.
  void Read(int64_t offset, void* to, int64_t bytes) const;
  void Expect(int64_t offset, const void* from, int64_t bytes);
  // Changes the device's memory too.
  void Put(int64_t offset, const void* from, int64_t bytes);

  // Waits for the stream, and compares the first `bytes`, or all, and a guard's width around them.
  ::testing::AssertionResult AsExpected(std::optional<int64_t> bytes = std::nullopt);

 private:
  static constexpr int64_t kGuardBytes = 4096;
  // The first contents repeat with this period. It is prime, so that no two pages are alike.
  static constexpr int64_t kChunkBytes = 65537;

  const Bytes& Chunk(int64_t index) const;

  Device device_;
  Stream stream_;
  Buffer buffer_;
  Buffer window_;
  Bytes background_;
  std::vector<Bytes> changed_chunks_;
};

struct Rows {
  Memory* memory;
  RowsView view;
};

struct Cache {
  Memory* memory;
  CacheView view;
  // An element's number, counted from `view.data`.
  std::function<int64_t(int64_t page, int64_t token, int64_t head, int64_t d)> index;
  bool dense = false;

  int64_t bytes() const { return view.pages * view.page_stride * DTypeBytes(view.dtype); }
};

// Slice 1 (K) or 2 (V) of a [tokens, 3, heads, head_dim] tensor.
Rows FusedRows(Memory& memory, int slice, DType dtype, int64_t tokens, int heads, int head_dim);
Cache DenseCache(Memory& memory, PlaneRole role, int64_t pages, const MhaShape& shape);
int64_t DenseBytes(int64_t pages, const MhaShape& shape);
// Some of each head's elements.
Cache Columns(const Cache& cache, int first, int count);

// Views with their dimensions in any order and gaps between them. Offsets and gaps are multiples of
// `grain` elements. Shapes must be small: the view lies within kScrambledBytes.
inline constexpr int64_t kScrambledBytes = 1 << 20;
Rows ScrambledRows(Memory& memory, RowsView shape, int grain, std::mt19937& random);
Cache ScrambledCache(Memory& memory, CacheView shape, int grain, std::mt19937& random);

using Indices = std::vector<int64_t>;

// `count` different numbers below `limit`.
Indices Distinct(int64_t count, int64_t limit, std::mt19937& random);
// `count` slots that run through random pages, from the middle of the first.
Indices PagedSlots(int64_t count, int64_t pages, int page_size, std::mt19937& random);

// These update the expectation. `scales` has no entry, one, or one for each head.
void ExpectWrite(const Rows& rows, const Cache& cache, const Indices& slots,
                 const std::vector<float>& scales = {});
void ExpectGather(const Rows& rows, const Cache& cache, const Indices& slots,
                  const std::vector<float>& scales = {});
void ExpectCopies(const Cache& cache, const Indices& sources, const Indices& destinations);

// The value of a bit pattern.
float ValueOf(DType dtype, uint32_t bits);

class CacheOpsFixture : public OnEachDevice {
 protected:
  void SetUp() override;

  const CacheOps& ops() const { return *ops_; }
  // All of these live as long as the test.
  Memory& NewMemory(int64_t bytes);
  Cache NewCache(PlaneRole role, int64_t pages, const MhaShape& shape);
  Rows NewRows(DType dtype, int64_t tokens, int heads, int head_dim);
  IndexList OnDevice(const Indices& indices, bool as_int64 = true);
  ScaleView OnDevice(const std::vector<float>& scales);

  // Queue the operation, and update the expectation.
  void Write(const Rows& key, const Rows& value, const Cache& keys, const Cache& values,
             const Indices& slots, const std::vector<float>& key_scales = {},
             const std::vector<float>& value_scales = {});
  void Gather(const Rows& key, const Rows& value, const Cache& keys, const Cache& values,
              const Indices& slots, const std::vector<float>& key_scales = {},
              const std::vector<float>& value_scales = {});
  void Copy(const std::vector<Cache>& keys, const std::vector<Cache>& values,
            const Indices& sources, const Indices& destinations, bool on_device);

  // Every Memory of the test.
  ::testing::AssertionResult AllAsExpected();

  std::mt19937 random_{1};

 private:
  std::optional<CacheOps> ops_;
  std::vector<std::unique_ptr<Memory>> memories_;
  std::vector<Buffer> lists_;
};

inline constexpr DType kRowDTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32};
inline constexpr DType kFp8DTypes[] = {DType::kFloat8E4M3, DType::kFloat8E5M2};
inline constexpr DeviceLayout kLayouts[] = {DeviceLayout::kTokenMajor, DeviceLayout::kHeadMajor,
                                            DeviceLayout::kBlocked};

}  // namespace kvtier::test
