#pragma once

#include <string>

#include "arguments.h"
#include "kvtier/cache_ops.h"

// What the cache functions share: their tensors as views, and the way that they run.
namespace kvtier::python {

void BindCacheCopies(nb::module_& module);
void BindCacheGathers(nb::module_& module);

// The library's names for arguments, and ours.
using Renames = std::initializer_list<std::pair<absl::string_view, absl::string_view>>;

// On a GPU, queues on the current stream. On the CPU, runs to the end.
void Run(int ordinal, Renames renames,
         absl::FunctionRef<absl::Status(const CacheOps&, Stream)> queue);

// One of the tensor's dimensions, as an int.
int Size(const Tensor& tensor, int64_t size);
DType FloatType(const Tensor& tensor);
// A type of the same width, to copy any tensor's bits with.
DType BitsType(const Tensor& tensor);
// What `kv_cache_dtype` says that the cache holds.
DType StoredType(const std::string& kv_cache_dtype, DType rows);
// Refuses a tensor that is not of that type, or for fp8 of bytes.
void ExpectStored(const Tensor& cache, DType stored, const char* because_of);

// A temporary may be dropped once its work is queued: PyTorch reuses memory in stream order.
Tensor Contiguous(const char* name, nb::handle object);

// None, a number, or a tensor. It is not even read unless the rows are converted.
struct Scale {
  Scale(const char* name, nb::handle scale, bool converts, nb::handle rows, int ordinal);

  ScaleView view;
  nb::object owner;
};

}  // namespace kvtier::python
