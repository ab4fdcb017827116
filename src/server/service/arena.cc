#include "server/service/arena.h"

#include <fcntl.h>
#include <numa.h>
#include <numaif.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <atomic>
#include <cerrno>

#include "core/host_memory.h"
#include "core/log.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

// MADV_COLLAPSE, of Linux 6.1. It makes huge pages even where shared memory gets none by default,
// which lets a worker map and pin them four times as fast.
constexpr int kCollapse = 25;

absl::Status Place(std::byte* memory, int64_t bytes, std::optional<int> node) {
  if (numa_available() < 0) {
    if (node.value_or(0) == 0) return absl::OkStatus();
    return InvalidArgument("the NUMA node is ", *node, ", but this system has no NUMA support");
  }
  const std::unique_ptr<bitmask, decltype(&numa_bitmask_free)> nodes(numa_get_mems_allowed(),
                                                                     numa_bitmask_free);
  if (node) {
    if (*node < 0 || numa_bitmask_isbitset(nodes.get(), *node) == 0) {
      return InvalidArgument("the NUMA node is ", *node,
                             ", which is absent or not allowed; the last is ", numa_max_node());
    }
    numa_bitmask_setbit(numa_bitmask_clearall(nodes.get()), *node);
  }
  // A node is only preferred: binding to one that is too small would end in a kill.
  if (mbind(memory, bytes, node ? MPOL_PREFERRED : MPOL_INTERLEAVE, nodes->maskp, nodes->size + 1,
            0) != 0) {
    Log(LogLevel::kWarning, SystemError(errno, "place the memory on its NUMA nodes").message());
  }
  return absl::OkStatus();
}

// Returns an errno, or 0. Unlike a write, fallocate reports a lack of memory.
int Fill(int file, std::byte* memory, int64_t begin, int64_t end) {
  const auto allocate = [&](int64_t offset, int64_t bytes) {
    return TEMP_FAILURE_RETRY(fallocate(file, 0, offset, bytes)) == 0 ? 0 : errno;
  };
  // A huge page is made only where there is a small one, and each fewer is one less to copy.
  for (int64_t at = begin; at < end; at += kHugePage) {
    if (const int error = allocate(at, 1)) return error;
    *static_cast<volatile std::byte*>(memory + at) = std::byte{0};
  }
  madvise(memory + begin, end - begin, kCollapse);
  return allocate(begin, end - begin);
}

}  // namespace

absl::StatusOr<Arena> Arena::Create(int64_t bytes, std::optional<int> numa_node,
                                    const MemoryGrant& grant) {
  // Past this limit the kernel would send SIGXFSZ.
  if (rlimit limit{};
      getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_less(limit.rlim_cur, bytes)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("shared memory of ", bytes,
                     " bytes is over the limit on a file's size (ulimit -f), ", limit.rlim_cur));
  }
  Descriptor file(memfd_create("kvtier", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.is_open() || ftruncate(file.fd(), bytes) != 0 ||
      fcntl(file.fd(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return SystemError(errno, "make sealed shared memory");
  }
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> memory, ReserveAddresses(bytes));
  if (mmap(memory.get(), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.fd(), 0) ==
      MAP_FAILED) {
    return SystemError(errno, "map the shared memory");
  }
  for (const int advice : {MADV_HUGEPAGE, MADV_DONTFORK, MADV_DONTDUMP}) {
    madvise(memory.get(), bytes, advice);
  }
  KVTIER_RETURN_IF_ERROR(Place(memory.get(), bytes, numa_node));
  std::atomic<int> failure = 0;
  FillInParallel(bytes, grant, [&](int64_t begin, int64_t end) {
    if (failure != 0) return;
    if (const int error = Fill(file.fd(), memory.get(), begin, end)) failure = error;
  });
  if (failure != 0) {
    return SystemError(failure, absl::StrCat("allocate ", bytes, " bytes of shared memory"));
  }
  return Arena(std::move(file), std::move(memory), bytes);
}

}  // namespace kvtier::internal
