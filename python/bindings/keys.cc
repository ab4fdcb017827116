// Page keys, and what files pages under them: PageIndex and the stores.
#include "keys.h"

#include <nanobind/stl/string.h>

#include <cstring>

#include "absl/time/clock.h"
#include "kvtier/stores.h"

namespace kvtier::python {
namespace {

using nb::literals::operator""_a;

void ExpectRecord(const char* name, nb::handle object, const char* type) {
  if (nb::isinstance(object, nb::module_::import_("kvtier.records").attr(type))) return;
  Refuse(name, " is of type ", Py_TYPE(object.ptr())->tp_name, "; it must be a ", type);
}

template <typename Int>
Int IntField(nb::handle record, const char* name) {
  const nb::object field = record.attr(name);
  Int value = 0;
  if (!nb::try_cast(field, value)) {
    Refuse(name, " is ", nb::repr(field).c_str(), "; it must be an int of ", 8 * sizeof(Int),
           " bits");
  }
  return value;
}

std::string TextField(nb::handle record, const char* name) {
  return ReadText(name, record.attr(name));
}

std::vector<std::string> ReadTexts(const char* name, nb::handle texts) {
  const std::string entry = absl::StrCat("an entry of ", name);
  std::vector<std::string> result;
  for (const nb::handle text : ReadItems(name, texts)) {
    result.push_back(ReadText(entry.c_str(), text));
  }
  return result;
}

bool ReadKey(nb::handle object, PageKey& key) {
  if (!PyBytes_Check(object.ptr()) || PyBytes_Size(object.ptr()) != PageKey::kBytes) return false;
  std::memcpy(key.bytes.data(), PyBytes_AsString(object.ptr()), PageKey::kBytes);
  return true;
}

std::vector<PageKey> ReadKeys(nb::handle keys) {
  const nb::list items = ReadItems("keys", keys);
  std::vector<PageKey> result(items.size());
  for (size_t i = 0; i < result.size(); ++i) {
    const nb::object item = items[i];
    if (!ReadKey(item, result[i])) {
      Refuse("keys[", i, "] is ", nb::repr(item).c_str(), "; it must be 32 bytes");
    }
  }
  return result;
}

nb::list KeyList(const std::vector<PageKey>& keys) {
  nb::list list;
  for (const PageKey& key : keys) list.append(ToBytes(key));
  return list;
}

nb::object Reserve(const PageIndex& self, nb::handle keys, nb::handle parent) {
  std::optional<PageKey> parent_key;
  if (!parent.is_none() && !ReadKey(parent, parent_key.emplace())) {
    Refuse("parent is ", nb::repr(parent).c_str(), "; it must be 32 bytes");
  }
  const Reservation fresh = Check(self.Reserve(ReadKeys(keys), parent_key));
  return Record("Reservation", {KeyList(fresh.keys), ToList(fresh.pages), ToList(fresh.positions),
                                nb::int_(fresh.unplaced), KeyList(fresh.evicted)});
}

void BindIndex(nb::module_& module) {
  nb::class_<PageHasher>(module, "PageHasher")
      .def(
          "__init__",
          [](PageHasher* self, nb::handle identity, const KvGeometry& geometry) {
            new (self) PageHasher(Check(PageHasher::Create(ReadIdentity(identity), geometry)));
          },
          "identity"_a, "geometry"_a)
      .def(
          "keys",
          [](const PageHasher& self, nb::handle tokens, nb::handle scope) {
            return KeyList(Check(self.Keys(ReadInt32s("tokens", tokens), ReadScope(scope))));
          },
          "tokens"_a, "scope"_a = nb::none())
      .def(
          "keys_from_digests",
          [](const PageHasher& self, nb::handle digests, nb::handle scope) {
            return KeyList(
                Check(self.KeysFromDigests(ReadTexts("digests", digests), ReadScope(scope))));
          },
          "digests"_a, "scope"_a = nb::none());

  nb::class_<PageIndex> index(module, "PageIndex");
  index
      .def(
          "__init__",
          [](PageIndex* self, int64_t pages, int page_size, const std::string& eviction) {
            new (self)
                PageIndex(Check(PageIndex::Create({pages, page_size, ReadEviction(eviction)})));
          },
          "pages"_a, nb::kw_only(), "page_size"_a = 16, "eviction"_a = "learned")
      .def(
          "lookup",
          [](const PageIndex& self, nb::handle keys) { return self.Lookup(ReadKeys(keys)); },
          "keys"_a)
      .def(
          "hold",
          [](const PageIndex& self, nb::handle keys) { return ToList(self.Hold(ReadKeys(keys))); },
          "keys"_a)
      .def("reserve", Reserve, "keys"_a, "parent"_a = nb::none())
      .def(
          "touch", [](const PageIndex& self, nb::handle keys) { self.Touch(ReadKeys(keys)); },
          "keys"_a)
      .def(
          "evict", [](const PageIndex& self, int64_t count) { return KeyList(self.Evict(count)); },
          "count"_a)
      .def("stats", [](const PageIndex& self) {
        const PageIndexStats stats = self.stats();
        return Record("PageIndexStats",
                      {nb::int_(stats.pages), nb::int_(stats.free_pages),
                       nb::int_(stats.evictable_pages), nb::int_(stats.evictions)});
      });
  for (const auto& call : {std::pair("release", &PageIndex::Release),
                           {"publish", &PageIndex::Publish},
                           {"abandon", &PageIndex::Abandon}}) {
    index.def(
        call.first,
        [end = call.second](const PageIndex& self, nb::handle keys) {
          Check((self.*end)(ReadKeys(keys)));
        },
        "keys"_a);
  }
}

// The bytes of a buffer or of a tensor in host memory, which stay in place while this lives.
class PageBytes {
 public:
  PageBytes(const std::string& name, nb::handle page, bool writable) {
    if (!PyObject_CheckBuffer(page.ptr())) {
      const Tensor tensor = Tensor::Borrow(name, page);
      tensor.ExpectOn(kHost);
      if (!tensor.IsContiguous()) tensor.Refuse("it must be contiguous");
      bytes_ = absl::MakeSpan(tensor.data, tensor.Elements() * tensor.bytes());
      owner_ = tensor.owner;
      return;
    }
    owner_ = nb::steal(PyMemoryView_FromObject(page.ptr()));
    if (!owner_) throw nb::python_error();
    const Py_buffer* view = PyMemoryView_GET_BUFFER(owner_.ptr());
    if (!PyBuffer_IsContiguous(view, 'C')) Refuse(name, " is not contiguous");
    if (writable && view->readonly) Refuse(name, " is read-only");
    bytes_ = absl::MakeSpan(static_cast<std::byte*>(view->buf), view->len);
  }

  absl::Span<std::byte> bytes() const { return bytes_; }

 private:
  absl::Span<std::byte> bytes_;
  nb::object owner_;
};

// True for OK and False for NotFound. Any other status is raised.
nb::list CallStore(const PyStore& self, nb::handle timeout,
                   absl::FunctionRef<std::vector<absl::Status>(PageStore&, absl::Time)> call) {
  const auto store = self.Get();
  const absl::Time deadline = absl::Now() + ReadTimeout(timeout);
  std::vector<absl::Status> statuses;
  RunWithoutGil([&] { statuses = call(**store, deadline); });
  nb::list found;
  for (const absl::Status& status : statuses) {
    if (!absl::IsNotFound(status)) Check(status);
    found.append(status.ok());
  }
  return found;
}

template <auto kCall>
nb::list OnKeys(const PyStore& self, nb::handle keys, nb::handle timeout) {
  const std::vector<std::string> texts = ReadTexts("keys", keys);
  const std::vector<std::string_view> views(texts.begin(), texts.end());
  return CallStore(self, timeout, [&](PageStore& store, absl::Time deadline) {
    return (store.*kCall)(views, deadline);
  });
}

template <typename Item, auto kCall>
nb::list OnPages(const PyStore& self, nb::handle keys, nb::handle pages, nb::handle timeout) {
  const std::vector<std::string> texts = ReadTexts("keys", keys);
  const nb::list objects = ReadItems("pages", pages);
  if (objects.size() != texts.size()) {
    Refuse("keys has ", texts.size(), " entries, but pages has ", objects.size());
  }
  std::vector<PageBytes> memory;
  std::vector<Item> items;
  for (const nb::handle page : objects) {
    memory.emplace_back(absl::StrCat("pages[", items.size(), "]"), page,
                        std::is_same_v<Item, PageStore::Read>);
    items.push_back({texts[items.size()], memory.back().bytes()});
  }
  return CallStore(self, timeout, [&](PageStore& store, absl::Time deadline) {
    return (store.*kCall)(items, deadline);
  });
}

void BindStores(nb::module_& module) {
  constexpr double kTimeoutSeconds = 10;
  nb::class_<PyStore, AnyHandle>(module, "PageStore")
      .def("contains", OnKeys<&PageStore::Contains>, "keys"_a, nb::kw_only(),
           "timeout"_a.none() = kTimeoutSeconds)
      .def("get", OnPages<PageStore::Read, &PageStore::Get>, "keys"_a, "pages"_a, nb::kw_only(),
           "timeout"_a.none() = kTimeoutSeconds)
      .def(
          "put",
          [](const PyStore& self, nb::handle keys, nb::handle pages, nb::handle timeout) {
            OnPages<PageStore::Write, &PageStore::Put>(self, keys, pages, timeout);
          },
          "keys"_a, "pages"_a, nb::kw_only(), "timeout"_a.none() = kTimeoutSeconds)
      .def(
          "erase",
          [](const PyStore& self, nb::handle keys, nb::handle timeout) {
            OnKeys<&PageStore::Erase>(self, keys, timeout);
          },
          "keys"_a, nb::kw_only(), "timeout"_a.none() = kTimeoutSeconds);

  module.def(
      "open_store",
      [](const std::string& url) { return PyStore(Unlocked([&] { return OpenStore(url); })); },
      "url"_a);
  module.def(
      "open_disk_store",
      [](nb::handle directory, int64_t bytes, bool direct_io, bool io_uring) {
        const nb::object path = nb::module_::import_("os").attr("fsencode")(directory);
        const DiskStoreOptions options = {ReadText("directory", path), bytes, direct_io, io_uring};
        return PyStore(Unlocked([&] { return OpenDiskStore(options); }));
      },
      "directory"_a, nb::kw_only(), "bytes"_a, "direct_io"_a = true, "io_uring"_a = true);
  module.def(
      "stack_stores",
      [](nb::handle stores) {
        std::vector<std::shared_ptr<PageStore>> layers;
        for (const nb::handle store : ReadItems("stores", stores)) {
          layers.push_back(ReadStore("an entry of stores", store));
        }
        return PyStore(Check(StackStores(std::move(layers))));
      },
      "stores"_a);
}

}  // namespace

std::shared_ptr<PageStore> ReadStore(const char* name, nb::handle store) {
  if (nb::isinstance<PyStore>(store)) return *nb::cast<const PyStore&>(store).Get();
  if (!nb::isinstance<nb::str>(store)) {
    Refuse(name, " is of type ", Py_TYPE(store.ptr())->tp_name,
           "; it must be a PageStore or a URL");
  }
  const std::string url = ReadText(name, store);
  return Unlocked([&] { return OpenStore(url); });
}

ModelIdentity ReadIdentity(nb::handle identity) {
  if (identity.is_none()) return {};
  ExpectRecord("identity", identity, "ModelIdentity");
  return {TextField(identity, "model"), TextField(identity, "weights_version"),
          IntField<int>(identity, "rank"), IntField<int>(identity, "ranks"),
          IntField<int>(identity, "first_layer")};
}

RequestScope ReadScope(nb::handle scope) {
  if (scope.is_none()) return {};
  ExpectRecord("scope", scope, "RequestScope");
  RequestScope result = {TextField(scope, "adapter"), TextField(scope, "salt")};
  for (const nb::handle item : ReadItems("media", scope.attr("media"))) {
    ExpectRecord("an entry of media", item, "Media");
    result.media.push_back({TextField(item, "digest"), IntField<int64_t>(item, "position"),
                            IntField<int64_t>(item, "tokens")});
  }
  return result;
}

EvictionPolicy ReadEviction(const std::string& eviction) {
  return static_cast<EvictionPolicy>(Choose("eviction", eviction, {"learned", "lru"}));
}

nb::bytes ToBytes(const PageKey& key) { return nb::bytes(key.bytes.data(), PageKey::kBytes); }

void BindIndexAndStores(nb::module_& module) {
  BindIndex(module);
  BindStores(module);
}

}  // namespace kvtier::python
