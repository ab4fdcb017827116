#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvtier/device.h"
#include "kvtier/device_pool.h"
#include "kvtier/geometry.h"
#include "kvtier/types.h"

namespace kvtier {

namespace internal {
struct CacheOpsState;
}

// A borrowed [tokens, heads, head_dim] tensor in device memory. Strides count elements.
struct RowsView {
  void* data = nullptr;
  DType dtype = DType::kBFloat16;
  int64_t tokens = 0;
  int heads = 0;
  int head_dim = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t element_stride = 1;

  static RowsView Dense(void* data, DType dtype, int64_t tokens, int heads, int head_dim) {
    return {data, dtype, tokens, heads, head_dim, int64_t{heads} * head_dim, head_dim};
  }
};

// One layer's K, V or MLA rows (one head), borrowed, in device memory. Strides count elements and
// are not negative, and no two elements share an address. Element `d` of a head is at
//
//   page * page_stride + token * token_stride + head * head_stride + d
//
// or, if `group` is set, with `d / group * group_stride + d % group` in place of `d`. In the
// blocked layout K has groups of 16 bytes, and V groups of one element.
//
// A view has fewer than 2^31 slots, and a token's row at most 2^21 elements. Its length cannot be
// checked. Any alignment of whole elements works, but full speed needs multiples of 16 bytes.
struct CacheView {
  void* data = nullptr;
  DType dtype = DType::kBFloat16;
  int64_t pages = 0;
  int page_size = 0;
  int heads = 0;
  int head_dim = 0;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int group = 0;
  int64_t group_stride = 0;

  // Contiguous pages of K or V. `shape.layers` is not used.
  static CacheView Keys(void* data, int64_t pages, const MhaShape& shape);
  static CacheView Values(void* data, int64_t pages, const MhaShape& shape);
};

// Scales for an fp8 cache, in device memory: one for the tensor, or one for each head. None is 1.
struct ScaleView {
  const float* data = nullptr;
  int count = 1;
};

struct KvScales {
  ScaleView key;
  ScaleView value;
};

// The page tables of some sequences whose rows lie one after another, borrowed, in device memory.
struct PageTablesView {
  const int32_t* pages = nullptr;  // [sequences, max_pages]; a negative page is padding
  int sequences = 0;
  int max_pages = 0;
  int64_t sequence_stride = 0;  // in entries
  int page_size = 0;
  // [sequences + 1], ascending. Sequence s has the rows from entry s up to entry s + 1.
  const int32_t* row_starts = nullptr;
  // [sequences]: the token of each sequence that its first row stands for. None is 0.
  const int32_t* first_tokens = nullptr;
};

// The kernels that write, read and copy cache pages, on a DevicePool or on an engine's own tensors.
//
// A call checks its arguments and queues work on `stream`. It allocates no device memory, never
// waits, and can be captured in a CUDA graph. The memory that it names, pools included, must live
// until the work has run, and this object as long as such a graph is replayed. A replay
// reads lists and scales in device memory afresh. Pairs in host memory are fixed at capture. A list
// has fewer than 2^31 entries.
//
// Copies share one record of index errors. Thread-safe. Dropping the last copy waits for the
// device, so make one at start-up.
class CacheOps {
 public:
  static absl::StatusOr<CacheOps> Create(const Device& device);

  const Device& device() const;

  // Writes row i of `key` and `value` to `slots[i]`, a list in device or pinned memory. Rows past
  // the end of the list, and those with a negative slot, are padding. A slot past the end of the
  // cache is skipped and left for TakeIndexError. A slot listed twice gets a mix of its rows.
  //
  // If rows and cache have one dtype, bits are copied and `scales` ignored. Otherwise the cache is
  // fp8, and stores x / scale, computed in fp32 and rounded to nearest even. It saturates at 448
  // (e4m3) or 57,344 (e5m2), infinities included, and NaN is stored as 0x7F.
  absl::Status ReshapeAndCache(const RowsView& key, const RowsView& value,
                               const CacheView& key_cache, const CacheView& value_cache,
                               IndexList slots, Stream stream, const KvScales& scales = {}) const;
  // For MLA: a row of `cache` is the latent followed by the rotary part.
  absl::Status ConcatAndCache(const RowsView& latent, const RowsView& rope, const CacheView& cache,
                              IndexList slots, Stream stream, ScaleView scale = {}) const;
  // For a pool of an MhaShape or an MlaShape. With MLA, `key` is the latent, `value` is the rotary
  // part, and `scales.key` serves both.
  absl::Status ReshapeAndCache(const RowsView& key, const RowsView& value, const DevicePool& pool,
                               int layer, IndexList slots, Stream stream,
                               const KvScales& scales = {}) const;

  // The inverses: fill row i from `slots[i]`, times the scale. Skipped rows stay as they are.
  absl::Status Gather(const RowsView& key, const RowsView& value, const CacheView& key_cache,
                      const CacheView& value_cache, IndexList slots, Stream stream,
                      const KvScales& scales = {}) const;
  absl::Status GatherAndSplit(const RowsView& latent, const RowsView& rope, const CacheView& cache,
                              IndexList slots, Stream stream, ScaleView scale = {}) const;
  absl::Status Gather(const RowsView& key, const RowsView& value, const DevicePool& pool, int layer,
                      IndexList slots, Stream stream, const KvScales& scales = {}) const;

  // Fills `slots`, in device memory, with each row's slot, for a gather or a write. A row of no
  // sequence, or of a negative page, gets -1. So does one whose token is outside its table, which
  // is left for TakeIndexError.
  absl::Status FindSlots(const PageTablesView& tables, absl::Span<int64_t> slots,
                         Stream stream) const;

  // Copies page `sources[i]` to `destinations[i]` in every cache. `value_caches` is empty for MLA.
  // One launch covers up to 512 planes of 8 shapes, and 1,024 pairs in host memory or all on the
  // device. Gaps that a view's strides skip are left alone.
  //
  // Lists in host memory act as if copied one pair after another, chains and repeats included. If
  // a page is out of range, nothing is copied.
  //
  // Lists on the device are copied all at once: a page that is the destination of two pairs, or a
  // copy of another pair's destination, ends as an unspecified mix. A pair with a negative page is
  // padding. One with a page past the end is skipped and left for TakeIndexError.
  absl::Status CopyBlocks(absl::Span<const CacheView> key_caches,
                          absl::Span<const CacheView> value_caches, IndexList sources,
                          IndexList destinations, Stream stream) const;
  // The same with one [n, 2] list: source, destination, source, destination, ...
  absl::Status CopyBlocks(absl::Span<const CacheView> key_caches,
                          absl::Span<const CacheView> value_caches, IndexList pairs,
                          Stream stream) const;
  // The same for every plane of a pool, side planes included.
  absl::Status CopyBlocks(const DevicePool& pool, IndexList sources, IndexList destinations,
                          Stream stream) const;

  // OutOfRange, naming one such index, if work that has run since the last call met an index past
  // the end. Never waits: to cover a call, wait for its stream first. It reads one word of pinned
  // memory, so it can be called every step.
  absl::Status TakeIndexError() const;

 private:
  friend struct internal::Access;
  explicit CacheOps(std::shared_ptr<internal::CacheOpsState> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<internal::CacheOpsState> impl_;
};

}  // namespace kvtier
