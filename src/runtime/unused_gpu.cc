#include "runtime/unused_gpu.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"

namespace kvtier::internal {
namespace {

std::string CudaName(int version) {
  return absl::StrCat("CUDA ", version / 1000, ".", version % 1000 / 10);
}

}  // namespace

bool HasGpuDeviceFile() { return access("/dev/nvidiactl", F_OK) == 0; }

std::string ExplainUnusedGpu(const CudaInstallation& cuda, bool has_device_file) {
  if (cuda.build_version == 0) {
    return has_device_file ? "this machine has a GPU, but kvtier was built without the CUDA toolkit"
                           : "";
  }
  if (cuda.error.empty()) return "";
  if (cuda.driver_version == 0) {
    return has_device_file ? "this machine has a GPU, but the driver's libcuda.so.1 cannot be used"
                           : "";
  }
  if (cuda.driver_version / 1000 < cuda.build_version / 1000) {
    return absl::StrCat("the NVIDIA driver, for ", CudaName(cuda.driver_version),
                        ", is too old for this build's ", CudaName(cuda.build_version),
                        "; update the driver, or build kvtier with an older toolkit");
  }
  return absl::StrCat("CUDA does not start: ", cuda.error);
}

}  // namespace kvtier::internal
