#pragma once

#include <string>

namespace kvtier::internal {

// Versions are 1000 * major + 10 * minor, or 0 for none.
struct CudaInstallation {
  int build_version = 0;
  int driver_version = 0;
  // From counting the devices. Empty if that worked, even if it found none.
  std::string error;
};

// Whether NVIDIA's kernel driver offers this process a GPU, whatever CUDA makes of it.
bool HasGpuDeviceFile();

// For a process that has no CUDA device: why, and what to do. Empty if there is simply no GPU.
std::string ExplainUnusedGpu(const CudaInstallation& cuda, bool has_device_file);

}  // namespace kvtier::internal
