// Devices, streams, geometries and pools.
#include "pools.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <thread>

#include "absl/strings/strip.h"
#include "docstrings.h"

namespace kvtier::python {
namespace {

using nb::literals::operator""_a;

const std::initializer_list<const char*> kRoles = {"key", "value", "latent", "other"};
const std::initializer_list<const char*> kDeviceLayouts = {"token_major", "head_major", "blocked"};

std::vector<PlaneSpec> ReadPlanes(nb::handle planes) {
  std::vector<PlaneSpec> specs;
  for (const nb::handle plane : ReadItems("planes", planes)) {
    PlaneSpec spec;
    std::string role;
    const auto field = [&](const char* name) { return nb::getattr(plane, name, nb::none()); };
    if (!nb::try_cast(field("layer"), spec.layer) ||
        !nb::try_cast(field("page_bytes"), spec.page_bytes) ||
        !nb::try_cast(field("token_rows"), spec.token_rows) || !nb::try_cast(field("role"), role)) {
      Refuse("planes[", specs.size(), "] is ", nb::repr(plane).c_str(), "; it must be a PlaneSpec");
    }
    spec.role = static_cast<PlaneRole>(Choose("role", role, kRoles));
    specs.push_back(spec);
  }
  return specs;
}

// Whether a page's elements fill one range of memory, in any order.
bool HasDensePages(const Tensor& tensor) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int i = 1; i < tensor.rank(); ++i) {
    if (tensor.shape[i] > 1) axes.emplace_back(tensor.strides[i], tensor.shape[i]);
  }
  std::sort(axes.begin(), axes.end());
  int64_t extent = 1;
  for (const auto& [stride, size] : axes) {
    if (stride != extent) return false;
    extent *= size;
  }
  return true;
}

// Adds a tensor [pages, ...] or, for token rows, [slots, ...].
void AddPlane(const Tensor& tensor, const KvGeometry& geometry, BorrowedMemory& memory) {
  const PlaneSpec& spec = geometry.planes()[memory.planes.size()];
  if (spec.role != PlaneRole::kOther && tensor.dtype() != geometry.dtype() &&
      !tensor.HoldsBytes()) {
    tensor.Refuse(absl::StrCat("it must be of ", TorchName(geometry.dtype()), " or uint8"));
  }
  const int page_size = geometry.page_size();
  const int64_t row_bytes = spec.page_bytes / page_size;
  const int64_t entry_bytes = tensor.rank() > 0 ? tensor.Elements(1) * tensor.bytes() : 0;
  const bool by_page = entry_bytes == spec.page_bytes;
  if (!by_page && !(spec.token_rows && entry_bytes == row_bytes)) {
    tensor.Refuse(absl::StrCat(
        "it must be [pages, ...] with ", spec.page_bytes, " bytes a page",
        spec.token_rows ? absl::StrCat(", or [slots, ...] with ", row_bytes, " a slot") : ""));
  }

  const int64_t stride = tensor.strides[0] * tensor.bytes();
  PlaneView view = {tensor.data, by_page ? stride : stride * page_size, row_bytes};
  if (!by_page) {
    if (!tensor.IsContiguous(1)) tensor.Refuse("each slot must be contiguous");
    view.token_stride = stride;
  } else if (spec.token_rows && page_size > 1 && tensor.rank() > 2) {
    if (tensor.shape[1] != page_size || !tensor.IsContiguous(2)) {
      tensor.Refuse(absl::StrCat("it must be [pages, ", page_size, ", ...] with contiguous rows"));
    }
    view.token_stride = tensor.strides[1] * tensor.bytes();
  } else if (!HasDensePages(tensor)) {
    tensor.Refuse("a page must have no gaps");
  }

  const int64_t pages = by_page ? tensor.shape[0] : tensor.shape[0] / page_size;
  if (pages == 1 && by_page)
    view.page_stride = std::max(view.token_stride * page_size, entry_bytes);
  if (!memory.planes.empty() && pages != memory.pages) {
    tensor.Refuse(absl::StrCat("it must have ", memory.pages, " pages, as tensors[0] has"));
  }
  memory.pages = pages;
  memory.planes.push_back(view);
}

// `ordinal` is the first tensor's, unless it is given.
BorrowedMemory BorrowPlanes(const KvGeometry& geometry, nb::handle tensors,
                            std::optional<int>& ordinal) {
  const nb::list items = ReadItems("tensors", tensors);
  if (items.size() != geometry.planes().size()) {
    Refuse("tensors has ", items.size(), " entries; the geometry has ", geometry.planes().size(),
           " planes");
  }
  BorrowedMemory memory;
  nb::list owners;
  for (const nb::handle item : items) {
    const Tensor tensor = Tensor::Borrow(absl::StrCat("tensors[", owners.size(), "]"), item);
    if (!ordinal) ordinal = tensor.ordinal;
    tensor.ExpectOn(*ordinal);
    tensor.ExpectWritable();
    AddPlane(tensor, geometry, memory);
    owners.append(tensor.owner);
  }
  memory.owner = ShareWithLibrary(owners);
  return memory;
}

// One page of a plane as its tensor has it. Empty for a plane whose elements are unknown.
std::vector<int64_t> PageShape(const KvGeometry& geometry, int place_in_layer) {
  const int64_t tokens = geometry.page_size();
  if (const auto& mla = geometry.mla(); mla && place_in_layer == 0) {
    return {tokens, mla->latent_dim + mla->rope_dim};
  }
  const auto& mha = geometry.mha();
  if (!mha || place_in_layer > 1) return {};
  const int64_t heads = mha->kv_heads;
  const int64_t size = place_in_layer == 0 ? mha->head_dim : mha->value_head_dim;
  if (mha->layout == DeviceLayout::kTokenMajor) return {tokens, heads, size};
  if (mha->layout == DeviceLayout::kHeadMajor) return {heads, tokens, size};
  const int64_t group = 16 / DTypeBytes(mha->dtype);
  if (place_in_layer == 0) return {heads, size / group, tokens, group};
  return {heads, size, tokens};
}

nb::tuple LendLayer(const PyPool& self, int layer) {
  const std::shared_ptr<EitherPool> held = self.Get();
  const Pool& pool = held->pool();
  const KvGeometry& geometry = pool.geometry();
  if (layer < 0 || layer >= geometry.layers()) {
    Refuse("layer is ", layer, "; it must be from 0 to ", geometry.layers() - 1);
  }
  const auto* host_pool = std::get_if<HostPool>(&held->value);
  if (host_pool != nullptr && host_pool->layout() == HostLayout::kPacked) {
    Check(absl::FailedPreconditionError("the pool is packed; load its pages to read them"));
  }
  const nb::capsule owner(new std::shared_ptr(held), [](void* owned) noexcept {
    delete static_cast<std::shared_ptr<EitherPool>*>(owned);
  });
  const bool on_gpu = pool.device().is_cuda() && std::holds_alternative<DevicePool>(held->value);

  nb::list tensors;
  for (size_t i = 0; i < geometry.planes().size(); ++i) {
    const PlaneSpec& spec = geometry.planes()[i];
    if (spec.layer != layer) continue;
    const PlaneView& view = pool.planes()[i];
    const size_t rows = spec.token_rows ? geometry.page_size() : 1;
    const size_t row_bytes = spec.page_bytes / rows;
    const size_t shape[] = {static_cast<size_t>(pool.pages()), rows, row_bytes};
    const int64_t strides[] = {view.page_stride, rows > 1 ? view.token_stride : spec.page_bytes, 1};
    const nb::ndarray<nb::pytorch, uint8_t> bytes(
        view.base, 3, shape, owner, strides, nb::dtype<uint8_t>(),
        on_gpu ? nb::device::cuda::value : nb::device::cpu::value,
        on_gpu ? pool.device().cuda_ordinal() : 0);
    tensors.append(Interop("view_plane", nb::cast(bytes, nb::rv_policy::reference),
                           TorchName(geometry.dtype()),
                           ToList(PageShape(geometry, tensors.size()))));
  }
  return nb::tuple(tensors);
}

nb::list Allocate(const PyPool& self, int64_t count, nb::handle stream_object) {
  const auto held = self.Get();
  const Pool& pool = held->pool();
  const StreamArgument stream(pool.device(), stream_object);
  const std::vector<PageId> pages = Check(pool.Allocate(count, stream.get()));
  try {
    stream.Join();
  } catch (const nb::python_error&) {
    pool.Free(pages, stream.get()).IgnoreError();
    throw;
  }
  return ToList(pages);
}

void Free(const PyPool& self, nb::handle pages, nb::handle last_use) {
  const auto held = self.Get();
  const Pool& pool = held->pool();
  const std::vector<PageId> ids = ReadInt32s("pages", pages);
  if (nb::isinstance<PyTransfer>(last_use)) {
    Check(pool.Free(ids, nb::cast<const PyTransfer&>(last_use)->transfer));
  } else {
    Check(pool.Free(ids, StreamArgument(pool.device(), last_use).get()));
  }
}

void BindDevice(nb::module_& module) {
  Define(module, "devices", [] {
    nb::list names;
    for (const std::string& name : Device::List()) names.append(name);
    return names;
  });
  Class<PyStream>(module, "Stream")
      .def(
          "__init__",
          [](PyStream* self, nb::handle name) {
            const Device device = ReadDevice(name);
            new (self) PyStream({device, Check(device.CreateStream())});
          },
          "device"_a = "auto")
      .def_prop_ro("handle",
                   [](const PyStream& self) {
                     const Stream stream = self->stream;
                     return reinterpret_cast<uintptr_t>(stream.native());
                   })
      .def("synchronize",
           [](const PyStream& self) {
             const Event end = Check(self->device.Record(self->stream));
             AwaitInterruptibly([&](absl::Duration slice) { return end.Await(slice); });
           })
      .def("_sleep", [](const PyStream& self, int milliseconds) {
        Check(self->device.Enqueue(self->stream, [milliseconds] {
          std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
        }));
      });
}

void BindGeometry(nb::module_& module) {
  Class<KvGeometry>(module, "KvGeometry")
      .def_static(
          "mha",
          [](int layers, int kv_heads, int head_dim, int value_head_dim, nb::handle dtype,
             int page_size, const std::string& layout) {
            return Check(KvGeometry::Mha(
                {layers, kv_heads, head_dim, value_head_dim, ReadDType(dtype), page_size,
                 static_cast<DeviceLayout>(Choose("layout", layout, kDeviceLayouts))}));
          },
          nb::kw_only(), "layers"_a, "kv_heads"_a, "head_dim"_a, "value_head_dim"_a = 0,
          "dtype"_a = "bfloat16", "page_size"_a = 16, "layout"_a = "token_major")
      .def_static(
          "mla",
          [](int layers, int latent_dim, int rope_dim, nb::handle dtype, int page_size) {
            return Check(
                KvGeometry::Mla({layers, latent_dim, rope_dim, ReadDType(dtype), page_size}));
          },
          nb::kw_only(), "layers"_a, "latent_dim"_a = 512, "rope_dim"_a = 64,
          "dtype"_a = "bfloat16", "page_size"_a = 16)
      .def_static(
          "from_planes",
          [](nb::handle planes, nb::handle dtype, int page_size) {
            return Check(KvGeometry::FromPlanes(ReadPlanes(planes), ReadDType(dtype), page_size));
          },
          "planes"_a, nb::kw_only(), "dtype"_a, "page_size"_a)
      .def(
          "with_side_planes",
          [](const KvGeometry& self, nb::handle planes) {
            return Check(self.WithSidePlanes(ReadPlanes(planes)));
          },
          "planes"_a)
      .def_prop_ro("planes",
                   [](const KvGeometry& self) {
                     nb::list planes;
                     for (const PlaneSpec& plane : self.planes()) {
                       const char* role = kRoles.begin()[static_cast<int>(plane.role)];
                       planes.append(Record("PlaneSpec", {{"layer", plane.layer},
                                                          {"page_bytes", plane.page_bytes},
                                                          {"token_rows", plane.token_rows},
                                                          {"role", role}}));
                     }
                     return planes;
                   })
      .def_prop_ro("layers", &KvGeometry::layers)
      .def_prop_ro("page_size", &KvGeometry::page_size)
      .def_prop_ro("page_bytes", &KvGeometry::page_bytes)
      .def_prop_ro("dtype", [](const KvGeometry& self) { return TorchName(self.dtype()); })
      .def("__eq__", &KvGeometry::operator==, nb::is_operator())
      .def("__hash__", &KvGeometry::page_bytes)
      .def("__repr__",
           [](const KvGeometry& self) { return "<KvGeometry " + self.ToString() + ">"; });
}

void BindDevicePool(nb::module_& module) {
  Class<PyDevicePool, PyPool>(module, "DevicePool")
      .def(
          "__init__",
          [](PyDevicePool* self, const KvGeometry& geometry, nb::handle name, nb::handle size,
             int64_t pages, bool padding_page) {
            const int64_t bytes = ReadBytes("bytes", size);
            const Device device = ReadDevice(name);
            new (self) PyDevicePool(Unlocked([&] {
              return DevicePool::Create(device, geometry, {bytes, pages, padding_page});
            }));
          },
          "geometry"_a, nb::kw_only(), "device"_a = "auto", "bytes"_a = 0, "pages"_a = 0,
          "padding_page"_a = false)
      .def_static(
          "borrow",
          [](const KvGeometry& geometry, nb::handle tensors, bool padding_page) {
            std::optional<int> ordinal;
            BorrowedMemory memory = BorrowPlanes(geometry, tensors, ordinal);
            const Device device = OpenDevice(DeviceName(*ordinal));
            memory.padding_page = padding_page;
            return PyDevicePool(
                Unlocked([&] { return DevicePool::Borrow(device, geometry, std::move(memory)); }));
          },
          "geometry"_a, "tensors"_a, nb::kw_only(), "padding_page"_a = false);
}

void BindHostPool(nb::module_& module) {
  Define(
      module, "packed_page_bytes",
      [](const KvGeometry& geometry) { return Check(PackedPageBytes(geometry)); }, "geometry"_a);
  using PyHostPin = Handle<std::shared_ptr<void>, Closing::kQuick>;
  const Class<PyHostPin, AnyHandle> pin(module, "HostPin");
  Class<PyHostPool, PyPool>(module, "HostPool")
      .def(
          "__init__",
          [](PyHostPool* self, const PyDevicePool& device_pool, double ratio, nb::handle size,
             int64_t pages, const std::string& layout, int ranks_on_machine) {
            const auto held = device_pool.Get();
            const HostPoolOptions options = {ratio, ReadBytes("bytes", size), pages,
                                             ReadHostLayout(layout), ranks_on_machine};
            new (self)
                PyHostPool(Interruptibly([pool = std::get<DevicePool>(held->value), options] {
                  return HostPool::Create(pool, options);
                }));
          },
          "device_pool"_a, nb::kw_only(), "ratio"_a = 0.0, "bytes"_a = 0, "pages"_a = 0,
          "layout"_a = "page_major", "ranks_on_machine"_a = 1)
      .def_static(
          "borrow",
          [](const PyDevicePool& device_pool, nb::handle tensors) {
            const auto held = device_pool.Get();
            std::optional<int> ordinal = kHost;
            BorrowedMemory memory = BorrowPlanes(held->pool().geometry(), tensors, ordinal);
            return PyHostPool(Unlocked([&] {
              return HostPool::Borrow(std::get<DevicePool>(held->value), std::move(memory));
            }));
          },
          "device_pool"_a, "tensors"_a)
      .def_static(
          "borrow_buffer",
          [](const PyDevicePool& device_pool, nb::handle buffer, const std::string& layout_name) {
            const auto held = device_pool.Get();
            const HostLayout layout = ReadHostLayout(layout_name);
            const Tensor tensor = Tensor::Borrow("buffer", buffer);
            tensor.ExpectOn(kHost);
            tensor.ExpectWritable();
            const int64_t bytes = tensor.Elements() * tensor.bytes();
            const KvGeometry& geometry = held->pool().geometry();
            const int64_t page_bytes = layout == HostLayout::kPacked
                                           ? Check(PackedPageBytes(geometry))
                                           : geometry.page_bytes();
            if (!tensor.IsContiguous() || bytes == 0 || bytes % page_bytes != 0) {
              tensor.Refuse(
                  absl::StrCat("it must be contiguous whole pages of ", page_bytes, " bytes"));
            }
            std::shared_ptr<void> owner = ShareWithLibrary(tensor.owner);
            return PyHostPool(Unlocked([&] {
              return HostPool::Borrow(std::get<DevicePool>(held->value), layout, tensor.data,
                                      bytes / page_bytes, std::move(owner));
            }));
          },
          "device_pool"_a, "buffer"_a, nb::kw_only(), "layout"_a)
      .def(
          "keep_pinned",
          [](const PyHostPool& self, nb::handle id_list) {
            const auto held = self.Get();
            const Indices ids("ids", id_list, kHost);
            return PyHostPin(
                Unlocked([&] { return std::get<HostPool>(held->value).KeepPinned(ids.on_host); }));
          },
          "ids"_a)
      .def_prop_ro("layout", [](const PyHostPool& self) -> nb::object {
        const std::optional<HostLayout> layout = std::get<HostPool>(self->value).layout();
        if (!layout) return nb::none();
        return nb::str(HostLayoutName(*layout));
      });
}

}  // namespace

DType ReadDType(nb::handle dtype, const char* argument) {
  const std::string name(absl::StripPrefix(nb::str(dtype).c_str(), "torch."));
  return static_cast<DType>(
      Choose(argument, name, {"float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"}));
}

HostLayout ReadHostLayout(const std::string& layout) {
  return static_cast<HostLayout>(
      Choose("layout", layout,
             {"page_major", "layer_first", "page_first", "page_first_direct", "packed"}));
}

void BindPools(nb::module_& module) {
  module.def("_read_bytes", ReadBytes);
  BindDevice(module);
  BindGeometry(module);
  Class<PyPool, AnyHandle>(module, "Pool")
      .def_prop_ro("device", [](const PyPool& self) { return self->pool().device().name(); })
      .def_prop_ro("geometry", [](const PyPool& self) { return self->pool().geometry(); })
      .def_prop_ro("pages", [](const PyPool& self) { return self->pool().pages(); })
      .def_prop_ro("free_pages", [](const PyPool& self) { return self->pool().free_pages(); })
      .def_prop_ro("bytes", [](const PyPool& self) { return self->pool().bytes(); })
      .def("layer", LendLayer, "layer"_a)
      .def("allocate", Allocate, "count"_a, nb::kw_only(), "stream"_a = nb::none())
      .def("free", Free, "pages"_a, nb::kw_only(), "last_use"_a = nb::none());
  BindDevicePool(module);
  BindHostPool(module);
}

}  // namespace kvtier::python
