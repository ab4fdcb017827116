// vLLM's functions that write rows to a cache.
#include <nanobind/stl/string.h>

#include "cache_call.h"
#include "docstrings.h"

namespace kvtier::python {
namespace {

using nb::literals::operator""_a;

// [tokens, heads, head_dim], or [tokens, size] as one head.
RowsView Rows(const Tensor& rows, int rank, int ordinal) {
  rows.ExpectOn(ordinal);
  if (rows.rank() != rank) {
    rows.Refuse(rank == 3 ? "it must be [tokens, heads, head_dim]" : "it must be [tokens, size]");
  }
  return {.data = rows.data,
          .dtype = FloatType(rows),
          .tokens = rows.shape[0],
          .heads = rank == 3 ? Size(rows, rows.shape[1]) : 1,
          .head_dim = Size(rows, rows.shape.back()),
          .token_stride = rows.strides[0],
          .head_stride = rank == 3 ? rows.strides[1] : 0,
          .element_stride = rows.shape.back() > 1 ? rows.strides.back() : 1};
}

// Which dimension of a cache tensor is which. Pages come first.
struct CacheLayout {
  const char* shape;
  int rank;
  int token;
  int head;     // 0 if there is one head
  int element;  // or group of elements, which the last of five dimensions then runs through
};
constexpr CacheLayout kBlockedKeys = {"[blocks, heads, head_dim / x, block_size, x]", 5, 3, 1, 2};
constexpr CacheLayout kBlockedValues = {"[blocks, heads, head_dim, block_size]", 4, 3, 1, 2};
constexpr CacheLayout kFlash = {"[blocks, block_size, heads, head_dim]", 4, 1, 2, 3};
constexpr CacheLayout kLatents = {"[blocks, block_size, size]", 3, 1, 0, 2};

CacheView Cache(const Tensor& cache, const CacheLayout& layout, DType stored, int ordinal) {
  cache.ExpectOn(ordinal);
  cache.ExpectWritable();
  if (cache.rank() != layout.rank) cache.Refuse(absl::StrCat("it must be ", layout.shape));
  ExpectStored(cache, stored, "these rows and kv_cache_dtype");
  const bool grouped = layout.rank == 5;
  if (grouped && !cache.IsContiguous(4)) cache.Refuse("its last dimension must be contiguous");
  const int group = grouped ? Size(cache, cache.shape[4]) : 1;
  CacheView view = {.data = cache.data,
                    .dtype = stored,
                    .pages = cache.shape[0],
                    .page_size = Size(cache, cache.shape[layout.token]),
                    .heads = layout.head ? Size(cache, cache.shape[layout.head]) : 1,
                    .head_dim = Size(cache, cache.shape[layout.element] * group),
                    .page_stride = cache.strides[0],
                    .token_stride = cache.strides[layout.token],
                    .head_stride = layout.head ? cache.strides[layout.head] : 0};
  if (cache.shape[layout.element] > 1 && cache.strides[layout.element] != group) {
    view.group = group;
    view.group_stride = cache.strides[layout.element];
  }
  return view;
}

Tensor Slots(nb::handle slot_mapping, int ordinal) {
  Tensor slots = Contiguous("slot_mapping", slot_mapping);
  slots.ExpectOn(ordinal);
  if (slots.rank() != 1) slots.Refuse("it must be [tokens]");
  return slots;
}

template <const CacheLayout& kKeyLayout, const CacheLayout& kValueLayout>
void Reshape(nb::handle key, nb::handle value, nb::handle key_cache, nb::handle value_cache,
             nb::handle slot_mapping, const std::string& kv_cache_dtype, nb::handle k_scale,
             nb::handle v_scale) {
  const Tensor tensors[] = {Tensor::Read("key", key), Tensor::Read("value", value),
                            Tensor::Read("key_cache", key_cache),
                            Tensor::Read("value_cache", value_cache)};
  const int ordinal = tensors[2].ordinal;
  const RowsView keys = Rows(tensors[0], 3, ordinal);
  const RowsView values = Rows(tensors[1], 3, ordinal);
  const DType stored = StoredType(kv_cache_dtype, keys.dtype);
  const CacheView key_view = Cache(tensors[2], kKeyLayout, stored, ordinal);
  const CacheView value_view = Cache(tensors[3], kValueLayout, stored, ordinal);
  const Tensor slots = Slots(slot_mapping, ordinal);
  const IndexList list = slots.AsDeviceList();
  const Scale key_scale("k_scale", k_scale, stored != keys.dtype, key, ordinal);
  const Scale value_scale("v_scale", v_scale, stored != keys.dtype, key, ordinal);
  Run(ordinal, {{"slots", "slot_mapping"}, {"scales.key", "k_scale"}, {"scales.value", "v_scale"}},
      [&](const CacheOps& ops, Stream stream) {
        return ops.ReshapeAndCache(keys, values, key_view, value_view, list, stream,
                                   {key_scale.view, value_scale.view});
      });
}

void ReshapeBlocked(nb::handle key, nb::handle value, nb::handle key_cache, nb::handle value_cache,
                    nb::handle slot_mapping, const std::string& kv_cache_dtype, nb::handle k_scale,
                    nb::handle v_scale, bool interleaved_v) {
  if (interleaved_v) Refuse("interleaved_v is True; kvtier lacks that order of V");
  Reshape<kBlockedKeys, kBlockedValues>(key, value, key_cache, value_cache, slot_mapping,
                                        kv_cache_dtype, k_scale, v_scale);
}

void ConcatAndCacheMla(nb::handle kv_c, nb::handle k_pe, nb::handle kv_cache,
                       nb::handle slot_mapping, const std::string& kv_cache_dtype, nb::handle scale,
                       bool skip_scale) {
  const Tensor tensors[] = {Tensor::Read("kv_c", kv_c), Tensor::Read("k_pe", k_pe),
                            Tensor::Read("kv_cache", kv_cache)};
  const int ordinal = tensors[2].ordinal;
  const RowsView latent = Rows(tensors[0], 2, ordinal);
  const RowsView rope = Rows(tensors[1], 2, ordinal);
  const DType stored = StoredType(kv_cache_dtype, latent.dtype);
  const CacheView cache = Cache(tensors[2], kLatents, stored, ordinal);
  if (cache.group != 0) tensors[2].Refuse("its last dimension must be contiguous");
  const Tensor slots = Slots(slot_mapping, ordinal);
  const IndexList list = slots.AsDeviceList();
  const Scale both("scale", scale, stored != latent.dtype && !skip_scale, kv_c, ordinal);
  Run(ordinal,
      {{"slots", "slot_mapping"}, {"latent", "kv_c"}, {"rope", "k_pe"}, {"cache.", "kv_cache."}},
      [&](const CacheOps& ops, Stream stream) {
        return ops.ConcatAndCache(latent, rope, cache, list, stream, both.view);
      });
}

void CheckIndices(nb::handle device) {
  const int ordinal = ReadDevice(device).cuda_ordinal();
  Run(ordinal, {{"slots", "slot_mapping"}},
      [](const CacheOps& ops, Stream) { return ops.TakeIndexError(); });
}

}  // namespace

void BindCacheOps(nb::module_& module) {
  Define(module, "reshape_and_cache", ReshapeBlocked, "key"_a, "value"_a, "key_cache"_a,
         "value_cache"_a, "slot_mapping"_a, "kv_cache_dtype"_a = "auto", "k_scale"_a = nb::none(),
         "v_scale"_a = nb::none(), "interleaved_v"_a = false);
  Define(module, "reshape_and_cache_flash", Reshape<kFlash, kFlash>, "key"_a, "value"_a,
         "key_cache"_a, "value_cache"_a, "slot_mapping"_a, "kv_cache_dtype"_a = "auto",
         "k_scale"_a = nb::none(), "v_scale"_a = nb::none());
  Define(module, "concat_and_cache_mla", ConcatAndCacheMla, "kv_c"_a, "k_pe"_a, "kv_cache"_a,
         "slot_mapping"_a, "kv_cache_dtype"_a = "auto", "scale"_a = nb::none(),
         "skip_scale"_a = false);
  Define(module, "check_indices", CheckIndices, "device"_a = "auto");
  BindCacheCopies(module);
  BindCacheGathers(module);
}

}  // namespace kvtier::python
