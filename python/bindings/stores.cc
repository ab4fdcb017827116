// The stores.
#include "kvtier/stores.h"

#include <nanobind/stl/string.h>

#include <cstring>

#include "absl/time/clock.h"
#include "docstrings.h"
#include "keys.h"

namespace kvtier::python {
namespace {

using nb::literals::operator""_a;

using PyStore = Handle<std::shared_ptr<PageStore>>;

// The bytes of a buffer or of a tensor in host memory, which stay in place while this lives.
class PageBytes {
 public:
  PageBytes(const std::string& name, nb::handle page, bool writable) {
    if (!PyObject_CheckBuffer(page.ptr())) {
      const Tensor tensor = Tensor::Borrow(name, page);
      tensor.ExpectOn(kHost);
      if (writable) tensor.ExpectWritable();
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

// One call to a store. It owns what it uses, since it goes on if its caller is interrupted.
struct StoreCall {
  StoreCall(const PyStore& self, nb::handle key_list, nb::handle timeout)
      : store(*self.Get()),
        keys(ReadTexts("keys", key_list)),
        deadline(absl::Now() + ReadTimeout(timeout)) {}

  // True for OK and False for NotFound. Any other status is raised.
  nb::list Found() const {
    nb::list found;
    for (const absl::Status& status : statuses) {
      if (!absl::IsNotFound(status)) Check(status);
      found.append(status.ok());
    }
    return found;
  }

  std::shared_ptr<PageStore> store;
  std::vector<std::string> keys;
  absl::Time deadline;
  // Stand-ins for the caller's pages, which must not be touched after an interruption.
  std::vector<std::unique_ptr<std::byte[]>> copies;
  std::vector<absl::Status> statuses;
};

// Drops the store without the GIL, since another thread may have closed it meanwhile.
template <typename Operation>
void Run(const std::shared_ptr<StoreCall>& call, Operation operation) {
  RunInterruptibly([call, operation = std::move(operation)] {
    call->statuses = operation(*std::exchange(call->store, nullptr), call->deadline);
  });
}

template <auto kCall>
nb::list OnKeys(const PyStore& self, nb::handle keys, nb::handle timeout) {
  const auto call = std::make_shared<StoreCall>(self, keys, timeout);
  const std::vector<std::string_view> views(call->keys.begin(), call->keys.end());
  Run(call,
      [views](PageStore& store, absl::Time deadline) { return (store.*kCall)(views, deadline); });
  return call->Found();
}

template <typename Item, auto kCall>
nb::list OnPages(const PyStore& self, nb::handle keys, nb::handle pages, nb::handle timeout) {
  constexpr bool kReads = std::is_same_v<Item, PageStore::Read>;
  const auto call = std::make_shared<StoreCall>(self, keys, timeout);
  const nb::list objects = ReadItems("pages", pages);
  if (objects.size() != call->keys.size()) {
    Refuse("keys has ", call->keys.size(), " entries, but pages has ", objects.size());
  }
  std::vector<PageBytes> memory;
  std::vector<Item> items;
  for (const nb::handle page : objects) {
    const std::string name = absl::StrCat("pages[", items.size(), "]");
    absl::Span<std::byte> bytes = memory.emplace_back(name, page, kReads).bytes();
    if (bytes.empty() || std::ssize(bytes) > PageStore::kMaxPageBytes) {
      Refuse(name, " has ", bytes.size(), " bytes; it must have from 1 to ",
             PageStore::kMaxPageBytes);
    }
    if (OnMainThread()) {
      call->copies.push_back(std::make_unique_for_overwrite<std::byte[]>(bytes.size()));
      bytes = absl::MakeSpan(call->copies.back().get(), bytes.size());
    }
    items.push_back({call->keys[items.size()], bytes});
  }

  const auto copy_pages = [&] {
    for (size_t i = 0; i < call->copies.size(); ++i) {
      const absl::Span<std::byte> page = memory[i].bytes();
      if (!kReads) {
        std::memcpy(call->copies[i].get(), page.data(), page.size());
      } else if (call->statuses[i].ok()) {
        std::memcpy(page.data(), call->copies[i].get(), page.size());
      }
    }
  };
  if (!kReads) RunWithoutGil(copy_pages);
  Run(call,
      [items](PageStore& store, absl::Time deadline) { return (store.*kCall)(items, deadline); });
  if (kReads) RunWithoutGil(copy_pages);
  return call->Found();
}

std::shared_ptr<PageStore> OpenUrl(const std::string& url) {
  return Interruptibly([url] { return OpenStore(url); });
}

}  // namespace

std::shared_ptr<PageStore> ReadStore(const char* name, nb::handle store) {
  if (nb::isinstance<PyStore>(store)) return *nb::cast<const PyStore&>(store).Get();
  if (!nb::isinstance<nb::str>(store)) {
    Refuse(name, " is of type ", Py_TYPE(store.ptr())->tp_name,
           "; it must be a PageStore or a URL");
  }
  return OpenUrl(ReadText(name, store));
}

void BindStores(nb::module_& module) {
  constexpr double kTimeoutSeconds = 10;
  Class<PyStore, AnyHandle>(module, "PageStore")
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

  Define(
      module, "open_store", [](const std::string& url) { return PyStore(OpenUrl(url)); }, "url"_a);
  Define(
      module, "open_disk_store",
      [](nb::handle directory, nb::handle size, bool direct_io, bool io_uring, bool read_only) {
        const int64_t bytes = read_only && size.is_none() ? 0 : ReadBytes("bytes", size);
        const nb::object path = nb::module_::import_("os").attr("fsencode")(directory);
        const DiskStoreOptions options = {ReadText("directory", path), bytes, direct_io, io_uring,
                                          read_only};
        return PyStore(Interruptibly([options] { return OpenDiskStore(options); }));
      },
      "directory"_a, nb::kw_only(), "bytes"_a.none() = nb::none(), "direct_io"_a = true,
      "io_uring"_a = true, "read_only"_a = false);
  Define(
      module, "stack_stores",
      [](nb::handle stores) {
        std::vector<std::shared_ptr<PageStore>> layers;
        for (const nb::handle store : ReadItems("stores", stores)) {
          layers.push_back(ReadStore(absl::StrCat("stores[", layers.size(), "]").c_str(), store));
        }
        return PyStore(Check(StackStores(std::move(layers))));
      },
      "stores"_a);
}

}  // namespace kvtier::python
