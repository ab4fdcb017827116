#ifdef KVTIER_HAVE_CUDA
#include <cuda_runtime_api.h>
#endif

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/errors.h"
#include "common/link_ceiling.h"
#include "doctor/checks.h"

namespace kvtier::tools::doctor {
namespace {

constexpr char kPciDevices[] = "/sys/bus/pci/devices/";
constexpr double kGB = 1e9;
// A sound link carries about 0.8 of its signalling rate.
constexpr double kSlowShare = 0.5;

#ifdef KVTIER_HAVE_CUDA

// Versions of CUDA are 1000 * major + 10 * minor, or 0 for none.
constexpr int kBuildVersion = CUDART_VERSION;

int DriverVersion() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

std::string PciAddress(const Device& device) {
  std::array<char, 32> address{};
  if (cudaDeviceGetPCIBusId(address.data(), address.size(), device.cuda_ordinal()) != cudaSuccess) {
    return "an unknown address";
  }
  return absl::AsciiStrToLower(address.data());
}

#else

constexpr int kBuildVersion = 0;
int DriverVersion() { return 0; }
std::string PciAddress(const Device& /*device*/) { return ""; }

#endif

std::string VersionName(int version) {
  return absl::StrCat("CUDA ", version / 1000, ".", version % 1000 / 10);
}

// NVIDIA's display controllers, with or without a driver.
int64_t CountCards(const SystemFiles& files) {
  return std::ranges::count_if(files.List(kPciDevices), [&](const std::string& address) {
    return files.Text(kPciDevices + address + "/vendor") == "0x10de" &&
           files.Text(kPciDevices + address + "/class").starts_with("0x03");
  });
}

// Such as "550.54.15", or empty.
std::string KernelModule(const SystemFiles& files) {
  const std::string text = files.Text("/proc/driver/nvidia/version");
  for (const absl::string_view word : absl::StrSplit(text, ' ', absl::SkipEmpty())) {
    if (absl::ascii_isdigit(word.front())) return std::string(word);
  }
  return "";
}

Finding CheckDriver(const SystemFiles& files, bool has_cards) {
  const std::string module = KernelModule(files);
  const std::string name = module.empty() ? "NVIDIA" : "NVIDIA " + module;
  const int version = DriverVersion();
  if (version / 1000 >= kBuildVersion / 1000 && version > 0) {
    return {"driver", Finding::kOk,
            absl::StrCat(name, ", for ", VersionName(version), "; this build has ",
                         VersionName(kBuildVersion))};
  }
  if (version > 0) {
    return {"driver", Finding::kWarning,
            absl::StrCat(name, ", for ", VersionName(version), ", is too old for this build's ",
                         VersionName(kBuildVersion)),
            "Update the driver, or build kvtier with an older toolkit."};
  }
  if (module.empty() && !has_cards) {
    return {"driver", Finding::kNote, "none", "Only a machine with an NVIDIA GPU needs one."};
  }
  if (kBuildVersion == 0) {
    return {"driver", Finding::kWarning, "this build has no CUDA, and so cannot use the GPU",
            "Build again with a CUDA toolkit."};
  }
  return {
      "driver", Finding::kWarning,
      module.empty() ? "none, although the machine has a GPU"
                     : name + " is loaded, but its libcuda.so.1 cannot be used",
      "Install NVIDIA's driver. Start a container with the NVIDIA runtime: docker run --gpus all."};
}

absl::StatusOr<LinkCeiling> Measure(const Device& device) {
  ASSIGN_OR_RETURN(const OwnedStream stream, device.CreateStream());
  return MeasureLinkCeiling(device, stream);
}

// `folder` is the GPU's in /sys.
Finding CheckLink(const SystemFiles& files, const Device& device, const std::string& folder) {
  Finding link{device.name() + "_link"};
  const absl::StatusOr<LinkCeiling> rate = Measure(device);
  if (!rate.ok()) {
    return {link.check, Finding::kWarning, absl::StrCat("not measured: ", rate.status().message()),
            "The measurement needs 256 MiB on the GPU, and as much pinned memory."};
  }
  link.found =
      absl::StrFormat("loads %.1f GB/s, backups %.1f GB/s", rate->load / kGB, rate->backup / kGB);
  link.figures = {{"load_gb_per_s", rate->load / kGB}, {"backup_gb_per_s", rate->backup / kGB}};

  // Read after the copies, since an idle link slows down. A virtual machine may not tell.
  const int64_t speed = files.Number(folder + "/current_link_speed").value_or(0);
  const int64_t lanes = files.Number(folder + "/current_link_width").value_or(0);
  const int64_t top_speed = files.Number(folder + "/max_link_speed").value_or(0);
  const int64_t top_lanes = files.Number(folder + "/max_link_width").value_or(0);
  const double signalling = speed * lanes * kGB / 8;
  const double measured = std::min(rate->load, rate->backup);
  // Above that rate the copies take another way, such as NVLink-C2C.
  if (signalling == 0 || measured > signalling) return link;

  absl::StrAppend(&link.found, ", on PCIe at ", speed, " GT/s x", lanes);
  if (measured < kSlowShare * signalling) {
    link.level = Finding::kWarning;
    absl::StrAppendFormat(&link.found, ", which signals %.0f GB/s", signalling / kGB);
    link.advice =
        "Measure again while the GPU and those on its PCIe switch are idle, and on its NUMA node "
        "(numactl -N). If it stays slow, try the kernel option iommu=pt.";
  } else if (speed * lanes < top_speed * top_lanes) {
    link.level = Finding::kNote;
    absl::StrAppend(&link.found, "; the GPU can do ", top_speed, " GT/s x", top_lanes);
    link.advice = "Check the slot, the riser and the firmware's PCIe settings.";
  }
  return link;
}

void CheckGpu(const SystemFiles& files, const std::string& name, Findings& findings) {
  const absl::StatusOr<Device> device = Device::Open(name);
  if (!device.ok()) {
    findings.push_back(
        {name, Finding::kWarning, std::string(device.status().message()),
         "See that it has free memory and is not in exclusive mode (nvidia-smi), and "
         "that the build's CMAKE_CUDA_ARCHITECTURES cover it."});
    return;
  }
  const std::string address = PciAddress(*device);
  Finding gpu{name, Finding::kOk, absl::StrCat(device->description(), " at ", address)};
  if (const int64_t node = files.Number(kPciDevices + address + "/numa_node").value_or(-1);
      node >= 0) {
    absl::StrAppend(&gpu.found, ", on NUMA node ", node);
    gpu.figures = {{"numa_node", node}};
  }
  findings.push_back(std::move(gpu));
  findings.push_back(CheckLink(files, *device, kPciDevices + address));
}

}  // namespace

Findings CheckGpus(const SystemFiles& files) {
  const int64_t cards = CountCards(files);
  Findings findings = {CheckDriver(files, cards > 0)};
  std::vector<std::string> names = Device::List();
  std::erase(names, "cpu");

  Finding gpus{.check = "gpus",
               .found = absl::StrCat(names.size(), " usable"),
               .figures = {{"count", names.size()}}};
  if (names.empty() && cards == 0 && DriverVersion() == 0) {
    gpus.level = Finding::kNote;
    gpus.advice = "The server, the stores and the CPU device need none.";
  } else if (names.empty()) {
    gpus.level = Finding::kWarning;
    absl::StrAppend(&gpus.found, ": ", Device::Open("cuda").status().message());
    gpus.advice = "Check the driver, CUDA_VISIBLE_DEVICES, and the access to /dev/nvidia*.";
  }
  findings.push_back(std::move(gpus));
  for (const std::string& name : names) CheckGpu(files, name, findings);
  return findings;
}

}  // namespace kvtier::tools::doctor
