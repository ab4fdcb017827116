#include "tensor.h"

#include <utility>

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

struct DlVersionedTensor {
  uint32_t major_version;
  uint32_t minor_version;
  void* unused[2];
  uint64_t flags;
  DlTensor tensor;
};

struct DlExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  DlExchangeApi* older;
  void* unused[3];
  int (*describe)(void* object, DlTensor* out);
};

enum DlFlag { kReadOnly = 1, kCopied = 2 };
enum DlDevice { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };
enum DlCode { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6, kE4M3 = 10, kE5M2 = 12 };

// The C functions through which PyTorch describes the objects of a type, if it has them. They
// order no streams and have no read-only flag, so other producers are asked for a capsule.
const DlExchangeApi* ExchangeApiOf(nb::handle type) {
  // The reference keeps the type's address from being reused.
  static PyObject* last_type = nullptr;
  static const DlExchangeApi* last_api = nullptr;
  if (type.ptr() == last_type) return last_api;

  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = Interop("torch_exchange_api", type);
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
  if (source.device_type == kCuda) {
    tensor.ordinal = source.device_id;
  } else if (source.device_type == kCudaManaged) {
    tensor.ordinal = nb::cast<int>(Interop("current_gpu"));  // its device_id is always 0
  } else if (source.device_type != kCpu && source.device_type != kCudaHost) {
    Refuse(tensor.name, " is on a device of DLPack type ", source.device_type,
           "; it must be on the CPU or a CUDA device");
  }
  tensor.shape.assign(source.shape, source.shape + source.rank);
  for (int i = 0; i < source.rank; ++i) {
    // A producer may give any stride to a dimension that is never stepped along.
    const bool given = source.strides != nullptr && source.shape[i] > 1;
    tensor.strides.push_back(given ? source.strides[i] : tensor.Elements(i + 1));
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

Tensor Tensor::Borrow(std::string name, nb::handle object, std::optional<Stream> stream) {
  nb::object handle = nb::none();
  if (stream) handle = nb::int_(reinterpret_cast<uintptr_t>(stream->native()));
  const nb::object exported = Interop("export_tensor", name.c_str(), object, handle);
  // The capsule stays unconsumed, so that dropping it runs the producer's deleter.
  nb::object capsule = exported[0];
  const auto content = [&](const char* kind) {
    return PyCapsule_IsValid(capsule.ptr(), kind) ? PyCapsule_GetPointer(capsule.ptr(), kind)
                                                  : nullptr;
  };
  DlTensor source = {};
  uint64_t flags = 0;
  if (const auto* versioned = static_cast<DlVersionedTensor*>(content("dltensor_versioned"))) {
    if (versioned->major_version != 1) {
      python::Refuse(name, " is of DLPack version ", versioned->major_version, "; it must be of 1");
    }
    source = versioned->tensor;
    flags = versioned->flags;
  } else if (const auto* unversioned = static_cast<DlTensor*>(content("dltensor"))) {
    source = *unversioned;
  } else {
    python::Refuse(name, " cannot be shared: its __dlpack__ returned no unused DLPack capsule");
  }
  if (const nb::object code = exported[1]; !code.is_none()) source.type.code = nb::cast<int>(code);
  Tensor tensor = Describe(std::move(name), source);
  tensor.writable = (flags & (kReadOnly | kCopied)) == 0;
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
  if (type.code == kE4M3 && type.bits == 8) return DType::kFloat8E4M3;
  if (type.code == kE5M2 && type.bits == 8) return DType::kFloat8E5M2;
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

void Tensor::ExpectWritable() const {
  if (!writable) Refuse("it must be writable, and is shared read-only or as a copy");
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

}  // namespace kvtier::python
