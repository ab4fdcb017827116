#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "doctor/checks.h"

namespace kvtier::tools::doctor {
namespace {

#ifdef KVTIER_HAVE_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

Finding Part(const char* check, bool is_built, const std::string& loss, const std::string& need) {
  if (is_built) return {check, Finding::kOk, "built in"};
  return {check, Finding::kNote, "left out: " + loss, "To have it, build again with " + need + "."};
}

Finding CheckIoUring() {
  Finding part = Part("liburing", KVTIER_HAS_LIBURING, "a disk store moves one page at a time",
                      "liburing-dev installed and KVTIER_LIBURING on");
  if (part.level != Finding::kOk) return part;
  std::array<uint64_t, 15> parameters{};  // An io_uring_params, whose header may be absent.
  if (const int ring = syscall(SYS_io_uring_setup, 1, parameters.data()); ring >= 0) {
    close(ring);
    return part;
  }
  return {"liburing", Finding::kNote,
          std::string("built in, but the system refuses io_uring: ") + std::strerror(errno),
          "A disk store then moves one page at a time. Allow the io_uring calls in the container's "
          "seccomp profile, and set the sysctl kernel.io_uring_disabled to 0."};
}

}  // namespace

Findings CheckBuild() {
  return {Part("cuda", kHasCuda, "only the CPU device exists",
               "a CUDA toolkit of 12.1 or later installed and KVTIER_CUDA on"),
          CheckIoUring(),
          Part("hiredis", KVTIER_HAS_HIREDIS, "there is no Valkey store",
               "libhiredis-dev installed and KVTIER_HIREDIS on"),
          Part("tls", KVTIER_HAS_TLS, "rediss:// is refused",
               "hiredis, libssl-dev installed and KVTIER_TLS on"),
          Part("metrics", KVTIER_HAS_METRICS, "kvtier serve has no --metrics",
               "libcpp-httplib-dev and prometheus-cpp-dev installed")};
}

}  // namespace kvtier::tools::doctor
