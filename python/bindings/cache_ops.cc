// vLLM's cache functions, on CacheOps.
#include "kvtier/cache_ops.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "absl/strings/str_replace.h"
#include "arguments.h"

namespace kvtier::python {
namespace {

using nb::literals::operator""_a;

// The library's names for arguments, and ours.
using Renames = std::initializer_list<std::pair<absl::string_view, absl::string_view>>;

// Never destroyed: a captured graph may be replayed at any time. Guarded by the GIL.
const CacheOps& OpsOn(int ordinal) {
  ExpectUsableDevices();
  static auto* all = new std::map<int, CacheOps>;
  if (const auto found = all->find(ordinal); found != all->end()) return found->second;
  const Device device = OpenDevice(DeviceName(ordinal));
  return all->emplace(ordinal, Check(CacheOps::Create(device))).first->second;
}

// On a GPU, queues on the current stream. On the CPU, runs to the end.
void Run(int ordinal, Renames renames,
         absl::FunctionRef<absl::Status(const CacheOps&, Stream)> queue) {
  const CacheOps& ops = OpsOn(ordinal);
  const Stream stream = StreamArgument(ops.device(), nb::none()).get();
  absl::Status status;
  if (ordinal != kHost) {
    status = queue(ops, stream);
  } else {
    RunWithoutGil([&] {
      static std::mutex mutex;  // so that a call takes no other thread's index error
      std::lock_guard lock(mutex);
      status = queue(ops, stream);
      if (status.ok()) status = ops.device().Synchronize(stream);
      if (status.ok()) status = ops.TakeIndexError();
    });
  }
  if (!status.ok()) Raise({status.code(), absl::StrReplaceAll(status.message(), renames)});
}

int Size(const Tensor& tensor, int64_t size) {
  if (!std::in_range<int>(size)) tensor.Refuse("a dimension is too long");
  return size;
}

DType FloatType(const Tensor& tensor) {
  if (!tensor.dtype()) tensor.Refuse("it must be of float32, float16, bfloat16 or float8");
  return *tensor.dtype();
}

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

// What `kv_cache_dtype` says that the cache holds.
DType StoredType(const std::string& kv_cache_dtype, DType rows) {
  const DType types[] = {rows,
                         DType::kFloat8E4M3,
                         DType::kFloat8E4M3,
                         DType::kFloat8E5M2,
                         DType::kFloat16,
                         DType::kBFloat16};
  return types[Choose("kv_cache_dtype", kv_cache_dtype,
                      {"auto", "fp8", "fp8_e4m3", "fp8_e5m2", "float16", "bfloat16"})];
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
  if (cache.dtype() != stored && !(cache.HoldsBytes() && DTypeBytes(stored) == 1)) {
    cache.Refuse(
        absl::StrCat("with these rows and kv_cache_dtype it must be of ", TorchName(stored)));
  }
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

// A temporary may be dropped once its work is queued: PyTorch reuses memory in stream order.
Tensor Contiguous(const char* name, nb::handle object) {
  Tensor tensor = Tensor::Read(name, object);
  if (tensor.IsContiguous() || !nb::hasattr(object, "contiguous")) return tensor;
  return Tensor::Borrow(name, object.attr("contiguous")());
}

Tensor Slots(nb::handle slot_mapping, int ordinal) {
  Tensor slots = Contiguous("slot_mapping", slot_mapping);
  slots.ExpectOn(ordinal);
  if (slots.rank() != 1) slots.Refuse("it must be [tokens]");
  return slots;
}

// None, a number, or a tensor. It is not even read unless the rows are converted.
struct Scale {
  Scale(const char* name, nb::handle scale, bool converts, nb::handle rows, int ordinal) {
    if (!converts || scale.is_none()) return;
    const bool number = PyFloat_Check(scale.ptr()) || PyLong_Check(scale.ptr());
    if (number && nb::cast<double>(scale) == 1) return;
    const Tensor tensor = number ? Tensor::Borrow(name, Interop("scale_beside", name, scale, rows))
                                 : Contiguous(name, scale);
    tensor.ExpectOn(ordinal);
    if (tensor.dtype() != DType::kFloat32 || tensor.Elements() == 0 || !tensor.IsContiguous()) {
      tensor.Refuse("it must be one float32, or one for each head");
    }
    view = {reinterpret_cast<float*>(tensor.data), Size(tensor, tensor.Elements())};
    owner = tensor.owner;
  }

  ScaleView view;
  nb::object owner;
};

void DefineWrite(nb::module_& module, const char* name, const CacheLayout* key_layout,
                 const CacheLayout* value_layout) {
  const auto write = [=](nb::handle key, nb::handle value, nb::handle key_cache,
                         nb::handle value_cache, nb::handle slot_mapping,
                         const std::string& kv_cache_dtype, nb::handle k_scale,
                         nb::handle v_scale) {
    const Tensor tensors[] = {Tensor::Read("key", key), Tensor::Read("value", value),
                              Tensor::Read("key_cache", key_cache),
                              Tensor::Read("value_cache", value_cache)};
    const int ordinal = tensors[2].ordinal;
    const RowsView keys = Rows(tensors[0], 3, ordinal);
    const RowsView values = Rows(tensors[1], 3, ordinal);
    const DType stored = StoredType(kv_cache_dtype, keys.dtype);
    const CacheView key_view = Cache(tensors[2], *key_layout, stored, ordinal);
    const CacheView value_view = Cache(tensors[3], *value_layout, stored, ordinal);
    const Tensor slots = Slots(slot_mapping, ordinal);
    const IndexList list = slots.AsDeviceList();
    const Scale key_scale("k_scale", k_scale, stored != keys.dtype, key, ordinal);
    const Scale value_scale("v_scale", v_scale, stored != keys.dtype, key, ordinal);
    Run(ordinal,
        {{"slots", "slot_mapping"}, {"scales.key", "k_scale"}, {"scales.value", "v_scale"}},
        [&](const CacheOps& ops, Stream stream) {
          return ops.ReshapeAndCache(keys, values, key_view, value_view, list, stream,
                                     {key_scale.view, value_scale.view});
        });
  };
  module.def(name, write, "key"_a, "value"_a, "key_cache"_a, "value_cache"_a, "slot_mapping"_a,
             "kv_cache_dtype"_a = "auto", "k_scale"_a = nb::none(), "v_scale"_a = nb::none());
}

void ConcatAndCacheMla(nb::handle kv_c, nb::handle k_pe, nb::handle kv_cache,
                       nb::handle slot_mapping, const std::string& kv_cache_dtype,
                       nb::handle scale) {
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
  const Scale both("scale", scale, stored != latent.dtype, kv_c, ordinal);
  Run(ordinal,
      {{"slots", "slot_mapping"}, {"latent", "kv_c"}, {"rope", "k_pe"}, {"cache.", "kv_cache."}},
      [&](const CacheOps& ops, Stream stream) {
        return ops.ConcatAndCache(latent, rope, cache, list, stream, both.view);
      });
}

// A cache of any layout and dtype, as bytes to be copied page by page.
CacheView PagesOf(const Tensor& cache) {
  constexpr int64_t kLongestRun = 1 << 16;  // well within the library's limit on a row
  if (cache.rank() < 2 || cache.bytes() > 4) {
    cache.Refuse("it must be [blocks, ...], with elements of at most 4 bytes");
  }
  struct Axis {
    int64_t stride;
    int64_t size;
  };
  absl::InlinedVector<Axis, 4> axes;
  for (int i = 1; i < cache.rank(); ++i) {
    if (cache.shape[i] != 1) axes.push_back({cache.strides[i], cache.shape[i]});
  }
  std::sort(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.stride < b.stride; });
  absl::InlinedVector<Axis, 4> joined = {{1, 1}};
  for (const Axis axis : axes) {
    Axis& last = joined.back();
    const bool fits = last.size == 1 || last.size * axis.size <= kLongestRun;
    if (axis.stride == last.stride * last.size && fits) {
      last.size *= axis.size;
    } else {
      joined.push_back(axis);
    }
  }
  if (joined.size() > 3) cache.Refuse("a block may have gaps along at most two dimensions");
  const Axis tokens = joined.size() > 1 ? joined.back() : Axis{0, 1};
  const Axis heads = joined.size() > 2 ? joined[1] : Axis{0, 1};
  return {.data = cache.data,
          .dtype = cache.bytes() == 4   ? DType::kFloat32
                   : cache.bytes() == 2 ? DType::kFloat16
                                        : DType::kFloat8E4M3,
          .pages = cache.shape[0],
          .page_size = Size(cache, tokens.size),
          .heads = Size(cache, heads.size),
          .head_dim = Size(cache, joined[0].size),
          .page_stride = cache.strides[0],
          .token_stride = tokens.stride,
          .head_stride = heads.stride};
}

// One list of layers. The first tensor of a call decides the device.
struct Layers {
  Layers(const char* name, nb::handle caches, std::optional<int>& ordinal)
      : items(ReadItems(name, caches)) {
    for (const nb::handle item : items) {
      const Tensor cache = Tensor::Read(absl::StrCat(name, "[", views.size(), "]"), item);
      if (!ordinal) ordinal = cache.ordinal;
      cache.ExpectOn(*ordinal);
      cache.ExpectWritable();
      views.push_back(PagesOf(cache));
      if (cache.owner) owners.push_back(cache.owner);
    }
  }

  nb::list items;
  std::vector<nb::object> owners;
  std::vector<CacheView> views;
};

Indices Blocks(const char* name, nb::handle blocks, int ordinal) {
  if (!nb::hasattr(blocks, "contiguous")) return {name, blocks, ordinal};
  return {name, blocks.attr("contiguous")(), ordinal};
}

void CopyBlocks(nb::handle key_caches, nb::handle value_caches, nb::handle src, nb::handle dst,
                nb::handle block_mapping) {
  std::optional<int> ordinal;
  const Layers keys("key_caches", key_caches, ordinal);
  const Layers values("value_caches", value_caches, ordinal);
  if (src.is_none() == block_mapping.is_none() || (src.is_none() && !dst.is_none())) {
    Refuse("give either src and dst, or block_mapping");
  }
  if (!ordinal) return;
  if (!dst.is_none()) {
    const Indices sources = Blocks("src", src, *ordinal);
    const Indices destinations = Blocks("dst", dst, *ordinal);
    return Run(*ordinal,
               {{"sources", "src"},
                {"destinations", "dst"},
                {"the source of pair", "src at"},
                {"the destination of pair", "dst at"}},
               [&](const CacheOps& ops, Stream stream) {
                 return ops.CopyBlocks(keys.views, values.views, sources.list(),
                                       destinations.list(), stream);
               });
  }
  const Tensor mapping = Contiguous("block_mapping", src.is_none() ? block_mapping : src);
  if (mapping.Elements() == 0) return;
  if (mapping.rank() != 2 || mapping.shape[1] != 2) mapping.Refuse("it must be [pairs, 2]");
  IndexList pairs = mapping.AsDeviceList();
  if (mapping.ordinal != kHost) {
    mapping.ExpectOn(*ordinal);
  } else if (pairs.is_int64()) {
    pairs = absl::MakeConstSpan(static_cast<const int64_t*>(pairs.data()), pairs.size());
  } else {
    pairs = absl::MakeConstSpan(static_cast<const int32_t*>(pairs.data()), pairs.size());
  }
  Run(*ordinal,
      {{"sources", "block_mapping.T[0]"},
       {"destinations", "block_mapping.T[1]"},
       {"of pair", "of block_mapping's pair"}},
      [&](const CacheOps& ops, Stream stream) {
        return ops.CopyBlocks(keys.views, values.views, pairs, stream);
      });
}

void CheckIndices(nb::handle device) {
  const int ordinal = ReadDevice(device).cuda_ordinal();
  Run(ordinal, {{"slots", "slot_mapping"}},
      [](const CacheOps& ops, Stream) { return ops.TakeIndexError(); });
}

}  // namespace

void BindCacheOps(nb::module_& module) {
  DefineWrite(module, "reshape_and_cache", &kBlockedKeys, &kBlockedValues);
  DefineWrite(module, "reshape_and_cache_flash", &kFlash, &kFlash);
  module.def("concat_and_cache_mla", ConcatAndCacheMla, "kv_c"_a, "k_pe"_a, "kv_cache"_a,
             "slot_mapping"_a, "kv_cache_dtype"_a = "auto", "scale"_a = nb::none());
  module.def("copy_blocks", CopyBlocks, "key_caches"_a, "value_caches"_a, "src"_a = nb::none(),
             "dst"_a = nb::none(), nb::kw_only(), "block_mapping"_a = nb::none());
  module.def("check_indices", CheckIndices, "device"_a = "auto");
}

}  // namespace kvtier::python
