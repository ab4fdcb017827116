#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <optional>

#include "absl/status/statusor.h"
#include "runtime/backend.h"

namespace kvtier::internal {

// Turns the result of `call` into a status, and leaves no error pending in the runtime.
absl::Status CudaStatus(cudaError_t error, const char* call);

inline cudaStream_t Native(Stream stream) { return static_cast<cudaStream_t>(stream.native()); }

// Retains a GPU's primary context, for good.
absl::StatusOr<CUcontext> RetainContext(int ordinal);

// Every CUDA call is made inside one. It makes `context` current and relaxes the thread's capture
// mode, so that the call cannot spoil a graph capture, and then restores both. cudaSetDevice would
// not do: restoring the default device would create a context on it.
class CudaScope {
 public:
  explicit CudaScope(CUcontext context);
  ~CudaScope();
  CudaScope(const CudaScope&) = delete;
  CudaScope& operator=(const CudaScope&) = delete;

 private:
  CUcontext previous_ = nullptr;
  bool switched_ = false;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// The allocation or registration that holds `address`. Needs a CudaScope.
std::optional<AddressRange> FindCudaRange(const void* address);
// The mapping that holds it, which is less where address space was reserved and mapped in parts.
std::optional<AddressRange> FindCudaMapping(const void* address);

}  // namespace kvtier::internal
