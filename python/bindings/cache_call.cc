#include "cache_call.h"

#include <map>
#include <mutex>

#include "absl/strings/str_replace.h"

namespace kvtier::python {
namespace {

// Never destroyed: a captured graph may be replayed at any time. Guarded by the GIL.
const CacheOps& OpsOn(int ordinal) {
  ExpectUsableDevices();
  static auto* all = new std::map<int, CacheOps>;
  if (const auto found = all->find(ordinal); found != all->end()) return found->second;
  const Device device = OpenDevice(DeviceName(ordinal));
  return all->emplace(ordinal, Check(CacheOps::Create(device))).first->second;
}

}  // namespace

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

DType BitsType(const Tensor& tensor) {
  if (tensor.bytes() > 4) tensor.Refuse("its elements must be of at most 4 bytes");
  return tensor.bytes() == 4   ? DType::kFloat32
         : tensor.bytes() == 2 ? DType::kFloat16
                               : DType::kFloat8E4M3;
}

void ExpectStored(const Tensor& cache, DType stored, const char* because_of) {
  if (cache.dtype() == stored || (cache.HoldsBytes() && DTypeBytes(stored) == 1)) return;
  cache.Refuse(absl::StrCat("with ", because_of, " it must be of ", TorchName(stored)));
}

Tensor Contiguous(const char* name, nb::handle object) {
  Tensor tensor = Tensor::Read(name, object);
  if (tensor.IsContiguous() || !nb::hasattr(object, "contiguous")) return tensor;
  return Tensor::Borrow(name, object.attr("contiguous")());
}

Scale::Scale(const char* name, nb::handle scale, bool converts, nb::handle rows, int ordinal) {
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

}  // namespace kvtier::python
