// vLLM's functions that copy whole blocks.
#include <algorithm>

#include "cache_call.h"
#include "docstrings.h"

namespace kvtier::python {
namespace {

using nb::literals::operator""_a;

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
          .dtype = BitsType(cache),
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

// A tensor as plain memory. The dimensions after the first may lie in any order.
absl::Span<std::byte> BytesOf(const Tensor& tensor) {
  absl::InlinedVector<std::pair<int64_t, int64_t>, 5> axes;
  for (int i = 1; i < tensor.rank(); ++i) axes.emplace_back(tensor.strides[i], tensor.shape[i]);
  std::sort(axes.begin(), axes.end());
  if (tensor.rank() > 0) axes.emplace_back(tensor.strides[0], tensor.shape[0]);
  int64_t elements = 1;
  for (const auto& [stride, size] : axes) {
    if (size > 1 && stride != elements) {
      tensor.Refuse("its blocks must follow one another in memory, with no gaps");
    }
    elements *= size;
  }
  return {tensor.data, static_cast<size_t>(elements * tensor.bytes())};
}

// Sources and destinations in turn, copied from host memory.
std::vector<int64_t> HostPairs(nb::handle block_mapping) {
  const Tensor mapping = Contiguous("block_mapping", block_mapping);
  if (mapping.Elements() == 0) return {};
  mapping.ExpectOn(kHost);
  if (mapping.rank() != 2 || mapping.shape[1] != 2) mapping.Refuse("it must be [pairs, 2]");
  const IndexList list = mapping.AsDeviceList();
  const auto copy = [&](const auto* first) {
    return std::vector<int64_t>(first, first + list.size());
  };
  return list.is_int64() ? copy(static_cast<const int64_t*>(list.data()))
                         : copy(static_cast<const int32_t*>(list.data()));
}

struct ByteCopy {
  std::byte* to;
  const std::byte* from;
  int64_t bytes;
};

std::vector<ByteCopy> PlanSwap(const Tensor& src, const Tensor& dst, int64_t block_bytes,
                               absl::Span<const int64_t> pairs) {
  const absl::Span<std::byte> from = BytesOf(src);
  const absl::Span<std::byte> to = BytesOf(dst);
  if (block_bytes < 1) Refuse("block_size_in_bytes is ", block_bytes, "; it must be positive");
  const bool apart = from.end() <= to.begin() || to.end() <= from.begin();
  if (!apart && (to.begin() - from.begin()) % block_bytes != 0) {
    dst.Refuse("its blocks partly overlap those of src");
  }
  const auto find = [&](const Tensor& tensor, absl::Span<std::byte> memory, size_t entry) {
    const int64_t blocks = std::ssize(memory) / block_bytes;
    if (pairs[entry] < 0 || pairs[entry] >= blocks) {
      Refuse("block_mapping[", entry / 2, ", ", entry % 2, "] is ", pairs[entry], ", but ",
             tensor.name, " has ", blocks, " blocks of ", block_bytes, " bytes");
    }
    return memory.data() + pairs[entry] * block_bytes;
  };
  std::vector<ByteCopy> copies;
  for (size_t i = 0; i < pairs.size(); i += 2) {
    const ByteCopy copy = {find(dst, to, i + 1), find(src, from, i), block_bytes};
    // Within one tensor a run may be a chain, which must be copied block by block.
    if (apart && i > 0 && pairs[i] == pairs[i - 2] + 1 && pairs[i + 1] == pairs[i - 1] + 1) {
      copies.back().bytes += block_bytes;
    } else if (copy.to != copy.from) {
      copies.push_back(copy);
    }
  }
  return copies;
}

void SwapBlocks(nb::handle src, nb::handle dst, nb::handle block_size_in_bytes,
                nb::handle block_mapping) {
  const Tensor from = Tensor::Borrow("src", src);
  const Tensor to = Tensor::Borrow("dst", dst);
  to.ExpectWritable();
  const int ordinal = from.ordinal == kHost ? to.ordinal : from.ordinal;
  if (to.ordinal != kHost) to.ExpectOn(ordinal);
  // Earlier releases of vLLM give no size, and so have the mapping in third place.
  if (block_mapping.is_none()) std::swap(block_mapping, block_size_in_bytes);
  int64_t block_bytes = from.Elements(1) * from.bytes();
  if (block_size_in_bytes.is_none()) {
    if (to.Elements(1) * to.bytes() != block_bytes) {
      to.Refuse(absl::StrCat("its blocks must have the ", block_bytes, " bytes of those of src"));
    }
  } else if (!nb::try_cast(block_size_in_bytes, block_bytes)) {
    Refuse("block_size_in_bytes is ", nb::repr(block_size_in_bytes).c_str(), "; it must be an int");
  }
  const std::vector<ByteCopy> copies = PlanSwap(from, to, block_bytes, HostPairs(block_mapping));

  const Device device = OpenDevice(DeviceName(ordinal));
  const StreamArgument stream(device, nb::none());
  absl::Status status;
  // A copy with memory that is not pinned may wait for the stream.
  RunWithoutGil([&] {
    for (const ByteCopy& copy : copies) {
      if (status.ok()) status = device.Copy(copy.to, copy.from, copy.bytes, stream.get());
    }
    if (ordinal == kHost) status.Update(device.Synchronize(stream.get()));
  });
  Check(status);
}

}  // namespace

void BindCacheCopies(nb::module_& module) {
  Define(module, "copy_blocks", CopyBlocks, "key_caches"_a, "value_caches"_a, "src"_a = nb::none(),
         "dst"_a = nb::none(), nb::kw_only(), "block_mapping"_a = nb::none());
  Define(module, "swap_blocks", SwapBlocks, "src"_a, "dst"_a, "block_size_in_bytes"_a = nb::none(),
         "block_mapping"_a = nb::none());
}

}  // namespace kvtier::python
