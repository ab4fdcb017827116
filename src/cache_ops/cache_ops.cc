#include "kvtier/cache_ops.h"

#include <new>
#include <utility>

#include "cache_ops/page_copy.h"
#include "cache_ops/slot_plan.h"
#include "cache_ops/views.h"
#include "core/access.h"
#include "core/status.h"

namespace kvtier {
namespace internal {

struct CacheOpsState {
  Backend& backend() const { return *Access::Impl(device); }
  IndexFault* fault() const { return fault_memory.as<IndexFault>(); }

  Device device;
  Buffer fault_memory;
};

namespace {

// What every write and gather is given, besides its cache.
struct SlotCall {
  const CacheOpsState& ops;
  SlotDirection direction;
  const RowsView& key;
  const RowsView& value;
  IndexList slots;
  Stream stream;
};

absl::Status Queue(const SlotCall& call, const SlotOperand& key, const SlotOperand& value) {
  Backend& backend = call.ops.backend();
  KVTIER_ASSIGN_OR_RETURN(SlotArgs args,
                          PlanSlots(backend, call.direction, key, value, call.slots));
  if (args.tokens == 0) return absl::OkStatus();
  args.fault = call.ops.fault();
  return backend.MoveSlots(args, call.stream);
}

absl::Status OnTwoCaches(const SlotCall& call, const CacheView& key_cache,
                         const CacheView& value_cache, const KvScales& scales) {
  return Queue(call, {"key", call.key, "key_cache", key_cache, "scales.key", scales.key},
               {"value", call.value, "value_cache", value_cache, "scales.value", scales.value});
}

// The latent and the rotary part go to two ranges of the cache's columns.
absl::Status OnJoinedCache(const SlotCall& call, const CacheView& cache, ScaleView scale) {
  KVTIER_RETURN_IF_ERROR(CheckCache(call.ops.backend(), "cache", cache));
  const int latent = call.key.head_dim;
  const int rope = call.value.head_dim;
  if (latent < 0 || rope < 0 || int64_t{latent} + rope != cache.head_dim) {
    return InvalidArgument("latent.head_dim is ", latent, " and rope.head_dim is ", rope,
                           "; they must add up to cache.head_dim, ", cache.head_dim);
  }
  if (cache.group != 0) return InvalidArgument("cache.group is ", cache.group, "; MLA needs 0");
  CacheView latent_cache = cache;
  latent_cache.head_dim = latent;
  CacheView rope_cache = cache;
  rope_cache.head_dim = rope;
  rope_cache.data = static_cast<std::byte*>(cache.data) + latent * DTypeBytes(cache.dtype);
  return Queue(call, {"latent", call.key, "cache", latent_cache, "scale", scale},
               {"rope", call.value, "cache", rope_cache, "scale", scale});
}

absl::Status CheckSameDevice(const CacheOpsState& ops, const DevicePool& pool) {
  if (pool.device() == ops.device) return absl::OkStatus();
  return InvalidArgument("the pool is on ", pool.device().name(),
                         ", but these operations were created for another device, ",
                         ops.device.name());
}

absl::Status OnPool(const SlotCall& call, const DevicePool& pool, int layer,
                    const KvScales& scales) {
  KVTIER_RETURN_IF_ERROR(CheckSameDevice(call.ops, pool));
  const KvGeometry& geometry = pool.geometry();
  KVTIER_RETURN_IF_ERROR(CheckRange("layer", layer, 0, geometry.layers() - 1));
  if (geometry.mha()) {
    KVTIER_ASSIGN_OR_RETURN(const CacheView keys, ViewOfPool(pool, layer, PlaneRole::kKey));
    KVTIER_ASSIGN_OR_RETURN(const CacheView values, ViewOfPool(pool, layer, PlaneRole::kValue));
    return OnTwoCaches(call, keys, values, scales);
  }
  if (!geometry.mla()) {
    return InvalidArgument("the pool's geometry (", geometry.ToString(),
                           ") has no MhaShape or MlaShape; describe its planes with CacheViews");
  }
  if (call.key.head_dim != geometry.mla()->latent_dim) {
    return InvalidArgument("key.head_dim is ", call.key.head_dim, ", but the pool's latent_dim is ",
                           geometry.mla()->latent_dim);
  }
  KVTIER_ASSIGN_OR_RETURN(const CacheView cache, ViewOfPool(pool, layer, PlaneRole::kLatent));
  return OnJoinedCache(call, cache, scales.key);
}

absl::Status Copy(const CacheOpsState& ops, absl::StatusOr<PagedPlanes> memory,
                  const absl::StatusOr<PairLists>& lists, Stream stream) {
  KVTIER_RETURN_IF_ERROR(memory.status());
  KVTIER_RETURN_IF_ERROR(lists.status());
  return CopyPages(ops.backend(), *std::move(memory), *lists, ops.fault(), stream);
}

}  // namespace
}  // namespace internal

using internal::SlotDirection;

absl::StatusOr<CacheOps> CacheOps::Create(const Device& device) {
  KVTIER_ASSIGN_OR_RETURN(Buffer memory, device.AllocatePinned(sizeof(internal::IndexFault)));
  new (memory.data()) internal::IndexFault();
  return CacheOps(std::make_shared<internal::CacheOpsState>(
      internal::CacheOpsState{device, std::move(memory)}));
}

const Device& CacheOps::device() const { return impl_->device; }

absl::Status CacheOps::ReshapeAndCache(const RowsView& key, const RowsView& value,
                                       const CacheView& key_cache, const CacheView& value_cache,
                                       IndexList slots, Stream stream,
                                       const KvScales& scales) const {
  return internal::OnTwoCaches({*impl_, SlotDirection::kWrite, key, value, slots, stream},
                               key_cache, value_cache, scales);
}

absl::Status CacheOps::ConcatAndCache(const RowsView& latent, const RowsView& rope,
                                      const CacheView& cache, IndexList slots, Stream stream,
                                      ScaleView scale) const {
  return internal::OnJoinedCache({*impl_, SlotDirection::kWrite, latent, rope, slots, stream},
                                 cache, scale);
}

absl::Status CacheOps::ReshapeAndCache(const RowsView& key, const RowsView& value,
                                       const DevicePool& pool, int layer, IndexList slots,
                                       Stream stream, const KvScales& scales) const {
  return internal::OnPool({*impl_, SlotDirection::kWrite, key, value, slots, stream}, pool, layer,
                          scales);
}

absl::Status CacheOps::Gather(const RowsView& key, const RowsView& value,
                              const CacheView& key_cache, const CacheView& value_cache,
                              IndexList slots, Stream stream, const KvScales& scales) const {
  return internal::OnTwoCaches({*impl_, SlotDirection::kGather, key, value, slots, stream},
                               key_cache, value_cache, scales);
}

absl::Status CacheOps::GatherAndSplit(const RowsView& latent, const RowsView& rope,
                                      const CacheView& cache, IndexList slots, Stream stream,
                                      ScaleView scale) const {
  return internal::OnJoinedCache({*impl_, SlotDirection::kGather, latent, rope, slots, stream},
                                 cache, scale);
}

absl::Status CacheOps::Gather(const RowsView& key, const RowsView& value, const DevicePool& pool,
                              int layer, IndexList slots, Stream stream,
                              const KvScales& scales) const {
  return internal::OnPool({*impl_, SlotDirection::kGather, key, value, slots, stream}, pool, layer,
                          scales);
}

absl::Status CacheOps::FindSlots(const PageTablesView& tables, absl::Span<int64_t> slots,
                                 Stream stream) const {
  internal::Backend& backend = impl_->backend();
  KVTIER_ASSIGN_OR_RETURN(internal::SlotLookupArgs args, PlanSlotLookup(backend, tables, slots));
  if (args.rows == 0) return absl::OkStatus();
  args.fault = impl_->fault();
  return backend.LookUpSlots(args, stream);
}

absl::Status CacheOps::CopyBlocks(absl::Span<const CacheView> key_caches,
                                  absl::Span<const CacheView> value_caches, IndexList sources,
                                  IndexList destinations, Stream stream) const {
  internal::Backend& backend = impl_->backend();
  return internal::Copy(*impl_, PlanesOfCaches(backend, key_caches, value_caches),
                        PairsOfTwoLists(backend, sources, destinations), stream);
}

absl::Status CacheOps::CopyBlocks(absl::Span<const CacheView> key_caches,
                                  absl::Span<const CacheView> value_caches, IndexList pairs,
                                  Stream stream) const {
  internal::Backend& backend = impl_->backend();
  return internal::Copy(*impl_, PlanesOfCaches(backend, key_caches, value_caches),
                        PairsOfOneList(backend, pairs), stream);
}

absl::Status CacheOps::CopyBlocks(const DevicePool& pool, IndexList sources, IndexList destinations,
                                  Stream stream) const {
  KVTIER_RETURN_IF_ERROR(internal::CheckSameDevice(*impl_, pool));
  return internal::Copy(*impl_, internal::PlanesOfPool(pool),
                        PairsOfTwoLists(impl_->backend(), sources, destinations), stream);
}

absl::Status CacheOps::TakeIndexError() const {
  const internal::IndexFault fault = internal::TakeFault(impl_->fault());
  if (fault.list == 0) return absl::OkStatus();
  if (fault.list == internal::kPageTable) {
    return absl::OutOfRangeError(absl::StrCat("row ", fault.position, " was token ", fault.value,
                                              ", outside its page table, and was skipped"));
  }
  const char* list = fault.list == internal::kSlotList     ? "slots"
                     : fault.list == internal::kSourceList ? "sources"
                                                           : "destinations";
  return absl::OutOfRangeError(absl::StrCat(list, "[", fault.position, "] was ", fault.value,
                                            ", past the end of the cache, and was skipped"));
}

}  // namespace kvtier
