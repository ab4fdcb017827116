#include "arguments.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_join.h"

namespace kvtier::python {
namespace {

// The parts of DLPack's ABI, major version 1, that are used here.
struct DlTensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t rank;
  nb::dlpack::dtype type;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct DlExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  DlExchangeApi* older;
  void* unused[3];
  int (*describe)(void* object, DlTensor* out);
};

enum DlDevice { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };
enum DlCode { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6, kE4M3 = 10, kE5M2 = 12 };

// The C functions through which a tensor type describes its objects, if it has them.
const DlExchangeApi* ExchangeApiOf(nb::handle type) {
  // The reference keeps the type's address from being reused.
  static PyObject* last_type = nullptr;
  static const DlExchangeApi* last_api = nullptr;
  if (type.ptr() == last_type) return last_api;

  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), kCapsuleName)) return nullptr;
  const auto* api = static_cast<DlExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  while (api != nullptr && api->major_version != 1) api = api->older;
  if (api == nullptr || api->describe == nullptr) return nullptr;
  last_api = api;
  Py_XDECREF(std::exchange(last_type, type.inc_ref().ptr()));
  return api;
}

Tensor Describe(std::string name, const DlTensor& source) {
  Tensor tensor = {.name = std::move(name), .type = source.type};
  tensor.data = static_cast<std::byte*>(source.data) + source.byte_offset;
  if (source.device_type == kCuda || source.device_type == kCudaManaged) {
    tensor.ordinal = source.device_id;
  } else if (source.device_type != kCpu && source.device_type != kCudaHost) {
    Refuse(tensor.name, " is on a device of DLPack type ", source.device_type,
           "; it must be on the CPU or a CUDA device");
  }
  tensor.shape.assign(source.shape, source.shape + source.rank);
  for (int i = 0; i < source.rank; ++i) {
    tensor.strides.push_back(source.strides ? source.strides[i] : tensor.Elements(i + 1));
  }
  if (source.type.lanes != 1 || source.type.bits % 8 != 0) tensor.Refuse("its dtype is packed");
  if (source.data == nullptr && tensor.Elements() > 0) tensor.Refuse("it has no memory");
  return tensor;
}

std::string TypeName(const Tensor& tensor) {
  if (const std::optional<DType> dtype = tensor.dtype()) return TorchName(*dtype);
  const int bits = tensor.type.bits;
  switch (tensor.type.code) {
    case kInt:
      return absl::StrCat("int", bits);
    case kUInt:
      return absl::StrCat("uint", bits);
    case kFloat:
      return absl::StrCat("float", bits);
    case kBool:
      return "bool";
    default:
      return absl::StrCat("DLPack type ", static_cast<int>(tensor.type.code));
  }
}

template <typename T>
nb::list ListOf(absl::Span<const T> values) {
  nb::list list;
  for (const T value : values) list.append(value);
  return list;
}

Stream CurrentCudaStream(int ordinal) {
  static const nb::handle current_stream = Interop("current_stream").release();
  return Stream(reinterpret_cast<void*>(nb::cast<uintptr_t>(current_stream(ordinal))));
}

}  // namespace

std::string DeviceName(int ordinal) {
  return ordinal == kHost ? "cpu" : absl::StrCat("cuda:", ordinal);
}

const char* TorchName(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "float8_e4m3fn",
                                    "float8_e5m2"};
  return kNames[static_cast<int>(dtype)];
}

Tensor Tensor::Read(std::string name, nb::handle object) {
  if (const DlExchangeApi* api = ExchangeApiOf(object.type())) {
    DlTensor source = {};
    if (api->describe(object.ptr(), &source) == 0) return Describe(std::move(name), source);
    PyErr_Clear();  // Borrow meets the same fault, and names the argument.
  }
  return Borrow(std::move(name), object);
}

Tensor Tensor::Borrow(std::string name, nb::handle object) {
  static const nb::handle export_tensor = Interop("export_tensor").release();
  const nb::object exported = export_tensor(name.c_str(), object);
  nb::object capsule = exported[0];
  // A DLManagedTensor starts with its DLTensor. The capsule stays unconsumed, and so its owner.
  const auto* managed = static_cast<DlTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (managed == nullptr) throw nb::python_error();
  DlTensor source = *managed;
  if (const nb::object code = exported[1]; !code.is_none()) source.type.code = nb::cast<int>(code);
  Tensor tensor = Describe(std::move(name), source);
  tensor.owner = std::move(capsule);
  return tensor;
}

int64_t Tensor::Elements(int first) const {
  int64_t elements = 1;
  for (int i = first; i < rank(); ++i) elements *= shape[i];
  return elements;
}

bool Tensor::IsContiguous(int first) const {
  for (int i = first; i < rank(); ++i) {
    if (shape[i] > 1 && strides[i] != Elements(i + 1)) return Elements() == 0;
  }
  return true;
}

std::optional<DType> Tensor::dtype() const {
  if (type.code == kFloat && type.bits == 32) return DType::kFloat32;
  if (type.code == kFloat && type.bits == 16) return DType::kFloat16;
  if (type.code == kBFloat && type.bits == 16) return DType::kBFloat16;
  if (type.code == kE4M3) return DType::kFloat8E4M3;
  if (type.code == kE5M2) return DType::kFloat8E5M2;
  return std::nullopt;
}

bool Tensor::HoldsBytes() const { return type.code <= kUInt && type.bits == 8; }
bool Tensor::HoldsIndices() const { return type.code == kInt && (bytes() == 4 || bytes() == 8); }

void Tensor::Refuse(absl::string_view rule) const {
  python::Refuse(name, " is a tensor [", absl::StrJoin(shape, ", "), "] of ", TypeName(*this),
                 " on ", DeviceName(ordinal), "; ", rule);
}

void Tensor::ExpectOn(int expected_ordinal) const {
  if (ordinal != expected_ordinal) Refuse("it must be on " + DeviceName(expected_ordinal));
}

IndexList Tensor::AsDeviceList() const {
  if (!HoldsIndices()) Refuse("it must be of int32 or int64");
  if (!IsContiguous()) Refuse("it must be contiguous");
  return bytes() == 8 ? IndexList::OnDevice(reinterpret_cast<int64_t*>(data), Elements())
                      : IndexList::OnDevice(reinterpret_cast<int32_t*>(data), Elements());
}

bool IsTensor(nb::handle object) {
  return !PyList_Check(object.ptr()) && nb::hasattr(object, "__dlpack__");
}

nb::list ReadItems(const char* name, nb::handle object) {
  PyObject* source = object.ptr();
  const bool iterable = Py_TYPE(source)->tp_iter != nullptr || PySequence_Check(source);
  if (!iterable || PyUnicode_Check(source) || PyBytes_Check(source)) {
    Refuse(name, " is of type ", Py_TYPE(source)->tp_name, "; it must be a sequence");
  }
  PyObject* items = PySequence_List(source);
  if (items == nullptr) throw nb::python_error();
  return nb::steal<nb::list>(items);
}

std::vector<int64_t> ReadInts(const char* name, nb::handle object) {
  std::vector<int64_t> values;
  if (IsTensor(object)) {
    const Tensor tensor = Tensor::Read(name, object);
    tensor.ExpectOn(kHost);
    if (tensor.rank() != 1 || !tensor.HoldsIndices()) {
      tensor.Refuse("it must have one dimension, of int32 or int64");
    }
    values.resize(tensor.shape[0]);
    for (int64_t i = 0; i < tensor.shape[0]; ++i) {
      const int64_t at = i * tensor.strides[0];
      values[i] = tensor.bytes() == 8 ? reinterpret_cast<int64_t*>(tensor.data)[at]
                                      : reinterpret_cast<int32_t*>(tensor.data)[at];
    }
    return values;
  }
  const nb::list items = ReadItems(name, object);
  values.reserve(items.size());
  for (const nb::handle item : items) {
    const int64_t value = PyLong_AsLongLong(item.ptr());
    if (value == -1 && PyErr_Occurred()) {
      PyErr_Clear();
      Refuse(name, "[", values.size(), "] is ", nb::repr(item).c_str(),
             "; it must be an int of at most 64 bits");
    }
    values.push_back(value);
  }
  return values;
}

std::vector<int32_t> ReadInt32s(const char* name, nb::handle object) {
  const std::vector<int64_t> values = ReadInts(name, object);
  for (size_t i = 0; i < values.size(); ++i) {
    if (!std::in_range<int32_t>(values[i])) {
      Refuse(name, "[", i, "] is ", values[i], "; it must fit in 32 bits");
    }
  }
  return {values.begin(), values.end()};
}

std::string ReadText(const char* name, nb::handle object) {
  PyObject* text = object.ptr();
  if (PyBytes_Check(text)) return std::string(PyBytes_AsString(text), PyBytes_Size(text));
  if (!PyUnicode_Check(text)) {
    Refuse(name, " is of type ", Py_TYPE(text)->tp_name, "; it must be str or bytes");
  }
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text, &size);
  if (data == nullptr) throw nb::python_error();
  return std::string(data, size);
}

nb::list ToList(absl::Span<const int32_t> values) { return ListOf(values); }
nb::list ToList(absl::Span<const int64_t> values) { return ListOf(values); }

Indices::Indices(const char* name, nb::handle object, int ordinal) {
  if (ordinal == kHost || !IsTensor(object) || Tensor::Read(name, object).ordinal == kHost) {
    on_host = ReadInts(name, object);
    return;
  }
  const Tensor tensor = Tensor::Borrow(name, object);
  tensor.ExpectOn(ordinal);
  if (tensor.rank() != 1) tensor.Refuse("it must have one dimension");
  on_device = tensor.AsDeviceList();
  owner = tensor.owner;
}

StreamArgument::StreamArgument(const Device& device, nb::handle object) : device_(device) {
  if (object.is_none()) {
    is_caller_ = !device.is_cuda();
    if (!is_caller_) stream_ = CurrentCudaStream(device.cuda_ordinal());
  } else if (nb::isinstance<DeviceStream>(object)) {
    const auto& own = nb::cast<const DeviceStream&>(object);
    if (own.device.name() != device.name()) {
      Refuse("stream is of ", own.device.name(), "; it must be of ", device.name());
    }
    stream_ = own.stream;
  } else {
    const nb::object handle = Interop("stream_handle")(object, device.name().c_str());
    stream_ = Stream(reinterpret_cast<void*>(nb::cast<uintptr_t>(handle)));
  }
}

void StreamArgument::Join() const {
  if (!is_caller_) return;
  const Event reached = Check(device_.Record(stream_));
  AwaitInterruptibly([&](absl::Duration slice) { return reached.Await(slice); });
}

}  // namespace kvtier::python
