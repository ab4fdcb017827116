#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "runtime/backend.h"
#include "runtime/unused_gpu.h"

namespace kvtier::internal {

#ifdef KVTIER_HAVE_CUDA

// 0 where there is no driver.
int CudaDeviceCount();
CudaInstallation InspectCuda();
// One backend for each GPU, which lives as long as the process.
absl::StatusOr<std::shared_ptr<Backend>> OpenCuda(int ordinal);

#else

inline int CudaDeviceCount() { return 0; }
inline CudaInstallation InspectCuda() { return {}; }
inline absl::StatusOr<std::shared_ptr<Backend>> OpenCuda(int) {
  return absl::NotFoundError("no CUDA device: kvtier was built without the CUDA toolkit");
}

#endif

}  // namespace kvtier::internal
